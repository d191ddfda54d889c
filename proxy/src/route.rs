//! From an allowed destination to a connection: resolve once, judge the answers, dial one of them.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::Poll;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::address::non_public_kind;
use crate::name::{Destination, Host};
use crate::policy::Scrutiny;
use crate::refusal::Refusal;
use crate::upstream::Upstream;
use crate::{IoFuture, Network, Policy, Stream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long one address has before the next is tried beside it, as RFC 8305 recommends.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 8;

/// A connection on the far side of the proxy.
pub(crate) struct Link {
    pub stream: Box<dyn Stream>,
    /// Set when the stream is no tunnel, and takes only HTTP requests for this proxy to forward.
    pub forwarder: Option<Upstream>,
}

/// Where a link leads, kept to judge it again under a later policy.
#[derive(Default)]
pub(crate) struct Peer {
    /// Unknown when the upstream proxy resolves the name.
    pub address: Option<IpAddr>,
    pub own_addresses: Vec<IpAddr>,
}

pub(crate) struct Route<'a> {
    pub network: &'a dyn Network,
    pub policy: &'a Policy,
    pub destination: &'a Destination,
}

impl Route<'_> {
    pub(crate) async fn connect(&self, scrutiny: Scrutiny) -> Result<(Link, Peer), Refusal> {
        let host = &self.destination.host;
        let needs_lookup = matches!(host, Host::Name(_)) && self.policy.mapped(host).is_none();
        let connecting = async {
            match &self.policy.upstream {
                Some(upstream) if upstream.resolves_names && needs_lookup => {
                    let link = self.connect_by_name(upstream, scrutiny).await;
                    Ok((link.map_err(connect_failure)?, Peer::default()))
                }
                _ => self.connect_by_address().await,
            }
        };
        timeout(CONNECT_TIMEOUT, connecting)
            .await
            .unwrap_or_else(|_| Err(connect_failure(io::ErrorKind::TimedOut.into())))
    }

    async fn connect_by_name(&self, upstream: &Upstream, scrutiny: Scrutiny) -> io::Result<Link> {
        let stream = self.dial_upstream(upstream).await?;
        // Such proxies commonly refuse CONNECT to port 80.
        if self.destination.port == 80 && scrutiny != Scrutiny::Raw {
            return Ok(Link {
                stream,
                forwarder: Some(upstream.clone()),
            });
        }
        Ok(Link {
            stream: upstream.tunnel(stream, self.destination).await?,
            forwarder: None,
        })
    }

    async fn connect_by_address(&self) -> Result<(Link, Peer), Refusal> {
        let answers = self.addresses_of(&self.destination.host).await;
        let answers =
            answers.map_err(|error| Refusal::failed(format!("can't resolve it: {error}")))?;
        let mut own_addresses = Vec::new();
        if answers
            .iter()
            .any(|&address| non_public_kind(address, &[]).is_none())
        {
            own_addresses = (self.network.own_addresses().await).map_err(|error| {
                Refusal::failed(format!("can't list the host's addresses: {error}"))
            })?;
        }
        let usable = self
            .policy
            .usable_addresses(self.destination, &answers, &own_addresses)?;
        let (stream, address) = race(&usable, |address| self.dial(address))
            .await
            .map_err(|error| connect_failure(error).at(usable[0]))?;
        Ok((
            Link {
                stream,
                forwarder: None,
            },
            Peer {
                address: Some(address),
                own_addresses,
            },
        ))
    }

    async fn addresses_of(&self, host: &Host) -> io::Result<Vec<IpAddr>> {
        match (host, self.policy.mapped(host)) {
            (_, Some(mapped)) => Ok(mapped.to_vec()),
            (Host::Address(address), None) => Ok(vec![*address]),
            (Host::Name(name), None) => self.network.resolve(name).await,
        }
    }

    fn dial(&self, address: IpAddr) -> IoFuture<'_, Box<dyn Stream>> {
        let port = self.destination.port;
        let Some(upstream) = &self.policy.upstream else {
            return self.network.dial(SocketAddr::new(address, port));
        };
        Box::pin(async move {
            let target = Destination {
                host: Host::Address(address),
                port,
            };
            upstream
                .tunnel(self.dial_upstream(upstream).await?, &target)
                .await
        })
    }

    /// The operator chose this server, so no rule applies to it.
    async fn dial_upstream(&self, upstream: &Upstream) -> io::Result<Box<dyn Stream>> {
        let dial = |address| {
            self.network
                .dial(SocketAddr::new(address, upstream.server.port))
        };
        let dialling = async { race(&self.addresses_of(&upstream.server.host).await?, dial).await };
        match dialling.await {
            Ok((stream, _)) => Ok(stream),
            Err(error) => Err(io::Error::other(format!(
                "the upstream proxy is unreachable: {error}"
            ))),
        }
    }
}

fn connect_failure(error: io::Error) -> Refusal {
    Refusal::failed(format!("can't connect: {error}"))
}

/// Dials the addresses in staggered order and keeps the first that connects.
async fn race<'a>(
    addresses: &[IpAddr],
    dial: impl Fn(IpAddr) -> IoFuture<'a, Box<dyn Stream>>,
) -> io::Result<(Box<dyn Stream>, IpAddr)> {
    let mut waiting = alternate_families(addresses).into_iter().take(MAX_ATTEMPTS);
    let mut attempts = Vec::new();
    let mut last_error = io::Error::other("the name has no address");
    loop {
        attempts.extend(waiting.next().map(|address| (dial(address), address)));
        if attempts.is_empty() {
            return Err(last_error);
        }
        let any_finished = poll_fn(|cx| {
            for (index, (attempt, _)) in attempts.iter_mut().enumerate() {
                if let Poll::Ready(result) = attempt.as_mut().poll(cx) {
                    return Poll::Ready((index, result));
                }
            }
            Poll::Pending
        });
        let (index, result) = tokio::select! {
            biased;
            finished = any_finished => finished,
            () = sleep(ATTEMPT_DELAY), if waiting.len() > 0 => continue,
        };
        let (_, address) = attempts.swap_remove(index);
        match result {
            Ok(stream) => return Ok((stream, address)),
            Err(error) => last_error = error,
        }
    }
}

/// Keeps the resolver's order within each family, so that a broken one costs a single delay.
fn alternate_families(addresses: &[IpAddr]) -> Vec<IpAddr> {
    let (first, second): (Vec<IpAddr>, Vec<IpAddr>) = addresses
        .iter()
        .partition(|address| address.is_ipv4() == addresses[0].is_ipv4());
    (0..addresses.len())
        .flat_map(|index| [first.get(index), second.get(index)])
        .flatten()
        .copied()
        .collect()
}
