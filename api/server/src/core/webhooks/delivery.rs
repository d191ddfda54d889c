//! One signed request to a webhook's address, through the proxy.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::{Request, Uri, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use ring::hmac;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use spacelet_vmm::proxy::{Network, Policy, Proxy, Stream};
use tokio::io::duplex;
use tokio::sync::OnceCell;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::crypto::crypto_provider;
use crate::{Code, Result};

pub const SECRET_PREFIX: &str = "whsec_";
const MAX_URL_BYTES: usize = 2048;
const TIMEOUT: Duration = Duration::from_secs(30);
const BUFFER_BYTES: usize = 16 << 10;

type Failure = Box<dyn Error + Send + Sync>;

/// A webhook's address.
pub struct Target {
    uri: Uri,
    /// An IPv6 address is in brackets.
    pub host: String,
    pub port: u16,
    uses_tls: bool,
}

pub struct Sender {
    /// Replaces the system's network.
    network: Option<Arc<dyn Network>>,
    tls: OnceCell<TlsConnector>,
}

pub struct Message<'a> {
    /// The same in each attempt.
    pub id: &'a str,
    pub body: &'a str,
    pub secret: &'a str,
}

impl Target {
    pub fn parse(url: &str) -> Result<Self> {
        let invalid = |problem: &str| Code::Invalid.because(format!("the URL {problem}"));
        if url.len() > MAX_URL_BYTES {
            return Err(invalid(&format!("is longer than {MAX_URL_BYTES} bytes")));
        }
        let uri: Uri = url
            .parse()
            .map_err(|error| invalid(&format!("is malformed: {error}")))?;
        let (Some(scheme @ ("http" | "https")), Some(authority)) =
            (uri.scheme_str(), uri.authority())
        else {
            return Err(invalid("must start with https:// or http://"));
        };
        let host = authority.host();
        let has_only_a_host = match authority.port() {
            Some(port) => authority.as_str() == format!("{host}:{port}"),
            None => authority.as_str() == host,
        };
        if !has_only_a_host || host.is_empty() || host.contains('*') {
            return Err(invalid(
                "must have one host and a valid port, and no user or password",
            ));
        }
        let uses_tls = scheme == "https";
        Ok(Self {
            host: host.into(),
            port: authority
                .port_u16()
                .unwrap_or(if uses_tls { 443 } else { 80 }),
            uses_tls,
            uri,
        })
    }

    /// A URL without a path has `/`.
    fn path_and_query(&self) -> String {
        match self.uri.query() {
            Some(query) => format!("{}?{query}", self.uri.path()),
            None => self.uri.path().into(),
        }
    }

    fn bare_host(&self) -> String {
        self.host.trim_matches(['[', ']']).into()
    }
}

impl Sender {
    pub fn new(network: Option<Arc<dyn Network>>) -> Self {
        Self {
            network,
            tls: OnceCell::new(),
        }
    }

    /// Succeeds if the target answers with 2xx. It follows no redirect.
    pub async fn send(
        &self,
        target: &Target,
        policy: Arc<Policy>,
        message: Message<'_>,
    ) -> Result<(), String> {
        let mut proxy = Proxy::builder("webhook", policy);
        if let Some(network) = &self.network {
            proxy = proxy.network(network.clone());
        }
        let proxy = proxy.build();
        let result = timeout(TIMEOUT, self.exchange(target, proxy.clone(), message))
            .await
            .unwrap_or_else(|_| Err(format!("no answer came within {TIMEOUT:?}").into()));
        result.map_err(|failure| match proxy.denials().pop() {
            Some(denial) => format!("{}: {}", denial.destination, denial.reason),
            None => failure.to_string(),
        })
    }

    async fn exchange(
        &self,
        target: &Target,
        proxy: Proxy,
        message: Message<'_>,
    ) -> Result<(), Failure> {
        // Dropping these tasks closes the connection.
        let mut tasks = JoinSet::new();
        let (ours, theirs) = duplex(BUFFER_BYTES);
        let host = target.bare_host();
        let port = target.port;
        tasks.spawn(async move { _ = proxy.serve(&host, port, theirs).await });
        let mut stream: Box<dyn Stream> = Box::new(ours);
        if target.uses_tls {
            let tls = self
                .tls
                .get_or_try_init(async || spawn_blocking(tls_connector).await?)
                .await?;
            stream = Box::new(
                tls.connect(ServerName::try_from(target.bare_host())?, stream)
                    .await?,
            );
        }
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tasks.spawn(async { _ = connection.await });
        let time = Timestamp::now().as_second();
        let request = Request::post(target.path_and_query())
            .header(
                header::HOST,
                target
                    .uri
                    .authority()
                    .map_or("", |authority| authority.as_str()),
            )
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::USER_AGENT, "Spacelet")
            .header("webhook-id", message.id)
            .header("webhook-timestamp", time)
            .header("webhook-signature", signature(&message, time)?)
            .body(Full::new(Bytes::from(message.body.to_owned())))?;
        let status = sender.send_request(request).await?.status();
        if !status.is_success() {
            return Err(format!("it answered {status}").into());
        }
        Ok(())
    }
}

/// As the Standard Webhooks specification has it.
fn signature(message: &Message<'_>, time: i64) -> Result<String, Failure> {
    let secret = BASE64_STANDARD.decode(message.secret.trim_start_matches(SECRET_PREFIX))?;
    let signed = format!("{}.{time}.{}", message.id, message.body);
    let tag = hmac::sign(
        &hmac::Key::new(hmac::HMAC_SHA256, &secret),
        signed.as_bytes(),
    );
    Ok(format!("v1,{}", BASE64_STANDARD.encode(tag)))
}

fn tls_connector() -> Result<TlsConnector, Failure> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let config = ClientConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    Ok(Arc::new(config.with_no_client_auth()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_one_host_and_port() {
        for (url, host, port, path) in [
            ("https://example.com", "example.com", 443, "/"),
            (
                "https://example.com?token=a",
                "example.com",
                443,
                "/?token=a",
            ),
            ("http://hooks.test/a?b", "hooks.test", 80, "/a?b"),
            ("https://[2001:db8::1]:8443/", "[2001:db8::1]", 8443, "/"),
        ] {
            let target = Target::parse(url).unwrap();
            assert_eq!((&*target.host, target.port), (host, port));
            assert_eq!(target.path_and_query(), path);
        }
        for url in [
            "",
            "example.com",
            "ftp://a.test",
            "http://user@a.test",
            "http://*.test",
            "http://a.test:99999",
        ] {
            assert!(Target::parse(url).is_err(), "{url}");
        }
    }
}
