//! The host's resources behind a VM's devices, which a snapshot doesn't hold.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use spacelet_devices::Listener;

use super::throttle::DiskRate;

/// The host's side of a VM's devices. A restore needs the same disks, in the same order.
pub struct Attachments {
    pub(super) disks: Vec<DiskFiles>,
    pub(super) disk_rate: DiskRate,
    pub(super) console: Box<dyn Write + Send>,
    pub(super) listener: Arc<dyn Listener>,
}

pub(super) struct DiskFiles {
    pub(super) base: Arc<File>,
    /// The private layer, and the most bytes that it may hold.
    pub(super) writable: Option<(File, u64)>,
}

impl Attachments {
    /// No disks, a console that goes nowhere, and no listener for vsock connections.
    pub fn new() -> Self {
        Self {
            disks: Vec::new(),
            disk_rate: DiskRate::default(),
            console: Box::new(io::sink()),
            listener: Arc::new(FnListener(|_| None)),
        }
    }

    /// Adds a read-only disk. The guest sees disks as `/dev/vda`, `/dev/vdb` and so on, up to 8.
    #[must_use]
    pub fn disk(mut self, image: impl Into<Arc<File>>) -> Self {
        self.disks.push(DiskFiles {
            base: image.into(),
            writable: None,
        });
        self
    }

    /// Adds a disk that starts out as `base`, which is never written. The guest's writes go to
    /// `layer`, an empty file open for reading and writing, and fail past `cap` bytes. If the
    /// host fails to store one, the guest is ended.
    #[must_use]
    pub fn writable_disk(mut self, base: impl Into<Arc<File>>, layer: File, cap: u64) -> Self {
        self.disks.push(DiskFiles {
            base: base.into(),
            writable: Some((layer, cap)),
        });
        self
    }

    /// Sends the serial console's output to `sink`. The guest waits while `sink` blocks.
    #[must_use]
    pub fn console(mut self, sink: impl Write + Send + 'static) -> Self {
        self.console = Box::new(sink);
        self
    }

    /// Calls `accept`, which must not block, with the port of each vsock connection that the
    /// guest makes. It returns one end of a socket pair to carry the stream, or `None` to refuse.
    #[must_use]
    pub fn on_connect(
        mut self,
        accept: impl Fn(u32) -> Option<UnixStream> + Send + Sync + 'static,
    ) -> Self {
        self.listener = Arc::new(FnListener(accept));
        self
    }

    /// As [`on_connect`](Self::on_connect). A `listener` can also take over a restored guest's open streams.
    #[must_use]
    pub fn listener(mut self, listener: Arc<dyn Listener>) -> Self {
        self.listener = listener;
        self
    }

    /// Limits the rate of all the disks together.
    #[must_use]
    pub fn disk_rate(mut self, rate: DiskRate) -> Self {
        self.disk_rate = rate;
        self
    }
}

impl Default for Attachments {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for Attachments {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Attachments")
            .field("disks", &self.disks.len())
            .finish_non_exhaustive()
    }
}

struct FnListener<F>(F);

impl<F: Fn(u32) -> Option<UnixStream> + Send + Sync> Listener for FnListener<F> {
    fn accept(&self, port: u32) -> Option<UnixStream> {
        self.0(port)
    }

    fn reattach(&self, _port: u32) -> Option<UnixStream> {
        None
    }
}
