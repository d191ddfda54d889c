//! Lets mounts and uploads write to a volume, as far as its key's quota has room.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use spacelet_vmm::{Jail, Mount, MountQuota};
use tokio::task::spawn_blocking;

use super::registry::Volumes;
use super::usage::Destination;
use super::volume::Volume;
use crate::{Code, Result};

/// One mount or one request that changes a volume.
pub struct VolumeWriter {
    volumes: Arc<Volumes>,
    volume: Arc<Volume>,
    id: u64,
}

impl Volumes {
    /// A mount of a volume that is on this server.
    pub(in crate::core) fn mount(
        self: &Arc<Self>,
        volume: Arc<Volume>,
        path: &str,
        writable: bool,
    ) -> Result<Mount> {
        let opened = Mount::new(&volume.folder, path)?;
        // Even a reader takes space, if it keeps a deleted file open.
        let quota = VolumeWriter::new(self.clone(), volume);
        Ok(opened.writable(writable).quota(Arc::new(quota)))
    }

    /// Serves a volume that is on this server to the guest at the other end of `stream`.
    pub async fn serve(
        self: &Arc<Self>,
        volume: Arc<Volume>,
        writable: bool,
        stream: UnixStream,
        jail: Jail,
    ) -> Result<()> {
        // The path only shows in error messages.
        let mount = self.mount(volume, "/volume", writable)?;
        Ok(spawn_blocking(move || mount.serve(stream, &jail)).await??)
    }
}

impl VolumeWriter {
    pub fn new(volumes: Arc<Volumes>, volume: Arc<Volume>) -> Self {
        Self {
            id: volume.usage.add_writer(),
            volumes,
            volume,
        }
    }

    /// Counts `bytes` more, if need be after measuring the key's volumes again. Blocks.
    pub(super) fn add(&self, bytes: u64, destination: Destination) -> Result<()> {
        let all = self.volumes.list(&self.volume.key);
        let try_add = || {
            if !all.iter().all(|volume| volume.usage.has_been_measured()) {
                return Err(Code::Busy.because("the sizes of this key's volumes aren't known yet"));
            }
            self.volume.usage.try_add(self.id, bytes, destination)
        };
        try_add().or_else(|_| {
            let asked_at = Instant::now();
            for volume in &all {
                volume
                    .usage
                    .measure_with_writers_held(&volume.folder, asked_at);
            }
            try_add()
        })
    }

    /// Says that the draft is now in the volume's folder.
    pub(super) fn publish_draft(&self) {
        self.volume.usage.make_visible(self.id);
    }
}

impl MountQuota for VolumeWriter {
    fn reserve(&self, bytes: u64, unlinked: u64) -> bool {
        // The mount's process is untrusted, and its numbers must not overflow the ledger's sums.
        const MAX_BYTES: u64 = 1 << 44;
        self.volume
            .usage
            .set_hidden(self.id, unlinked.min(MAX_BYTES));
        if bytes == 0 {
            self.volume.usage.wait_while_held();
            return true;
        }
        self.add(bytes.min(MAX_BYTES), Destination::Folder).is_ok()
    }
}

impl Drop for VolumeWriter {
    fn drop(&mut self) {
        self.volume.usage.remove_writer(self.id);
    }
}
