//! The certificate authority that guests trust, and that signs for inspected hosts.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio::sync::OnceCell;
use tracing::Span;

use crate::AuthorityError;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const AUTHORITY_DAYS: u32 = 20 * 365;
const LEAF_DAYS: u32 = 7;

/// Signs the certificates that guests see for inspected hosts. Clones share one key, and one copy
/// of the system's root certificates, so make it once and give it to every proxy.
#[derive(Clone, derive_more::Debug)]
#[debug("CertificateAuthority {{ .. }}")]
pub struct CertificateAuthority(Arc<Authority>);

struct Authority {
    certificate_pem: String,
    key_pem: String,
    /// `None` if the key is malformed. Reading it takes milliseconds, and most sandboxes never need it.
    issuer: OnceLock<Option<Issuer<'static, KeyPair>>>,
    system_roots: OnceCell<Arc<RootCertStore>>,
}

impl CertificateAuthority {
    /// Makes a new key, and a certificate that is valid for 20 years.
    pub fn generate() -> Result<Self, AuthorityError> {
        let key = KeyPair::generate().map_err(signing_error)?;
        let certificate = authority_params()
            .self_signed(&key)
            .map_err(signing_error)?;
        Ok(Self::new(certificate.pem(), key.serialize_pem()))
    }

    /// Loads what [`to_pem`](Self::to_pem) wrote.
    pub fn from_pem(pem: &str) -> Result<Self, AuthorityError> {
        let authority = Self::from_trusted_pem(pem)?;
        authority.issuer()?;
        authority
            .verify_key_pair()
            .map_err(|error| unusable(&error.to_string()))?;
        Ok(authority)
    }

    /// As [`from_pem`](Self::from_pem), for text that is known to be intact. It is far quicker, since the
    /// key is not read until a host is inspected.
    pub fn from_trusted_pem(pem: &str) -> Result<Self, AuthorityError> {
        let certificate_pem =
            section(pem, "CERTIFICATE").ok_or_else(|| unusable("no certificate"))?;
        let key_pem = section(pem, "PRIVATE KEY").ok_or_else(|| unusable("no private key"))?;
        Ok(Self::new(certificate_pem, key_pem))
    }

    fn new(certificate_pem: String, key_pem: String) -> Self {
        Self(Arc::new(Authority {
            certificate_pem,
            key_pem,
            issuer: OnceLock::new(),
            system_roots: OnceCell::new(),
        }))
    }

    fn issuer(&self) -> Result<&Issuer<'static, KeyPair>, AuthorityError> {
        let read = || {
            let key = PrivateKeyDer::from_pem_slice(self.0.key_pem.as_bytes()).ok()?;
            Some(Issuer::new(
                authority_params(),
                KeyPair::try_from(&key).ok()?,
            ))
        };
        self.0
            .issuer
            .get_or_init(read)
            .as_ref()
            .ok_or_else(|| unusable("no private key"))
    }

    /// Checks that the key belongs to the certificate, by issuing a certificate and verifying it.
    fn verify_key_pair(&self) -> Result<(), Box<dyn std::error::Error>> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(
            self.certificate_pem().as_bytes(),
        )?)?;
        let verifier =
            WebPkiServerVerifier::builder_with_provider(roots.into(), crypto_provider()).build()?;
        let name = ServerName::try_from("example.com")?;
        verifier.verify_server_cert(&self.issue(&name)?.0, &[], &name, &[], UnixTime::now())?;
        Ok(())
    }

    /// The certificate and the **private key**. Keep it where only the host can read it.
    pub fn to_pem(&self) -> String {
        self.0.certificate_pem.clone() + &self.0.key_pem
    }

    /// The certificate alone, for a guest's trust store.
    pub fn certificate_pem(&self) -> &str {
        &self.0.certificate_pem
    }

    /// Issues a certificate and key for `name`. Making a new key each time costs less than the
    /// handshake that follows, and needs no cache.
    pub(crate) fn issue(
        &self,
        name: &ServerName,
    ) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), AuthorityError> {
        let mut params = base_params("Spacelet inspected host", LEAF_DAYS);
        params.subject_alt_names = CertificateParams::new([name.to_str().into_owned()])
            .map_err(signing_error)?
            .subject_alt_names;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Strict verifiers, such as Python's since 3.13, require this extension.
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().map_err(signing_error)?;
        let certificate = params
            .signed_by(&key, self.issuer()?)
            .map_err(signing_error)?;
        Ok((certificate.into(), key.into()))
    }

    /// The system's root certificates, loaded on first use.
    pub(crate) async fn system_roots(&self) -> Arc<RootCertStore> {
        let load = || async {
            let span = Span::current();
            let loading = tokio::task::spawn_blocking(move || {
                span.in_scope(rustls_native_certs::load_native_certs)
            });
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(loading.await.unwrap_or_default().certs);
            Arc::new(roots)
        };
        self.0.system_roots.get_or_init(load).await.clone()
    }
}

/// Saved authorities are loaded under this common name, so the name must never change.
fn authority_params() -> CertificateParams {
    let mut params = base_params("Spacelet inspection authority", AUTHORITY_DAYS);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn base_params(common_name: &str, days: u32) -> CertificateParams {
    let now = SystemTime::now();
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    params.not_before = (now - DAY).into();
    params.not_after = (now + DAY * days).into();
    params
}

/// The first PEM block with this label and nothing else, since guests can read the certificate.
fn section(pem: &str, label: &str) -> Option<String> {
    let begin = format!("-----BEGIN {label}-----");
    let end = format!("-----END {label}-----");
    let (body, _) = pem.split_once(&begin)?.1.split_once(&end)?;
    (!body.contains('-')).then(|| format!("{begin}{}{end}\n", body.replace('\r', "")))
}

fn unusable(cause: &str) -> AuthorityError {
    AuthorityError::Unusable(cause.to_owned())
}

/// The provider is passed explicitly everywhere, since the process-wide default belongs to the
/// embedder.
#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds in seconds"
)]
pub(crate) fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn signing_error(error: rcgen::Error) -> AuthorityError {
    AuthorityError::Signing(error.to_string())
}
