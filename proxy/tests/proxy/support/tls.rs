//! TLS for the tests' servers and clients.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig};
use tokio::io::DuplexStream;
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{Fixture, RequestLog, policy};

#[allow(deprecated, reason = "the proxy's own back end")]
fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A server's self-signed certificate.
pub struct Identity {
    pub pem: String,
    pub acceptor: TlsAcceptor,
}

impl Identity {
    pub fn new(names: &[&str]) -> Self {
        let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
        let generated = rcgen::generate_simple_self_signed(names).unwrap();
        let mut config = ServerConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![generated.cert.der().clone()],
                generated.signing_key.into(),
            )
            .unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Self {
            pem: generated.cert.pem(),
            acceptor: Arc::new(config).into(),
        }
    }
}

fn client_config(root_pem: &str, protocol: &str) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::from_pem_slice(root_pem.as_bytes()));
    let builder =
        ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions();
    let mut config = builder
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    Arc::new(config)
}

/// One record. An address in place of a name gives a ClientHello without an SNI.
pub fn client_hello(name: &str) -> Vec<u8> {
    let name = name.to_owned().try_into().unwrap();
    let mut hello = Vec::new();
    ClientConnection::new(client_config("", "h2"), name)
        .unwrap()
        .write_tls(&mut hello)
        .unwrap();
    hello
}

impl Fixture {
    /// A fixture whose policy trusts the identity.
    pub async fn trusting(toml: &str, identity: &Identity) -> Self {
        let mut policy = policy(toml);
        policy.trust(&identity.pem).unwrap();
        Self::with_policy(policy).await
    }

    /// A fixture with an HTTPS server for `a.test` and `b.test`.
    pub async fn with_https(toml: &str) -> (Self, RequestLog) {
        let identity = Identity::new(&["a.test", "b.test", super::PUBLIC_ADDRESS]);
        let fixture = Self::trusting(toml, &identity).await;
        let received = fixture.serve_web(Some(identity.acceptor));
        (fixture, received)
    }

    pub async fn tls(&self, host: &str, root_pem: &str, protocol: &str) -> TlsStream<DuplexStream> {
        let connector = TlsConnector::from(client_config(root_pem, protocol));
        connector
            .connect(host.to_owned().try_into().unwrap(), self.open(host, 443).0)
            .await
            .unwrap()
    }

    /// Connects as a guest that trusts only the proxy's authority.
    pub async fn inspected_tls(&self, host: &str, protocol: &str) -> TlsStream<DuplexStream> {
        self.tls(host, self.authority.certificate_pem(), protocol)
            .await
    }
}
