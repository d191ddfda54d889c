//! Carries a guest's stream to the server of a cluster that holds its volume.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use spacelet_vmm::Jail;
use tokio::io::{copy, split};
use tokio::runtime::Handle;
use tokio::select;
use tokio::time::sleep;

use super::cluster::{Cluster, Location};
use super::volumes::{Volume, Volumes};
use crate::{Code, Result};

const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct RemoteVolume {
    pub cluster: Arc<Cluster>,
    pub volumes: Arc<Volumes>,
    pub volume: Arc<Volume>,
    pub writable: bool,
    pub jail: Jail,
}

impl RemoteVolume {
    /// The callback for a forwarded mount. It calls `on_break` if the guest needs a new stream.
    pub fn forwarder(
        self,
        on_break: impl Fn() + Clone + Send + Sync + 'static,
    ) -> impl Fn(UnixStream) + Send + Sync + 'static {
        let runtime = Handle::current();
        move |stream| {
            let remote = self.clone();
            let on_break = on_break.clone();
            runtime.spawn(async move {
                if let Err(problem) = remote.serve(stream).await {
                    let volume = &remote.volume.record.id;
                    tracing::warn!(volume, error = problem.detail, "a mount is interrupted");
                    sleep(RETRY_DELAY).await;
                    on_break();
                }
            });
        }
    }

    async fn serve(&self, stream: UnixStream) -> Result<()> {
        let Location::Elsewhere(peer) = self.volumes.locate(&self.volume).await? else {
            let volume = self.volume.clone();
            return self
                .volumes
                .serve(volume, self.writable, stream, self.jail.clone())
                .await;
        };
        let link = &self.cluster.link;
        let path = format!(
            "/cluster/volumes/{}/mount/{}",
            self.volume.record.id, self.writable
        );
        let (mut from_holder, mut to_holder) = split(link.open_stream(&peer, &path).await?);
        let guest = into_async(stream).map_err(|error| Code::Internal.because(error))?;
        let (mut from_guest, mut to_guest) = split(guest);
        let has_guest_left = select! {
            biased;
            copied = copy(&mut from_guest, &mut to_holder) => copied.is_ok(),
            _ = copy(&mut from_holder, &mut to_guest) => false,
            () = link.until_departed(&peer) => false,
        };
        if has_guest_left {
            return Ok(());
        }
        Err(Code::Unavailable.because(format!("the server {} has stopped serving it", peer.id)))
    }
}

fn into_async(stream: UnixStream) -> io::Result<tokio::net::UnixStream> {
    stream.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(stream)
}
