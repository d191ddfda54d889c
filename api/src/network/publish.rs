//! Ports of this machine that lead into the sandbox.

use std::io;
use std::net::{self, IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::str::FromStr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use spacelet_vmm::Sandbox;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::relay::{Delivery, End, Spawner, splice};
use crate::failure::{Failure, Result, say};

/// For each port. Further clients wait in the kernel's queue.
const CONNECTIONS: usize = 512;
/// After a failed `accept`, such as for want of descriptors.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// A value of `--publish`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mapping {
    host: SocketAddr,
    guest_port: u16,
}

impl FromStr for Mapping {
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
    mapping: Mapping,
}

pub fn listen(mappings: &[Mapping]) -> Result<Vec<Listener>> {
    let bind = |mapping: &Mapping| {
        Listener::bind(*mapping).map_err(|error| {
            Failure::usage(format!(
                "cannot listen on {}: {error}; give --publish another, or 0:{} for any free port",
                mapping.host, mapping.guest_port
            ))
        })
    };
    mappings.iter().map(bind).collect()
}

impl Listener {
    fn bind(mut mapping: Mapping) -> io::Result<Self> {
        let socket = net::TcpListener::bind(mapping.host)?;
        // The standard library's queue holds only 128.
        rustix::net::listen(&socket, libc::SOMAXCONN)?;
        socket.set_nonblocking(true)?;
        mapping.host = socket.local_addr()?;
        Ok(Self { socket, mapping })
    }

    pub fn announce(&self) {
        let Mapping { host, guest_port } = self.mapping;
        say(format_args!(
            "listening on {host} for the sandbox's port {guest_port}"
        ));
    }

    /// Calls `relay` with the guest's port for each client, from now on.
    pub fn serve<F, T>(self, spawner: &Spawner, relay: F)
    where
        F: Fn(u16, TcpStream, Delivery) -> T + Send + 'static,
        T: Future<Output = ()> + Send + 'static,
    {
        let (Mapping { host, guest_port }, tasks) = (self.mapping, spawner.clone());
        spawner.spawn(|_| async move {
            let listener = match TcpListener::from_std(self.socket) {
                Ok(listener) => listener,
                Err(error) => return say(format_args!("cannot listen on {host}: {error}")),
            };
            let places = Arc::new(Semaphore::new(CONNECTIONS));
            while let Ok(place) = places.clone().acquire_owned().await {
                let Ok((client, _)) = listener.accept().await else {
                    sleep(RETRY_DELAY).await;
                    continue;
                };
                _ = client.set_nodelay(true);
                tasks.spawn(|delivery| {
                    let relaying = relay(guest_port, client, delivery);
                    async {
                        relaying.await;
                        drop(place);
                    }
                });
            }
        });
    }
}

/// The sandbox, while there is one.
#[derive(Clone, Default)]
pub struct Guest(Arc<OnceLock<Weak<Sandbox>>>);

impl Guest {
    pub fn set(&self, sandbox: &Arc<Sandbox>) {
        _ = self.0.set(Arc::downgrade(sandbox));
    }

    /// Joins `client` to the guest's port, or closes it if nothing listens there.
    pub async fn serve(self, port: u16, client: impl End, delivery: Delivery) {
        let connect = move || {
            let stream = self.0.get()?.upgrade()?.connect(port).ok()?;
            stream.set_nonblocking(true).ok()?;
            UnixStream::from_std(stream).ok()
        };
        if let Ok(Some(stream)) = spawn_blocking(connect).await {
            splice(stream, client, delivery).await;
        }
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
            let (host, guest_port) = (host.parse().unwrap(), 80);
            assert_eq!(text.parse(), Ok(Mapping { host, guest_port }), "{text}");
        }
        let bad = "|0|80:0|65536|:80|:81:80|0.0.0.0:80|::1:81:80|a.test:81:80|80/udp";
        for text in bad.split('|') {
            assert!(text.parse::<Mapping>().is_err(), "{text}");
        }
    }
}
