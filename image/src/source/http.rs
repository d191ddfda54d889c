//! Connections to registries, and redirects.

use std::fmt;
use std::io::{ErrorKind, Read, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use ureq::config::Config;
use ureq::http::{Response, StatusCode, Uri, header};
use ureq::tls::{Certificate, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    Buffers, ConnectProxyConnector, ConnectionDetails, Connector, Either, LazyBuffers, NextTimeout,
    RustlsConnector, TcpConnector, Transport,
};
use ureq::{Agent, Body, Proxy};

use super::{Dial, Options, proxy};
use crate::problem::{Problem, quoted};

const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;

pub(super) struct Client {
    direct: Agent,
    /// Goes through the environment's proxy, if there is one.
    outside: Result<Agent, Problem>,
    /// Only a registry on loopback may lead to plain HTTP, and only to loopback.
    allows_plain: bool,
}

/// A response, and where it came from in the end.
pub(super) struct Answer {
    pub(super) response: Response<Body>,
    pub(super) url: Uri,
}

impl Client {
    pub(super) fn new(options: &Options, allows_plain: bool) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let tls = TlsConfig::builder()
            .root_certs(
                roots
                    .iter()
                    .map(|it| Certificate::from_der(it).to_owned())
                    .into(),
            )
            .unversioned_rustls_crypto_provider(crypto())
            .build();
        Self {
            direct: agent(options, tls.clone(), None),
            outside: proxy::from_env().map(|proxy| agent(options, tls, proxy)),
            allows_plain,
        }
    }

    /// Follows redirects. `authorization` goes only to the scheme, host and port of `first`.
    pub(super) fn get(
        &self,
        first: &Uri,
        accept: &str,
        authorization: Option<&str>,
    ) -> Result<Answer, Problem> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.agent(&url)?.get(&url).header(header::ACCEPT, accept);
            if let Some(value) = authorization.filter(|_| is_same_origin(first, &url)) {
                request = request.header(header::AUTHORIZATION, value);
            }
            let response = request.call().map_err(|error| unreachable(&url, error))?;
            match response.headers().get(header::LOCATION) {
                Some(location) if response.status().is_redirection() => {
                    let next = location.to_str().ok().and_then(|it| join(&url, it));
                    url =
                        next.ok_or_else(|| format!("{} sent a malformed redirect", host(&url)))?;
                }
                _ => return Ok(Answer { response, url }),
            }
        }
        Err(format!("{} redirects too often", host(first)))
    }

    /// A server that expects TLS hangs up or answers 400.
    pub(super) fn answers_plainly(&self, url: &Uri) -> bool {
        let response = self.direct.get(url).call();
        response.is_ok_and(|it| it.status() != StatusCode::BAD_REQUEST)
    }

    /// Follows no redirect, since the form holds a secret.
    pub(super) fn post(&self, url: &Uri, form: &[(&str, &str)]) -> Result<Answer, Problem> {
        let sent = self.agent(url)?.post(url).send_form(form.iter().copied());
        let response = sent.map_err(|error| unreachable(url, error))?;
        Ok(Answer {
            response,
            url: url.clone(),
        })
    }

    fn agent(&self, url: &Uri) -> Result<&Agent, Problem> {
        match (url.scheme_str(), is_loopback(url)) {
            (Some("https"), false) if !proxy::is_bypassed_for(bare_host(url)) => {
                self.outside.as_ref().map_err(Clone::clone)
            }
            (Some("https"), _) => Ok(&self.direct),
            (Some("http"), true) if self.allows_plain => Ok(&self.direct),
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
fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn agent(options: &Options, tls: TlsConfig, proxy: Option<Proxy>) -> Agent {
    let stall = options.stall_timeout.unwrap_or(STALL_TIMEOUT);
    let config = Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .user_agent(concat!("spacelet/", env!("CARGO_PKG_VERSION")))
        .proxy(proxy)
        .tls_config(tls)
        .timeout_resolve(Some(stall))
        .timeout_connect(Some(stall))
        .timeout_recv_response(Some(stall))
        .timeout_per_read(Some(stall))
        .timeout_per_write(Some(stall));
    let proxied = ().chain(ConnectProxyConnector::default());
    match options.dial.clone() {
        None => {
            let connector = proxied
                .chain(TcpConnector::default())
                .chain(RustlsConnector::default());
            Agent::with_parts(config.build(), connector, DefaultResolver::default())
        }
        Some(dial) => {
            let connector = proxied
                .chain(Dialer { dial, stall })
                .chain(RustlsConnector::default());
            Agent::with_parts(config.max_idle_connections(0).build(), connector, NoLookup)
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

/// For messages. The rest of a URL may hold a secret.
pub(super) fn host(url: &Uri) -> &str {
    let authority = url.authority().map_or("", |it| it.as_str());
    authority.rsplit('@').next().unwrap_or_default()
}

fn bare_host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn port(url: &Uri) -> u16 {
    let usual = if url.scheme_str() == Some("http") {
        80
    } else {
        443
    };
    url.port_u16().unwrap_or(usual)
}

fn join(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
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

fn unreachable(url: &Uri, error: ureq::Error) -> Problem {
    format!("no answer from {}: {}", host(url), explain(error))
}

pub(super) fn explain(error: ureq::Error) -> Problem {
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

#[derive(Debug)]
struct NoLookup;

impl Resolver for NoLookup {
    fn resolve(
        &self,
        _: &Uri,
        _: &Config,
        _: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        Ok(self.empty())
    }
}

struct Dialer {
    dial: Dial,
    stall: Duration,
}

impl fmt::Debug for Dialer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Dialer")
    }
}

impl<In: Transport> Connector<In> for Dialer {
    type Out = Either<In, Dialed>;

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
        stream.set_read_timeout(Some(self.stall))?;
        stream.set_write_timeout(Some(self.stall))?;
        let config = details.config;
        let buffers = LazyBuffers::new(config.input_buffer_size(), config.output_buffer_size());
        Ok(Some(Either::B(Dialed { stream, buffers })))
    }
}

#[derive(Debug)]
struct Dialed {
    stream: UnixStream,
    buffers: LazyBuffers,
}

impl Transport for Dialed {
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

    /// It is never used for a second request.
    fn is_open(&mut self) -> bool {
        false
    }
}
