//! Where clients arrive: a port, with or without TLS, or a Unix socket.

use std::net::{self, IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::unix;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use rustix::net::sockopt;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use spacelet_vmm::proxy::Stream;
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::config::{Config, Tls};
use crate::core::ClusterStores;
use crate::crypto::crypto_provider;
use crate::http::guarded_stream::GuardedStream;
use crate::{Code, Result};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// The wait after a failed `accept`, such as when the process is out of descriptors.
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// With six probes, TCP keepalive detects a client that has vanished within two minutes.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// A bound port or socket. It displays as its URL, with the port that was picked if the config asks for port 0.
pub struct Listener {
    socket: Socket,
    url: String,
    max_connections: usize,
}

enum Socket<Tcp = net::TcpListener, Unix = unix::net::UnixListener> {
    Tcp(Tcp, Option<TlsAcceptor>),
    Unix(Unix),
}

impl Listener {
    /// Loads the TLS certificate, if the config names one, and binds its address.
    pub fn bind(config: &Config) -> Result<Self> {
        let tls = config.tls.as_ref().map(acceptor).transpose()?;
        Self::bind_tcp(config, config.listen, tls, "--listen").map(|(listener, _)| listener)
    }

    /// Binds this server's end of the link between a cluster's servers, and returns its address too.
    ///
    /// Unless the config names one, that is the address from which this machine reaches the database.
    pub fn bind_link(config: &Config, stores: &ClusterStores) -> Result<(Self, SocketAddr)> {
        let default = SocketAddr::new(config.listen.ip(), 0);
        let mut address = config.cluster.listen.unwrap_or(default);
        if address.ip().is_unspecified() {
            let [(_, database), _] = stores.sockets();
            address.set_ip(source_address(&database).map_err(|error| {
                Code::Invalid.because(format!(
                    "cannot tell where other servers reach this one: {error}; set cluster.listen"
                ))
            })?);
        }
        Self::bind_tcp(config, address, None, "cluster.listen")
    }

    fn bind_tcp(
        config: &Config,
        address: SocketAddr,
        tls: Option<TlsAcceptor>,
        setting: &str,
    ) -> Result<(Self, SocketAddr)> {
        let bind = || -> io::Result<_> {
            let socket = net::TcpListener::bind(address)?;
            // The standard library's queue holds only 128.
            rustix::net::listen(&socket, libc::SOMAXCONN)?;
            socket.set_nonblocking(true)?;
            Ok((socket.local_addr()?, socket))
        };
        let (address, socket) = bind().map_err(|error| {
            Code::Invalid.because(format!(
                "cannot listen on {address}: {error}; give {setting} another"
            ))
        })?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        let listener = Self {
            socket: Socket::Tcp(socket, tls),
            url: format!("{scheme}://{address}"),
            max_connections: config.limits.connections.get() as usize,
        };
        Ok((listener, address))
    }

    /// Makes a Unix socket at `path`, in place of the config's address and TLS.
    pub fn bind_unix(path: &Path, config: &Config) -> io::Result<Self> {
        let socket = unix::net::UnixListener::bind(path)?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket: Socket::Unix(socket),
            url: format!("unix:{}", path.display()),
            max_connections: config.limits.connections.get() as usize,
        })
    }

    /// Calls `serve` for each client. Clients beyond the limit wait in the kernel's queue.
    pub async fn accept<T>(self, serve: impl Fn(Box<dyn Stream>) -> T + Clone + Send + 'static)
    where
        T: Future<Output = ()> + Send,
    {
        let socket = match self.socket.into_async() {
            Ok(socket) => socket,
            Err(error) => return tracing::error!("cannot listen on {}: {error}", self.url),
        };
        let permits = Arc::new(Semaphore::new(self.max_connections));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok(set_up) = socket.accept().await else {
                sleep(RETRY_DELAY).await;
                continue;
            };
            let serve = serve.clone();
            tokio::spawn(async move {
                if let Ok(client) = set_up.await {
                    serve(Box::new(GuardedStream::new(client, permit))).await;
                }
            });
        }
    }
}

impl fmt::Display for Listener {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.url)
    }
}

impl Socket {
    fn into_async(self) -> io::Result<Socket<TcpListener, UnixListener>> {
        Ok(match self {
            Self::Tcp(socket, tls) => Socket::Tcp(TcpListener::from_std(socket)?, tls),
            Self::Unix(socket) => Socket::Unix(UnixListener::from_std(socket)?),
        })
    }
}

impl Socket<TcpListener, UnixListener> {
    /// Waits for a client. The result finishes setting up its connection.
    async fn accept(&self) -> io::Result<BoxFuture<'static, io::Result<Box<dyn Stream>>>> {
        Ok(match self {
            Self::Tcp(socket, tls) => {
                set_up_connection(socket.accept().await?.0, tls.clone()).boxed()
            }
            Self::Unix(socket) => {
                let client: Box<dyn Stream> = Box::new(socket.accept().await?.0);
                ready(Ok(client)).boxed()
            }
        })
    }
}

/// The address that this machine's routes give a packet to `HOST:PORT`. None is sent.
fn source_address(destination: &str) -> io::Result<IpAddr> {
    let destination = destination.to_socket_addrs()?.next();
    let destination = destination.ok_or(io::ErrorKind::NotFound)?;
    let socket = UdpSocket::bind(if destination.is_ipv4() {
        "0.0.0.0:0"
    } else {
        "[::]:0"
    })?;
    socket.connect(destination)?;
    Ok(socket.local_addr()?.ip())
}

async fn set_up_connection(
    client: TcpStream,
    tls: Option<TlsAcceptor>,
) -> io::Result<Box<dyn Stream>> {
    client.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&client, true)?;
    sockopt::set_tcp_keepidle(&client, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(&client, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(&client, 6)?;
    Ok(match tls {
        Some(tls) => Box::new(timeout(HANDSHAKE_TIMEOUT, tls.accept(client)).await??),
        None => Box::new(client),
    })
}

fn acceptor(tls: &Tls) -> Result<TlsAcceptor> {
    let invalid =
        |path: &Path, error| Code::Invalid.because(format!("cannot read {path:?} as PEM: {error}"));
    let chain = CertificateDer::pem_file_iter(&tls.certificate)
        .and_then(Iterator::collect)
        .map_err(|error| invalid(&tls.certificate, error))?;
    let key = PrivateKeyDer::from_pem_file(&tls.key).map_err(|error| invalid(&tls.key, error))?;
    let mut config = ServerConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| {
            let Tls { certificate, key } = tls;
            Code::Invalid.because(format!(
                "cannot serve TLS with {certificate:?} and {key:?}: {error}"
            ))
        })?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    #[tokio::test]
    async fn a_connection_counts_against_the_limit_until_its_stream_is_dropped() {
        let config = "listen = '127.0.0.1:0'\nlimits.connections = 1";
        let listener = Listener::bind(&toml::from_str(config).unwrap()).unwrap();
        let address = listener.url.strip_prefix("http://").unwrap();
        let _clients = [(); 2].map(|()| net::TcpStream::connect(address).unwrap());
        // The stream outlives the call, as it does after a WebSocket upgrade.
        let (sender, mut served) = unbounded_channel();
        tokio::spawn(listener.accept(move |client| {
            _ = sender.send(client);
            async {}
        }));
        let first = timeout(TIMEOUT, served.recv()).await.unwrap();
        let early = timeout(Duration::from_millis(200), served.recv()).await;
        assert!(first.is_some() && early.is_err());
        drop(first);
        assert!(timeout(TIMEOUT, served.recv()).await.unwrap().is_some());
    }
}
