//! Connects to an allowed destination: resolves it once, checks the addresses, and dials one of
//! them.
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryFutureExt};

use tokio::time::{sleep, timeout};

use crate::address::non_public_kind;
use crate::destination::{Destination, Host};
use crate::policy::{CheckLevel, HostProxy, Upstream};
use crate::refusal::Refusal;
use crate::tunnel::open_tunnel;
use crate::{IoFuture, Network, Policy, Stream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an attempt runs before the next address is tried in parallel, as RFC 8305 recommends.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 8;

/// The proxy's connection to the server, direct or through the upstream proxy.
pub(crate) struct ServerStream {
    pub stream: Box<dyn Stream>,
    /// Set when the stream is not a tunnel, and takes only HTTP requests for the upstream proxy to
    /// forward.
    pub forward_proxy: Option<Upstream>,
}

/// The address that was dialled, kept so that a later policy can check it again.
#[derive(Default)]
pub(crate) struct Peer {
    /// Unknown when the upstream proxy resolves the name.
    pub address: Option<IpAddr>,
    pub own_addresses: Vec<IpAddr>,
}

struct CheckedAddresses {
    /// Those of the destination that the policy allows. There is at least one.
    usable: Vec<IpAddr>,
    /// Those of this machine.
    own: Vec<IpAddr>,
}

pub(crate) struct Dialer<'a> {
    pub network: &'a dyn Network,
    pub policy: &'a Policy,
    pub destination: &'a Destination,
}

