//! A web server on ports 80 and 443, with HTTP/1.1 and HTTP/2, that records what it is asked.

use std::sync::{Arc, Mutex};

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ServerConfig;
use spacelet_vmm::proxy::{InspectOptions, Policy, Stream};
use tokio_rustls::TlsAcceptor;

use super::internet::{Internet, Site};

type Handler = dyn Fn(Request<Bytes>) -> Response<Bytes> + Send + Sync;

pub struct Web {
    /// Self-signed, so no guest trusts it unless told to.
    pub certificate_pem: String,
    site: Site,
    handler: Box<Handler>,
    requests: Mutex<Vec<String>>,
    connections: Mutex<usize>,
}

impl Web {
    /// Answers every request with `hello`.
    pub fn hello(internet: &Internet, site: Site) -> Arc<Self> {
        Self::start(internet, site, |_| Response::new("hello\n".into()))
    }

    pub fn start(
        internet: &Internet,
        site: Site,
        handler: impl Fn(Request<Bytes>) -> Response<Bytes> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (certificate_pem, tls) = self_signed_tls(site.name);
        let web = Arc::new(Self {
            certificate_pem,
            site,
            handler: Box::new(handler),
            requests: Mutex::default(),
            connections: Mutex::default(),
        });
        for (port, tls) in [(80, None), (443, Some(tls))] {
            let web = web.clone();
            internet.listen(site, port, move |stream| {
                *web.connections.lock().unwrap() += 1;
                tokio::spawn(web.clone().accept(stream, tls.clone()));
            });
        }
        web
    }

    pub fn allowed(&self) -> Policy {
        self.site.allowed_on("80,443")
    }

    /// A policy that inspects the site, so a guest can succeed only by trusting the proxy's
    /// authority.
    pub fn inspected(&self) -> Policy {
        let mut policy = self.allowed();
        policy
            .inspect(self.site.name, InspectOptions::default())
            .unwrap();
        policy.trust(&self.certificate_pem).unwrap();
        policy
    }

    /// Each request so far, as `GET /path HTTP/1.1`.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }

    pub fn connections(&self) -> usize {
        *self.connections.lock().unwrap()
    }

    async fn accept(self: Arc<Self>, stream: impl Stream, tls: Option<TlsAcceptor>) {
        let Some(tls) = tls else {
            return self.serve_http(stream, false).await;
        };
        if let Ok(stream) = tls.accept(stream).await {
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            self.serve_http(stream, is_http2).await;
        }
    }

    async fn serve_http(self: Arc<Self>, stream: impl Stream, is_http2: bool) {
        let service = service_fn(move |request| self.clone().answer(request));
        let stream = TokioIo::new(stream);
        // Clients hang up in all sorts of ways.
        let _ = if is_http2 {
            let builder = http2::Builder::new(TokioExecutor::new());
            builder.serve_connection(stream, service).await
        } else {
            http1::Builder::new()
                .serve_connection(stream, service)
                .await
        };
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> hyper::Result<Response<Full<Bytes>>> {
        let (head, body) = request.into_parts();
        let line = format!("{} {} {:?}", head.method, head.uri.path(), head.version);
        self.requests.lock().unwrap().push(line);
        let request = Request::from_parts(head, body.collect().await?.to_bytes());
        Ok((self.handler)(request).map(Full::new))
    }
}

pub fn empty(status: u16) -> Response<Bytes> {
    let response = Response::builder().status(status);
    response.body(Bytes::new()).unwrap()
}

fn self_signed_tls(name: &str) -> (String, TlsAcceptor) {
    let certified = rcgen::generate_simple_self_signed([name.into()]).unwrap();
    #[allow(deprecated, reason = "the proxy's own back end")]
    let crypto = rustls::crypto::ring::default_provider();
    let mut config = ServerConfig::builder_with_provider(crypto.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(
            vec![certified.cert.der().clone()],
            certified.signing_key.into(),
        )
        .unwrap();
    config.alpn_protocols = ["h2", "http/1.1"].map(Vec::from).into();
    (certified.cert.pem(), Arc::new(config).into())
}
