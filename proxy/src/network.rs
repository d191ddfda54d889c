//! The resolver and dialer behind the proxy, and the system's implementation of them.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll};

use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, lookup_host};

use crate::Stream;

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
    ///
    /// The stream should reset its connection if it is dropped before `shutdown`, as the default
    /// one does. Otherwise the server may take part of an upload for the whole.
    fn dial(&self, address: SocketAddr) -> IoFuture<'_, Box<dyn Stream>> {
        Box::pin(async move {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            stream.set_zero_linger()?;
            Ok(Box::new(ResetUnlessShutDown(stream)) as Box<dyn Stream>)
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

/// A socket whose linger time is zero until `shutdown`, so that dropping it earlier sends a reset.
struct ResetUnlessShutDown(TcpStream);

impl AsyncRead for ResetUnlessShutDown {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for ResetUnlessShutDown {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        set_socket_linger(&self.0, None)?;
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
