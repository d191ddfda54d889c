//! Terminates a guest's TLS at the proxy, and starts verified TLS to the real server.

use std::sync::Arc;

use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::server::NoServerSessionStorage;
use rustls::{ClientConfig, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, client};

use crate::authority::crypto_provider;
use crate::connection::Connection;
use crate::destination::{Destination, Host};
use crate::error::shorten;
use crate::http::HttpRelay;
use crate::refusal::Refusal;
use crate::sniff::{ClientHello, FirstBytes};
use crate::stream::AllowUncleanEof;
use crate::{CertificateAuthority, Outcome, Policy, Stream};

const HTTP1: &[u8] = b"http/1.1";
const HTTP2: &[u8] = b"h2";

pub(crate) struct Inspector<'a> {
    connection: &'a Arc<Connection>,
    destination: &'a Destination,
    authority: &'a CertificateAuthority,
    name: ServerName<'static>,
}

impl<'a> Inspector<'a> {
    pub(crate) fn new(
        connection: &'a Arc<Connection>,
        destination: &'a Destination,
    ) -> Result<Self, Refusal> {
        let authority = connection.sandbox.authority.as_ref().ok_or_else(|| {
            Refusal::denied(
                "it must be inspected, but the proxy was given no certificate authority",
            )
        })?;
        let name = match &destination.host {
            Host::Address(address) => ServerName::from(*address),
            Host::Name(name) => ServerName::try_from(name.clone())
                .map_err(|_| Refusal::denied("no certificate can carry its name"))?,
        };
        Ok(Self {
            connection,
            destination,
            authority,
            name,
        })
    }

    /// `client` must yield its ClientHello again. The handshake with the server comes first, so
    /// that the client can be offered the HTTP version that the server chose.
    pub(crate) async fn serve(
        &self,
        policy: &Policy,
        hello: ClientHello,
        client: &mut dyn Stream,
        server: Box<dyn Stream>,
    ) -> Result<Outcome, Refusal> {
        let mut protocols = hello.protocols;
        protocols.retain(|protocol| protocol == HTTP1 || protocol == HTTP2);
        let fallback = protocols
            .iter()
            .find(|protocol| *protocol == HTTP1)
            .cloned();
        let server = self.connect(policy, protocols, server).await;
        let protocol = match &server {
            Ok(server) => server.get_ref().1.alpn_protocol().map(<[u8]>::to_vec),
            Err(_) => fallback,
        };
        let is_http2 = protocol.as_deref() == Some(HTTP2);
        let accepted = self.acceptor(protocol)?.accept(client).await;
        let mut client = match accepted {
            Ok(client) => AllowUncleanEof(client),
            Err(error) => {
                let reason = format!(
                    "the client broke off inspected TLS, perhaps for lack of trust: {error}"
                );
                self.connection
                    .report(&server.err().unwrap_or_else(|| Refusal::failed(reason)));
                return Ok(Outcome::Closed);
            }
        };
        match server {
            Ok(server) => {
                let relay = HttpRelay::over_verified_tls(self.connection, self.destination);
                let server = Box::new(AllowUncleanEof(server));
                if is_http2 {
                    Ok(relay.serve_http2(&mut client, server).await)
                } else {
                    Ok(relay.serve_http1(&mut client, server).await)
                }
            }
            // Inside TLS the refusal can give its reason, which an alert can't.
            Err(refusal) => {
                self.connection.report(&refusal);
                let mut first_bytes = FirstBytes::default();
                first_bytes
                    .read_until_detected(&mut client, self.connection.refusal_wait())
                    .await;
                Ok(refusal
                    .send(&self.connection.label, &first_bytes, &mut client)
                    .await)
            }
        }
    }

    async fn connect(
        &self,
        policy: &Policy,
        protocols: Vec<Vec<u8>>,
        server: Box<dyn Stream>,
    ) -> Result<client::TlsStream<Box<dyn Stream>>, Refusal> {
        let mut roots = self.authority.system_roots().await;
        if let Some(extra) = &policy.extra_roots {
            Arc::make_mut(&mut roots).extend(extra.roots.iter().cloned());
        }
        let mut config = ClientConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .map_err(setup_failure)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = protocols;
        config.resumption = Resumption::disabled();
        let connecting = TlsConnector::from(Arc::new(config)).connect(self.name.clone(), server);
        connecting.await.map_err(|error| {
            match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(cause)) => Refusal::denied(format!(
                    "the server's certificate is not trusted ({}); a private issuer belongs in the policy's roots",
                    shorten(&cause.to_string()).escape_debug(),
                )),
                _ => Refusal::failed(format!("TLS with the server failed: {error}")),
            }
        })
    }

    fn acceptor(&self, protocol: Option<Vec<u8>>) -> Result<TlsAcceptor, Refusal> {
        let (certificate, key) = self.authority.issue(&self.name).map_err(setup_failure)?;
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder
                    .with_no_client_auth()
                    .with_single_cert(vec![certificate], key)
            })
            .map_err(setup_failure)?;
        config.alpn_protocols.extend(protocol);
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }
}

fn setup_failure(error: impl std::fmt::Display) -> Refusal {
    Refusal::failed(format!("can't set up TLS: {error}"))
}
