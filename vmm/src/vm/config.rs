//! What a VM is made from: its shape, and the host's resources, which a snapshot doesn't hold.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use spacelet_devices::Listener;

use super::throttle::DiskRate;
use crate::error::{Error, Result};

pub(crate) const MAX_CPUS: u8 = 8;
pub(crate) const MAX_DISKS: usize = 8;
pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const DEFAULT_MEMORY: u64 = 512 * MIB;
const MIN_MEMORY: u64 = 2 * MIB;
pub(crate) const MAX_MEMORY: u64 = 64 << 30;

/// A kernel to boot, and the size of the machine.
#[derive(Debug)]
pub struct BootConfig {
    pub(crate) kernel: File,
    pub(crate) initrd: Option<File>,
    pub(crate) cmdline: String,
    pub(crate) cpus: u8,
    pub(crate) memory: u64,
}

impl BootConfig {
    /// Boots `kernel`, an ELF `vmlinux` or a `bzImage`, with 1 vCPU and 512 MiB.
    pub fn new(kernel: File) -> Self {
        Self {
            kernel,
            initrd: None,
            cmdline: String::new(),
            cpus: 1,
            memory: DEFAULT_MEMORY,
        }
    }

    /// Sets the initial RAM disk.
    #[must_use]
    pub fn initrd(mut self, initrd: File) -> Self {
        self.initrd = Some(initrd);
        self
    }

    /// Sets kernel parameters, which follow those for the console, rebooting and the devices.
    #[must_use]
    pub fn cmdline(mut self, parameters: impl Into<String>) -> Self {
        self.cmdline = parameters.into();
        self
    }

    /// Sets the number of vCPUs, from 1 to 8.
    #[must_use]
    pub fn cpus(mut self, count: u8) -> Self {
        self.cpus = count;
        self
    }

    /// Sets the memory in bytes: whole MiB, up to 64 GiB. The host pays only for pages in use.
    #[must_use]
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = bytes;
        self
    }
}

pub(crate) fn check_shape(cpus: u8, memory: u64) -> Result<()> {
    if !(1..=MAX_CPUS).contains(&cpus) {
        let problem = format!("is {cpus}, but must be from 1 to {MAX_CPUS}");
        return Err(Error::invalid("the number of CPUs", problem));
    }
    check_size("the memory size", memory, MIN_MEMORY, MAX_MEMORY)
}

pub(crate) fn check_size(what: &str, bytes: u64, least: u64, most: u64) -> Result<()> {
    if (least..=most).contains(&bytes) && bytes.is_multiple_of(MIB) {
        return Ok(());
    }
    let (given, least, most) = (bytes as f64 / MIB as f64, least / MIB, most >> 30);
    let problem = format!("is {given} MiB, but must be whole MiB from {least} MiB to {most} GiB");
    Err(Error::invalid(what, problem))
}

/// The host's side of a VM's devices. A restore needs the same disks, in the same order.
pub struct Attachments {
    pub(super) disks: Vec<DiskFiles>,
    pub(crate) disk_rate: DiskRate,
    pub(super) console: Box<dyn Write + Send>,
    pub(crate) listener: Arc<dyn Listener>,
}

pub(super) struct DiskFiles {
    pub(super) base: Arc<File>,
    /// The private layer and its cap.
    pub(super) writable: Option<(File, u64)>,
}

impl Attachments {
    /// No disks, a console that goes nowhere, and a host that refuses every vsock connection.
    pub fn new() -> Self {
        Self {
            disks: Vec::new(),
            disk_rate: DiskRate::default(),
            console: Box::new(io::sink()),
            listener: Arc::new(Accept(|_| None)),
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
        self.listener = Arc::new(Accept(accept));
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
        let mut fields = formatter.debug_struct("Attachments");
        fields
            .field("disks", &self.disks.len())
            .finish_non_exhaustive()
    }
}

struct Accept<F>(F);

impl<F: Fn(u32) -> Option<UnixStream> + Send + Sync> Listener for Accept<F> {
    fn accept(&self, port: u32) -> Option<UnixStream> {
        self.0(port)
    }

    fn reattach(&self, _port: u32) -> Option<UnixStream> {
        None
    }
}
