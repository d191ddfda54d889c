//! The end of the link that is on the emulated host.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use spacelet_emulator::{BlockingChannel, Channel, Multiplexer, Side, read_frame};
use spacelet_server::{Code, PrepareTemplate};
use spacelet_store::sparse::ranges_with_data;
use spacelet_vmm::Mount;
use spacelet_vmm::proxy::{IoFuture, Network, Stream};

use super::request::{Request, WINDOW_BYTES};
use crate::failure::{Context, Result};
use crate::mounts::MountArgument;
use crate::network::relay::{Relays, splice};

const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Dropping it waits until all that was written to its channels has left this process.
pub struct InnerLink(Multiplexer);

impl InnerLink {
    /// `on_client` gets each client that the outer process forwards, with its target. It must not block.
    pub fn connect<Target: DeserializeOwned>(
        on_client: impl Fn(Target, Channel) + Send + 'static,
    ) -> io::Result<Self> {
        Self::start(spacelet_emulator::connect_link()?, on_client)
    }

    pub(super) fn start<Target: DeserializeOwned>(
        socket: UnixStream,
        on_client: impl Fn(Target, Channel) + Send + 'static,
    ) -> io::Result<Self> {
        Ok(Self(Multiplexer::start(
            socket.try_clone()?,
            socket,
            Side::Inner,
            WINDOW_BYTES,
            on_client,
        )))
    }

    /// Only the first call succeeds.
    pub fn settings<T: DeserializeOwned>(&self) -> io::Result<T> {
        read_frame(self.0.open(&Request::Settings)?.into_blocking())
    }

    /// Lines that are written to this are appended to the outer process's audit log.
    pub fn audit_log(&self) -> io::Result<BlockingChannel> {
        Ok(self.0.open(&Request::Audit)?.into_blocking())
    }

    /// The outer process's mounts. Both processes have the same `arguments`.
    pub fn mounts(&self, arguments: &[MountArgument]) -> Result<Vec<Mount>> {
        let mut mounts = Vec::new();
        for (index, argument) in arguments.iter().enumerate() {
            let relays = Relays::start().context("set up a mount")?;
            let multiplexer = self.0.clone();
            let forward = move |stream: UnixStream| {
                let channel = multiplexer.open(&Request::Mount(index));
                let delivery = relays.begin_delivery();
                relays.spawn(async move {
                    let stream = stream
                        .set_nonblocking(true)
                        .and_then(|()| tokio::net::UnixStream::from_std(stream));
                    if let (Ok(stream), Ok(channel)) = (stream, channel) {
                        splice(stream, channel, delivery).await;
                    }
                });
            };
            mounts.push(Mount::forwarded(
                &argument.guest,
                argument.writable,
                forward,
            )?);
        }
        Ok(mounts)
    }

    /// Has the outer process build what a template lacks.
    pub fn template_preparer(&self) -> PrepareTemplate {
        let multiplexer = self.0.clone();
        Arc::new(move |name| {
            multiplexer
                .open(&Request::PrepareTemplate(name.into()))
                .and_then(|channel| read_frame(channel.into_blocking()))
                .map_err(|error| Code::Internal.because(error))
        })
    }

    /// The real machine's network.
    pub fn network(&self) -> Arc<dyn Network> {
        Arc::new(RemoteNetwork(self.0.clone(), Request::Dial))
    }

    /// The other servers of a cluster.
    pub fn peer_network(&self) -> Arc<dyn Network> {
        Arc::new(RemoteNetwork(self.0.clone(), Request::DialPeer))
    }

    /// Has the outer process find all but the holes of a file in a server's data folder.
    pub fn data_finder(&self) -> impl Fn(&File) -> io::Result<Vec<Range<u64>>> + use<> {
        let multiplexer = self.0.clone();
        move |file| {
            let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
            let answer = read_frame(multiplexer.open(&Request::FindData(path))?.into_blocking());
            // The name that it was opened by may be gone. All of it is read then.
            answer.or_else(|_| ranges_with_data(file))
        }
    }

    /// Makes a socket at `path` that leads to the cluster's store with this index.
    pub fn forward_store(&self, index: usize, path: &Path) -> io::Result<()> {
        let listener = UnixListener::bind(path)?;
        listener.set_nonblocking(true)?;
        let multiplexer = self.0.clone();
        let relays = Relays::start()?;
        relays.clone().spawn(async move {
            let Ok(listener) = tokio::net::UnixListener::from_std(listener) else {
                return;
            };
            loop {
                let Ok((client, _)) = listener.accept().await else {
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                    continue;
                };
                let channel = multiplexer.open(&Request::DialStore(index));
                let delivery = relays.begin_delivery();
                relays.spawn(async move {
                    if let Ok(mut channel) = channel
                        && channel.receive::<()>().await.is_ok()
                    {
                        splice(client, channel, delivery).await;
                    }
                });
            }
        });
        Ok(())
    }
}

impl Drop for InnerLink {
    fn drop(&mut self) {
        self.0.flush();
    }
}

/// Has the outer process make every lookup and connection.
struct RemoteNetwork(Multiplexer, fn(SocketAddr) -> Request);

impl Network for RemoteNetwork {
    fn resolve<'a>(&'a self, name: &'a str) -> IoFuture<'a, Vec<IpAddr>> {
        Box::pin(async { self.0.open(&Request::Resolve(name.into()))?.receive().await })
    }

    fn dial(&self, address: SocketAddr) -> IoFuture<'_, Box<dyn Stream>> {
        Box::pin(async move {
            let mut channel = self.0.open(&self.1(address))?;
            channel.receive::<()>().await?;
            Ok(Box::new(channel.reset_unless_shut_down()) as Box<dyn Stream>)
        })
    }

    fn own_addresses(&self) -> IoFuture<'_, Vec<IpAddr>> {
        Box::pin(async { self.0.open(&Request::OwnAddresses)?.receive().await })
    }
}
