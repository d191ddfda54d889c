//! Requests to a server, each on a connection of its own.

use std::env;
use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::http::request;
use hyper::{Method, Request, Response, StatusCode, Uri, header};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use serde::de::DeserializeOwned;
use serde_json::Value;
use spacelet_server::v1::{EVENT_STREAM_TYPE, Page};
use spacelet_server::websocket;
use spacelet_vmm::proxy::Stream;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::failure::{Context, Failure, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Completes "cannot ...".
pub const PARSE_RESPONSE: &str = "understand the server";

pub type RequestBody = UnsyncBoxBody<Bytes, io::Error>;

#[derive(Clone)]
pub struct Client {
    pub url: Uri,
    key: String,
    tls: Option<TlsConnector>,
}

/// For a segment of a path, or a value in a query.
pub fn escaped(text: &str) -> impl Display {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}

pub fn sandbox_path(id: &str) -> String {
    format!("/v1/sandboxes/{}", escaped(id))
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
        read_json(self.send(method, path, body).await?).await
    }

    /// `None` if the server finds nothing at `path`.
    pub async fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let request = self.request(Method::GET, path);
        let response = self.exchange(request, whole_body("")).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        read_json(check(response).await?.into_body())
            .await
            .map(Some)
    }

    /// The items of all the pages of a list.
    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        let mut page_path = path.to_owned();
        loop {
            let page: Page<Value> = self.send_for_json(Method::GET, &page_path, "").await?;
            all.extend(page.items);
            let Some(cursor) = page.next else {
                return Ok(all);
            };
            page_path = format!("{path}?after={}", escaped(&cursor));
        }
    }

    /// The body of a successful response, which is a stream wherever the API offers one.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: impl Into<Bytes>,
    ) -> Result<Incoming> {
        self.send_stream(method, path, whole_body(body)).await
    }

    pub async fn send_stream(
        &self,
        method: Method,
        path: &str,
        body: RequestBody,
    ) -> Result<Incoming> {
        let response = self.exchange(self.request(method, path), body).await?;
        Ok(check(response).await?.into_body())
    }

    /// Asks for a WebSocket. The response may be a refusal, which [`check`] turns into a failure.
    pub async fn request_websocket(&self, path: &str) -> Result<Response<Incoming>> {
        let mut request = self.request(Method::GET, path);
        for (name, value) in websocket::request_headers() {
            request = request.header(name, value);
        }
        self.exchange(request, whole_body("")).await
    }

    fn request(&self, method: Method, path: &str) -> request::Builder {
        Request::builder()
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
    }

    async fn exchange(
        &self,
        request: request::Builder,
        body: RequestBody,
    ) -> Result<Response<Incoming>> {
        let request = request
            .body(body)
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
        tokio::spawn(connection.with_upgrades());
        sender
            .send_request(request)
            .await
            .map_err(|error| unreachable(&error))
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

/// Turns a response that refuses the request into a failure.
pub async fn check(response: Response<Incoming>) -> Result<Response<Incoming>> {
    let status = response.status();
    if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(response);
    }
    let problem: Value = read_json(response.into_body()).await.unwrap_or_default();
    let detail = match problem["detail"].as_str() {
        Some(detail) => detail.replace(char::is_control, " "),
        None => format!("the server answered {status}"),
    };
    Err(match status.as_u16() {
        400..=409 => Failure::usage(detail),
        _ => Failure::internal(detail),
    })
}

/// An empty body reads as `null`.
async fn read_json<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    let bytes = body.collect().await.context(PARSE_RESPONSE)?.to_bytes();
    let text: &[u8] = if bytes.is_empty() { b"null" } else { &bytes };
    serde_json::from_slice(text).context(PARSE_RESPONSE)
}

fn whole_body(bytes: impl Into<Bytes>) -> RequestBody {
    let body = Full::new(bytes.into());
    body.map_err(|never| match never {}).boxed_unsync()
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
