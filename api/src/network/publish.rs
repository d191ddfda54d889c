//! Ports of this machine that lead into the sandbox.

use std::io;
use std::net::{self, IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::str::FromStr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use spacelet_vmm::Sandbox;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::relay::{DeliveryGuard, Endpoint, splice};
use crate::console::say;
use crate::failure::{Failure, Result};

/// For each port. Further clients wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 512;
/// After a failed `accept`, such as when descriptors have run out.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// A value of `--publish`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PortMapping {
    host: SocketAddr,
    guest_port: u16,
}

impl FromStr for PortMapping {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let text = text.trim();
            let (host, guest) = text.rsplit_once(':').unwrap_or((text, text));
            let host = match host.strip_prefix("localhost:").unwrap_or(host).parse() {
                Ok(port) => SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), port),
                Err(_) => host.parse().ok()?,
            };
            let guest_port = guest.parse::<NonZeroU16>().ok()?.get();
            Some(Self { host, guest_port })
        };
        parse().ok_or("give a port or a pair, such as 8000, 8080:8000 or 0.0.0.0:8080:8000")
    }
}

pub struct Listener {
    socket: net::TcpListener,
    /// With the port that was picked, if 0 was asked for.
    mapping: PortMapping,
}

impl Listener {
    pub fn bind(mapping: &PortMapping) -> Result<Self> {
        Self::try_bind(*mapping).map_err(|error| {
            Failure::usage(format!(
                "cannot listen on {}: {error}; give --publish another, or 0:{} for any free port",
                mapping.host, mapping.guest_port
            ))
        })
    }

    fn try_bind(mut mapping: PortMapping) -> io::Result<Self> {
        let socket = net::TcpListener::bind(mapping.host)?;
        // The standard library's backlog is only 128.
        rustix::net::listen(&socket, libc::SOMAXCONN)?;
        socket.set_nonblocking(true)?;
        mapping.host = socket.local_addr()?;
        Ok(Self { socket, mapping })
    }

    pub fn announce(&self) {
        let PortMapping { host, guest_port } = self.mapping;
        say(format_args!(
            "listening on {host} for the sandbox's port {guest_port}"
        ));
    }

    /// For each client, spawns the future that `relay` makes of the guest's port and the client.
    pub async fn accept<Relay>(self, relay: impl Fn(u16, TcpStream) -> Relay)
    where
        Relay: Future<Output = ()> + Send + 'static,
    {
        let PortMapping { host, guest_port } = self.mapping;
        let listener = match TcpListener::from_std(self.socket) {
            Ok(listener) => listener,
            Err(error) => return say(format_args!("cannot listen on {host}: {error}")),
        };
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((client, _)) = listener.accept().await else {
                sleep(RETRY_DELAY).await;
                continue;
            };
            _ = client.set_nodelay(true);
            let relaying = relay(guest_port, client);
            tokio::spawn(async {
                relaying.await;
                drop(permit);
            });
        }
    }
}

/// Joins `client` to a port of the guest, or closes it if nothing listens there.
pub async fn relay_to_guest(
    sandbox: Weak<Sandbox>,
    port: u16,
    client: impl Endpoint,
    delivery: DeliveryGuard,
) {
    let connect = move || {
        let stream = sandbox.upgrade()?.connect(port).ok()?;
        stream.set_nonblocking(true).ok()?;
        UnixStream::from_std(stream).ok()
    };
    if let Ok(Some(stream)) = spawn_blocking(connect).await {
        splice(stream, client, delivery).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_published_on_loopback_unless_an_address_is_given() {
        for (text, host) in [
            ("80", "127.0.0.1:80"),
            ("0:80", "127.0.0.1:0"),
            ("localhost:81:80", "127.0.0.1:81"),
            ("0.0.0.0:81:80", "0.0.0.0:81"),
            ("[::1]:81:80", "[::1]:81"),
        ] {
            let expected = PortMapping {
                host: host.parse().unwrap(),
                guest_port: 80,
            };
            assert_eq!(text.parse(), Ok(expected), "{text}");
        }
        let bad = "|0|80:0|65536|:80|:81:80|0.0.0.0:80|::1:81:80|a.test:81:80|80/udp";
        for text in bad.split('|') {
            assert!(text.parse::<PortMapping>().is_err(), "{text}");
        }
    }
}
