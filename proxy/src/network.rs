//! All that the proxy asks of the outside world.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};

/// A two-way byte stream, on which `shutdown` closes only the sending half.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// What [`Network`]'s methods return.
pub type IoFuture<'a, T> = Pin<Box<dyn Future<Output = io::Result<T>> + Send + 'a>>;

/// The resolver and the dialer. Each method defaults to the system's.
pub trait Network: Send + Sync {
    /// Looks up a name, in lower-case ASCII, that the policy has allowed.
    fn resolve<'a>(&'a self, name: &'a str) -> IoFuture<'a, Vec<IpAddr>> {
        Box::pin(async move {
            Ok(lookup_host((name, 0))
                .await?
                .map(|found| found.ip())
                .collect())
        })
    }

    /// Connects to an address that the policy has allowed, or to the upstream proxy.
    fn dial(&self, address: SocketAddr) -> IoFuture<'_, Box<dyn Stream>> {
        Box::pin(async move {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            Ok(Box::new(stream) as Box<dyn Stream>)
        })
    }

    /// The addresses of the machine that dials, which count as non-public.
    fn own_addresses(&self) -> IoFuture<'_, Vec<IpAddr>> {
        Box::pin(async {
            Ok(if_addrs::get_if_addrs()?
                .iter()
                .map(if_addrs::Interface::ip)
                .collect())
        })
    }
}

pub(crate) struct SystemNetwork;

impl Network for SystemNetwork {}
