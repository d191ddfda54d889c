//! An HTTP server that records requests and echoes their bodies, and a client for it.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::service::service_fn;
use hyper::{Request, Response, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};
use spacelet_proxy::Stream;
use tokio_rustls::TlsAcceptor;

use super::Fixture;

type Body = BoxBody<Bytes, Infallible>;

#[derive(Clone, Default)]
pub struct RequestLog(Arc<Mutex<Vec<Parts>>>);

impl RequestLog {
    /// `METHOD /path` of each request so far.
    pub fn lines(&self) -> Vec<String> {
        self.0
            .lock()
            .unwrap()
            .iter()
            .map(|head| format!("{} {}", head.method, head.uri.path()))
            .collect()
    }

    /// The header's values in the last request.
    pub fn header(&self, name: &str) -> Vec<String> {
        let heads = self.0.lock().unwrap();
        let values = heads.last().unwrap().headers.get_all(name);
        values
            .iter()
            .map(|value| value.to_str().unwrap().to_owned())
            .collect()
    }

    async fn serve(self, stream: impl Stream, is_http2: bool) {
        let service = service_fn(move |request: Request<Incoming>| {
            let (head, body) = request.into_parts();
            let mut response = Response::builder();
            if head.uri.path() == "/redirect" {
                response = response.status(302).header("location", "https://b.test/");
            }
            self.0.lock().unwrap().push(head);
            async { response.body(body) }
        });
        let io = TokioIo::new(stream);
        let _ = if is_http2 {
            server::conn::http2::Builder::new(TokioExecutor::new())
                .serve_connection(io, service)
                .await
        } else {
            server::conn::http1::Builder::new()
                .serve_connection(io, service)
                .await
        };
    }
}

impl Fixture {
    pub fn serve_web(&self, tls: Option<TlsAcceptor>) -> RequestLog {
        let listener = self.listener.clone();
        let received = RequestLog::default();
        let result = received.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                let tls = tls.clone();
                let received = received.clone();
                tokio::spawn(async move {
                    let Some(tls) = tls else {
                        return received.serve(stream, false).await;
                    };
                    if let Ok(stream) = tls.accept(stream).await {
                        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
                        received.serve(stream, is_http2).await;
                    }
                });
            }
        });
        result
    }

    pub async fn client(&self, host: &str, protocol: &str) -> Client {
        let stream = self.inspected_tls(host, protocol).await;
        assert_eq!(
            stream.get_ref().1.alpn_protocol(),
            Some(protocol.as_bytes())
        );
        let io = TokioIo::new(stream);
        if protocol == "h2" {
            let (sender, connection) = client::conn::http2::handshake(TokioExecutor::new(), io)
                .await
                .unwrap();
            tokio::spawn(connection);
            return Client::Http2(sender);
        }
        let (sender, connection) = client::conn::http1::handshake(io).await.unwrap();
        tokio::spawn(connection);
        Client::Http1(sender)
    }

    /// The status of one request to `a.test`, on a new inspected connection.
    pub async fn status(&self, protocol: &str, request: Request<Body>) -> u16 {
        self.client("a.test", protocol)
            .await
            .send(request)
            .await
            .status()
            .as_u16()
    }
}

pub enum Client {
    Http1(client::conn::http1::SendRequest<Body>),
    Http2(client::conn::http2::SendRequest<Body>),
}

impl Client {
    pub async fn send(&mut self, request: Request<Body>) -> Response<Incoming> {
        match self {
            Self::Http1(sender) => {
                sender.ready().await.unwrap();
                sender.send_request(request).await.unwrap()
            }
            Self::Http2(sender) => sender.send_request(request).await.unwrap(),
        }
    }
}

pub fn request(method: &str, url: &str, headers: &[(&str, &str)]) -> Request<Body> {
    let mut builder = Request::builder().method(method).uri(url);
    for (name, value) in headers {
        builder = builder.header(*name, *value);
    }
    builder.body(Full::default().boxed()).unwrap()
}

pub async fn text(response: Response<Incoming>) -> String {
    String::from_utf8(response.collect().await.unwrap().to_bytes().into()).unwrap()
}
