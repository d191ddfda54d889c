//! The certificate that all servers of a cluster show to each other. Each trusts no other.

use std::error::Error;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use spacelet_cluster::Database;
use spacelet_vmm::proxy::Stream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::crypto::crypto_provider;
use crate::{Code, Result};

const NAME: &str = "cluster.spacelet.invalid";
const SETTING: &str = "link certificate";

pub struct Identity {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

impl Identity {
    /// The first server makes the certificate, and the others read it from the database.
    pub async fn load(database: &Database) -> Result<Self> {
        let failed = |error: Box<dyn Error>| {
            Code::Internal.because(format!("cannot use the cluster's certificate: {error}"))
        };
        let new = generate().map_err(failed)?;
        Self::from_pem(&database.agree_on(SETTING, &new).await?).map_err(failed)
    }

    fn from_pem(pem: &str) -> Result<Self, Box<dyn Error>> {
        let certificate = CertificateDer::from_pem_slice(pem.as_bytes())?;
        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes())?;
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone())?;
        let roots = Arc::new(roots);
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), crypto_provider())
                .build()?;
        let server = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![certificate.clone()], key.clone_key())?;
        let client = ClientConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate], key)?;
        Ok(Self {
            acceptor: Arc::new(server).into(),
            connector: Arc::new(client).into(),
        })
    }

    pub async fn accept(&self, stream: Box<dyn Stream>) -> std::io::Result<Box<dyn Stream>> {
        Ok(Box::new(self.acceptor.accept(stream).await?))
    }

    pub async fn connect(&self, stream: Box<dyn Stream>) -> std::io::Result<Box<dyn Stream>> {
        let name = ServerName::try_from(NAME).map_err(std::io::Error::other)?;
        Ok(Box::new(self.connector.connect(name, stream).await?))
    }
}

fn generate() -> Result<String, Box<dyn Error>> {
    let made = rcgen::generate_simple_self_signed([NAME.into()])?;
    Ok(made.cert.pem() + &made.signing_key.serialize_pem())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_servers_with_the_same_certificate_accept_each_other() {
        let [ours, theirs] = [(); 2].map(|()| Identity::from_pem(&generate().unwrap()).unwrap());
        for (client, is_accepted) in [(&ours, true), (&theirs, false)] {
            let (near, far) = tokio::io::duplex(1 << 16);
            let (connected, accepted) =
                tokio::join!(client.connect(Box::new(near)), ours.accept(Box::new(far)));
            assert_eq!(
                (connected.is_ok(), accepted.is_ok()),
                (is_accepted, is_accepted)
            );
        }
    }
}
