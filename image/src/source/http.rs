//! Connections to registries, with redirects and retries.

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
use super::retry::{self, Backoff, MAX_RETRIES};
use crate::problem::{Problem, quoted};
use crate::progress::Progress;

const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;

/// Which servers a client may reach without TLS.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PlainHttp {
    Never,
    OnLoopback,
    Anywhere,
}

/// Why a request has failed.
#[derive(Clone)]
pub(super) struct Failure {
    pub(super) problem: Problem,
    /// The server is unreachable or busy, as opposed to having refused.
    pub(super) is_outage: bool,
}

impl<T: Into<Problem>> From<T> for Failure {
    fn from(problem: T) -> Self {
        Self {
            problem: problem.into(),
            is_outage: false,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Request<'a> {
    pub(super) accept: &'a str,
    /// It goes only to the scheme, host and port that the request is first sent to.
    pub(super) authorization: Option<&'a str>,
    /// The first byte that is wanted.
    pub(super) offset: u64,
    pub(super) is_head: bool,
}

pub(super) struct Client<'a> {
    direct: Agent,
    /// Goes through the environment's proxy, if there is one.
    proxied: Result<Agent, Problem>,
    plain_http: PlainHttp,
    pub(super) max_retries: u32,
    pub(super) options: &'a Options,
    progress: &'a dyn Fn(Progress),
}

impl<'a> Client<'a> {
    pub(super) fn new(
        options: &'a Options,
        dial: Option<&Dial>,
        plain_http: PlainHttp,
        progress: &'a dyn Fn(Progress),
    ) -> Self {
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
        let proxy = if options.dial_has_proxy {
            Ok(None)
        } else {
            proxy::from_env()
        };
        Self {
            direct: new_agent(options, dial, tls.clone(), None),
            proxied: proxy.map(|proxy| new_agent(options, dial, tls, proxy)),
            plain_http,
            max_retries: MAX_RETRIES,
            options,
            progress,
        }
    }

    pub(super) fn backoff(&self) -> Backoff<'a> {
        Backoff::new(self.options, self.progress)
    }

    /// Follows redirects, so the response's URI may differ from `first`.
    pub(super) fn send(&self, first: &Uri, request: Request) -> Result<Response<Body>, Failure> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let agent = self.agent(&url)?;
            let response = self.with_retries(&url, || {
                let mut builder = if request.is_head {
                    agent.head(&url)
                } else {
                    agent.get(&url)
                };
                builder = builder.header(header::ACCEPT, request.accept);
                if let Some(value) = request.authorization
                    && is_same_origin(first, &url)
                {
                    builder = builder.header(header::AUTHORIZATION, value);
                }
                if request.offset > 0 {
                    builder = builder.header(header::RANGE, format!("bytes={}-", request.offset));
                }
                builder.call()
            })?;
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
        Err(format!("{} redirects too often", host(first)).into())
    }

    /// Once it gives up on a busy server, it returns that server's last response.
    fn with_retries(
        &self,
        url: &Uri,
        call: impl Fn() -> Result<Response<Body>, ureq::Error>,
    ) -> Result<Response<Body>, Failure> {
        let mut backoff = self.backoff();
        loop {
            retry::check_not_cancelled(self.options)?;
            match call() {
                Ok(response) => {
                    let status = response.status();
                    debug!(host = host(url), status = status.as_u16(), "answered");
                    let problem = format!("{} answered {status}", host(url));
                    let asked = retry::retry_after(response.headers());
                    if !retry::is_temporary(status)
                        || !backoff.wait(&problem, self.max_retries, asked)
                    {
                        return Ok(response);
                    }
                }
                Err(error) => {
                    let retries = retry::retries_after(&error);
                    let problem =
                        format!("no answer from {}: {}", host(url), describe_error(error));
                    if !backoff.wait(&problem, retries.min(self.max_retries), None) {
                        return Err(Failure {
                            problem,
                            is_outage: retries > 0,
                        });
                    }
                }
            }
        }
    }

    /// A server that expects TLS hangs up or answers 400.
    pub(super) fn speaks_plain_http(&self, url: &Uri) -> bool {
        self.direct
            .get(url)
            .call()
            .is_ok_and(|response| response.status() != StatusCode::BAD_REQUEST)
    }

    /// Follows no redirect, since the form holds a secret.
    pub(super) fn post(&self, url: &Uri, form: &[(&str, &str)]) -> Result<Response<Body>, Failure> {
        let agent = self.agent(url)?;
        self.with_retries(url, || agent.post(url).send_form(form.iter().copied()))
    }

    fn agent(&self, url: &Uri) -> Result<&Agent, Problem> {
        let allows_http = match self.plain_http {
            PlainHttp::Never => false,
            PlainHttp::OnLoopback => is_loopback(url),
            PlainHttp::Anywhere => true,
        };
        match url.scheme_str() {
            Some("https") if is_loopback(url) || proxy::is_bypassed_for(bare_host(url)) => {
                Ok(&self.direct)
            }
            Some("https") => self.proxied.as_ref().map_err(Clone::clone),
            Some("http") if allows_http => Ok(&self.direct),
            _ => Err(format!(
                "the server points to {}, but not over https",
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

fn new_agent(
    options: &Options,
    dial: Option<&Dial>,
    tls: TlsConfig,
    proxy: Option<Proxy>,
) -> Agent {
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
    match dial.cloned() {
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
