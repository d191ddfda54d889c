//! Connections to registries, and redirects.

use std::io::{ErrorKind, Read, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use tracing::debug;
use ureq::config::Config;
use ureq::http::{Response, StatusCode, Uri, header};
use ureq::tls::{Certificate, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    Buffers, ConnectProxyConnector, ConnectionDetails, Connector, Either, LazyBuffers, NextTimeout,
    RustlsConnector, TcpConnector, Transport,
};
use ureq::{Agent, Body, Proxy};

use super::options::{Dial, Options};
use super::proxy;
use crate::problem::{Problem, quoted};

const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;

pub(super) struct Client {
    direct: Agent,
    /// Goes through the environment's proxy, if there is one.
    proxied: Result<Agent, Problem>,
    /// Only a registry on loopback may lead to plain HTTP, and only to loopback.
    allows_http: bool,
}

impl Client {
    pub(super) fn new(options: &Options, allows_http: bool) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let tls = TlsConfig::builder()
            .root_certs(
                roots
                    .iter()
                    .map(|der| Certificate::from_der(der).to_owned())
                    .into(),
            )
            .unversioned_rustls_crypto_provider(crypto_provider())
            .build();
        Self {
            direct: new_agent(options, tls.clone(), None),
            proxied: proxy::from_env().map(|proxy| new_agent(options, tls, proxy)),
            allows_http,
        }
    }

    /// Follows redirects, so the response's URI may differ from `first`. `authorization` goes only
    /// to the scheme, host and port of `first`.
    pub(super) fn get(
        &self,
        first: &Uri,
        accept: &str,
        authorization: Option<&str>,
    ) -> Result<Response<Body>, Problem> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.agent(&url)?.get(&url).header(header::ACCEPT, accept);
            if let Some(value) = authorization
                && is_same_origin(first, &url)
            {
                request = request.header(header::AUTHORIZATION, value);
            }
            let response = request
                .call()
                .map_err(|error| connection_problem(&url, error))?;
            debug!(
                host = host(&url),
                status = response.status().as_u16(),
                "GET"
            );
            match response.headers().get(header::LOCATION) {
                Some(location) if response.status().is_redirection() => {
                    url = location
                        .to_str()
                        .ok()
                        .and_then(|location| resolve_redirect(&url, location))
                        .ok_or_else(|| format!("{} sent a malformed redirect", host(&url)))?;
                }
                _ => return Ok(response),
            }
        }
        Err(format!("{} redirects too often", host(first)))
    }

    /// A server that expects TLS hangs up or answers 400.
    pub(super) fn speaks_plain_http(&self, url: &Uri) -> bool {
        self.direct
            .get(url)
            .call()
            .is_ok_and(|response| response.status() != StatusCode::BAD_REQUEST)
    }

    /// Follows no redirect, since the form holds a secret.
    pub(super) fn post(&self, url: &Uri, form: &[(&str, &str)]) -> Result<Response<Body>, Problem> {
        self.agent(url)?
            .post(url)
            .send_form(form.iter().copied())
            .map_err(|error| connection_problem(url, error))
    }

    fn agent(&self, url: &Uri) -> Result<&Agent, Problem> {
        match url.scheme_str() {
            Some("https") if is_loopback(url) || proxy::is_bypassed_for(bare_host(url)) => {
                Ok(&self.direct)
            }
            Some("https") => self.proxied.as_ref().map_err(Clone::clone),
            Some("http") if self.allows_http && is_loopback(url) => Ok(&self.direct),
            _ => Err(format!(
                "the registry points to {}, but not over https",
                quoted(host(url))
            )),
        }
    }
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds in seconds"
)]
fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn new_agent(options: &Options, tls: TlsConfig, proxy: Option<Proxy>) -> Agent {
    let stall_timeout = options.stall_timeout.unwrap_or(STALL_TIMEOUT);
    let config = Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .user_agent(concat!("spacelet/", env!("CARGO_PKG_VERSION")))
        .proxy(proxy)
        .tls_config(tls)
        .timeout_resolve(Some(stall_timeout))
        .timeout_connect(Some(stall_timeout))
        .timeout_recv_response(Some(stall_timeout))
        .timeout_per_read(Some(stall_timeout))
        .timeout_per_write(Some(stall_timeout));
    let tunnel = ().chain(ConnectProxyConnector::default());
    match options.dial.clone() {
        None => {
            let connector = tunnel
                .chain(TcpConnector::default())
                .chain(RustlsConnector::default());
            Agent::with_parts(config.build(), connector, DefaultResolver::default())
        }
        Some(dial) => {
            let connector = tunnel
                .chain(DialConnector {
                    dial,
                    stall_timeout,
                })
                .chain(RustlsConnector::default());
            Agent::with_parts(
                config.max_idle_connections(0).build(),
                connector,
                NoResolver,
            )
        }
    }
}