impl Dialer<'_> {
    pub(crate) async fn connect(
        &self,
        check_level: CheckLevel,
    ) -> Result<(ServerStream, Peer), Refusal> {
        let host = &self.destination.host;
        let needs_lookup =
            matches!(host, Host::Name(_)) && self.policy.mapped_addresses(host).is_none();
        let connecting = async {
            match &self.policy.upstream {
                Some(upstream) if upstream.resolves_names && needs_lookup => {
                    let server = self
                        .connect_by_name(upstream, check_level)
                        .await
                        .map_err(connect_failure)?;
                    Ok((server, Peer::default()))
                }
                upstream => match self.policy.host_proxy_for(self.destination) {
                    Some(proxy) => self.connect_with_host_proxy(proxy, check_level).await,
                    None => {
                        let addresses = self.check(self.resolve().await?).await?;
                        self.connect_by_address(addresses, upstream.as_ref()).await
                    }
                },
            }
        };
        timeout(CONNECT_TIMEOUT, connecting)
            .await
            .unwrap_or_else(|_| Err(connect_failure(io::ErrorKind::TimedOut.into())))
    }

    async fn connect_by_name(
        &self,
        upstream: &Upstream,
        check_level: CheckLevel,
    ) -> io::Result<ServerStream> {
        let stream = self.dial_upstream(upstream).await?;
        // Proxies that resolve names commonly refuse CONNECT to port 80.
        if self.destination.port == 80 && check_level != CheckLevel::Raw {
            return Ok(ServerStream {
                stream,
                forward_proxy: Some(upstream.clone()),
            });
        }
        Ok(ServerStream {
            stream: open_tunnel(upstream, stream, self.destination).await?,
            forward_proxy: None,
        })
    }

    /// The host's proxy is for public addresses. Others that the policy allows are dialled directly.
    async fn connect_with_host_proxy(
        &self,
        proxy: &HostProxy,
        check_level: CheckLevel,
    ) -> Result<(ServerStream, Peer), Refusal> {
        let upstream = || {
            let problem = "HTTPS_PROXY is no proxy's URL; write http://HOST:PORT";
            proxy
                .upstream
                .as_ref()
                .ok_or_else(|| Refusal::failed(problem))
        };
        let may_send_name = self.policy.may_send_name(proxy, self.destination);
        match self.resolve().await {
            // Behind a proxy, a machine often has no resolver for public names.
            Err(_) if may_send_name => {}
            resolved => {
                let addresses = self.check(resolved?).await?;
                if non_public_kind(addresses.usable[0], &addresses.own).is_some() {
                    return self.connect_by_address(addresses, None).await;
                }
                if !may_send_name {
                    return self.connect_by_address(addresses, Some(upstream()?)).await;
                }
            }
        }
        let server = self.connect_by_name(upstream()?, check_level).await;
        Ok((server.map_err(connect_failure)?, Peer::default()))
    }

    async fn resolve(&self) -> Result<Vec<IpAddr>, Refusal> {
        self.addresses_of(&self.destination.host)
            .await
            .map_err(|error| Refusal::failed(format!("can't resolve it: {error}")))
    }

    async fn check(&self, resolved: Vec<IpAddr>) -> Result<CheckedAddresses, Refusal> {
        let mut own_addresses = Vec::new();
        if resolved
            .iter()
            .any(|&address| non_public_kind(address, &[]).is_none())
        {
            own_addresses = self.network.own_addresses().await.map_err(|error| {
                Refusal::failed(format!("can't list the host's addresses: {error}"))
            })?;
        }
        let usable = self
            .policy
            .usable_addresses(self.destination, &resolved, &own_addresses)?;
        Ok(CheckedAddresses {
            usable,
            own: own_addresses,
        })
    }

    async fn connect_by_address(
        &self,
        addresses: CheckedAddresses,
        upstream: Option<&Upstream>,
    ) -> Result<(ServerStream, Peer), Refusal> {
        let usable = addresses.usable;
        let (stream, address) = dial_staggered(&usable, |address| self.dial(address, upstream))
            .await
            .map_err(|error| connect_failure(error).with_address(usable[0]))?;
        Ok((
            ServerStream {
                stream,
                forward_proxy: None,
            },
            Peer {
                address: Some(address),
                own_addresses: addresses.own,
            },
        ))
    }

    async fn addresses_of(&self, host: &Host) -> io::Result<Vec<IpAddr>> {
        match (host, self.policy.mapped_addresses(host)) {
            (_, Some(mapped)) => Ok(mapped.to_vec()),
            (Host::Address(address), None) => Ok(vec![*address]),
            (Host::Name(name), None) => self.network.resolve(name).await,
        }
    }

    fn dial<'a>(
        &'a self,
        address: IpAddr,
        upstream: Option<&'a Upstream>,
    ) -> IoFuture<'a, Box<dyn Stream>> {
        let port = self.destination.port;
        let Some(upstream) = upstream else {
            return self.network.dial(SocketAddr::new(address, port));
        };
        Box::pin(async move {
            let target = Destination {
                host: Host::Address(address),
                port,
            };
            open_tunnel(upstream, self.dial_upstream(upstream).await?, &target).await
        })
    }

    /// The operator chose the upstream proxy, so no rule applies to it.
    async fn dial_upstream(&self, upstream: &Upstream) -> io::Result<Box<dyn Stream>> {
        let dial = |address| {
            self.network
                .dial(SocketAddr::new(address, upstream.server.port))
        };
        let dialling =
            async { dial_staggered(&self.addresses_of(&upstream.server.host).await?, dial).await };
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
async fn dial_staggered<'a>(
    addresses: &[IpAddr],
    dial: impl Fn(IpAddr) -> IoFuture<'a, Box<dyn Stream>>,
) -> io::Result<(Box<dyn Stream>, IpAddr)> {
    let mut untried = alternate_families(addresses).into_iter().take(MAX_ATTEMPTS);
    let mut attempts = FuturesUnordered::new();
    let mut last_error = io::Error::other("the name has no address");
    loop {
        if let Some(address) = untried.next() {
            attempts.push(dial(address).map_ok(move |stream| (stream, address)));
        }
        let finished = tokio::select! {
            biased;
            finished = attempts.next() => finished,
            () = sleep(ATTEMPT_DELAY), if untried.len() > 0 => continue,
        };
        match finished {
            Some(Ok(connected)) => return Ok(connected),
            Some(Err(error)) => last_error = error,
            None => return Err(last_error),
        }
    }
}

/// Interleaves IPv4 and IPv6 addresses, so that a broken family costs a single delay. The
/// resolver's order is kept within each family.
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
