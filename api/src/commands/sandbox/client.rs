//! Requests to a server, each on a connection of its own.

use std::env;
use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::{Method, Request, Uri, header};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use serde::de::DeserializeOwned;
use serde_json::Value;
use spacelet_server::v1::EVENT_STREAM_TYPE;
use spacelet_vmm::proxy::Stream;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::failure::{Context, Failure, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Completes "cannot ...".
pub const PARSE_RESPONSE: &str = "understand the server";

pub struct Client {
    url: Uri,
    key: String,
    tls: Option<TlsConnector>,
}

pub fn sandbox_path(id: &str) -> String {
    format!(
        "/v1/sandboxes/{}",
        utf8_percent_encode(id, NON_ALPHANUMERIC)
    )
}

impl Client {
    pub fn new(text: &str) -> Result<Self> {
        let url = text
            .parse()
            .ok()
            .filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")))
            .ok_or_else(|| {
                Failure::usage(format!(
                    "{text:?} is no URL; give one like http://127.0.0.1:7820"
                ))
            })?;
        let key = env::var("SPACELET_API_KEY")
            .ok()
            .filter(|key| !key.is_empty())
            .ok_or_else(|| Failure::usage("there is no key; set SPACELET_API_KEY"))?;
        let tls = (url.scheme_str() == Some("https"))
            .then(tls_connector)
            .transpose()?;
        Ok(Self { url, key, tls })
    }

    pub async fn send_for_json<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: impl Into<Bytes>,
    ) -> Result<T> {
        let response = self.send(method, path, body).await?.collect().await;
        serde_json::from_slice(&response.context(PARSE_RESPONSE)?.to_bytes())
            .context(PARSE_RESPONSE)
    }

    /// The body of a successful response, which is a stream wherever the API offers one.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: impl Into<Bytes>,
    ) -> Result<Incoming> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url.path().trim_end_matches('/')))
            .header(
                header::HOST,
                self.url
                    .authority()
                    .map_or("", |authority| authority.as_str()),
            )
            .header(header::AUTHORIZATION, format!("Bearer {}", self.key.trim()))
            .header(
                header::ACCEPT,
                format!("{EVENT_STREAM_TYPE}, application/json"),
            )
            .body(Full::new(body.into()))
            .map_err(|error| Failure::usage(format!("the URL or the key is unusable: {error}")))?;
        let unreachable = |cause: &dyn Display| {
            Failure::internal(format!(
                "cannot reach the server at {}: {cause}; check --url",
                self.url
            ))
        };
        let stream = timeout(CONNECT_TIMEOUT, self.connect())
            .await
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
            .map_err(|error| unreachable(&error))?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream))
            .await
            .map_err(|error| unreachable(&error))?;
        tokio::spawn(connection);
        let response = sender
            .send_request(request)
            .await
            .map_err(|error| unreachable(&error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let body = response
            .into_body()
            .collect()
            .await
            .context(PARSE_RESPONSE)?
            .to_bytes();
        let problem: Value = serde_json::from_slice(&body).unwrap_or_default();
        let detail = match problem["detail"].as_str() {
            Some(detail) => detail.replace(char::is_control, " "),
            None => format!("the server answered {status}"),
        };
        Err(match status.as_u16() {
            400..=409 => Failure::usage(detail),
            _ => Failure::internal(detail),
        })
    }

    async fn connect(&self) -> io::Result<Box<dyn Stream>> {
        let host = self.url.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = self
            .url
            .port_u16()
            .unwrap_or(if self.tls.is_some() { 443 } else { 80 });
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        let Some(tls) = &self.tls else {
            return Ok(Box::new(stream));
        };
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(tls.connect(name, stream).await?))
    }
}

fn tls_connector() -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let config = ClientConfig::builder_with_provider(spacelet_server::crypto_provider())
        .with_safe_default_protocol_versions()
        .map_err(Failure::internal)?
        .with_root_certificates(roots);
    Ok(Arc::new(config.with_no_client_auth()).into())
}