pub(super) fn is_loopback(url: &Uri) -> bool {
    let host = bare_host(url);
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

pub(super) fn is_same_origin(one: &Uri, other: &Uri) -> bool {
    one.scheme() == other.scheme()
        && port(one) == port(other)
        && bare_host(one).eq_ignore_ascii_case(bare_host(other))
}

/// The host and port, for messages. The rest of a URL may hold a secret.
pub(super) fn host(url: &Uri) -> &str {
    let authority = url.authority().map_or("", |authority| authority.as_str());
    authority.rsplit('@').next().unwrap_or_default()
}

fn bare_host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn port(url: &Uri) -> u16 {
    let default = if url.scheme_str() == Some("http") {
        80
    } else {
        443
    };
    url.port_u16().unwrap_or(default)
}

fn resolve_redirect(base: &Uri, location: &str) -> Option<Uri> {
    let scheme = base.scheme_str()?;
    let authority = base.authority()?;
    let has_scheme = location.split(['/', '?']).next()?.ends_with(':');
    let url = match location.as_bytes() {
        _ if has_scheme => location.into(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{authority}{location}"),
        _ => format!(
            "{scheme}://{authority}{}/{location}",
            base.path().rsplit_once('/')?.0
        ),
    };
    url.parse().ok()
}

fn connection_problem(url: &Uri, error: ureq::Error) -> Problem {
    format!("no answer from {}: {}", host(url), describe_error(error))
}

pub(super) fn describe_error(error: ureq::Error) -> Problem {
    match error {
        ureq::Error::Io(error)
            if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) =>
        {
            error.to_string()
        }
        ureq::Error::Io(_) | ureq::Error::Timeout(_) => "the connection has stalled".into(),
        error => error.to_string(),
    }
}

/// With a [`Dial`], names are resolved by whatever it connects to.
#[derive(Debug)]
struct NoResolver;

impl Resolver for NoResolver {
    fn resolve(
        &self,
        _: &Uri,
        _: &Config,
        _: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        Ok(self.empty())
    }
}

#[derive(derive_more::Debug)]
struct DialConnector {
    #[debug(skip)]
    dial: Dial,
    stall_timeout: Duration,
}

impl<In: Transport> Connector<In> for DialConnector {
    type Out = Either<In, UnixTransport>;

    fn connect(
        &self,
        details: &ConnectionDetails,
        tunnel: Option<In>,
    ) -> Result<Option<Self::Out>, ureq::Error> {
        if let Some(tunnel) = tunnel {
            return Ok(Some(Either::A(tunnel)));
        }
        let stream = (self.dial)(bare_host(details.uri), port(details.uri))?;
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(self.stall_timeout))?;
        stream.set_write_timeout(Some(self.stall_timeout))?;
        let config = details.config;
        let buffers = LazyBuffers::new(config.input_buffer_size(), config.output_buffer_size());
        Ok(Some(Either::B(UnixTransport { stream, buffers })))
    }
}

#[derive(Debug)]
struct UnixTransport {
    stream: UnixStream,
    buffers: LazyBuffers,
}

impl Transport for UnixTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, _: NextTimeout) -> Result<(), ureq::Error> {
        Ok(self.stream.write_all(&self.buffers.output()[..amount])?)
    }

    fn await_input(&mut self, _: NextTimeout) -> Result<bool, ureq::Error> {
        let count = loop {
            match self.stream.read(self.buffers.input_append_buf()) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        self.buffers.input_appended(count);
        Ok(count > 0)
    }

    /// A connection is never used for a second request.
    fn is_open(&mut self) -> bool {
        false
    }
}
