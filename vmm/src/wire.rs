//! Messages between the supervisor, the zygote and workers. All three come from one build, so
//! there is no version.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recv, recvmsg, sendmsg,
};
use rustix::time::{ClockId, clock_gettime};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use spacelet_devices::LayerMap;

use crate::StopReason;
use crate::vm::memory::Pages;
use crate::vm::throttle::DiskRate;
use crate::x86::HostCpu;

/// An order for a worker may carry two full stacks of layers.
const MAX_FILES: usize = 64;
/// Room for some eight million extents.
const MAX_ENCLOSURE: u64 = 32 << 20;

pub(crate) trait Message: Serialize + DeserializeOwned {
    /// The most bytes that the receiver accepts.
    const LIMIT: usize;
}

/// The zygote's first message. Files: `/dev/kvm`, the root disk, the base of the writable disk,
/// and those of `start`. Answered with [`Ready`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) cpu: HostCpu,
    pub(crate) start: Start,
    /// The host's vsock port for the guest's control connection.
    pub(crate) control_port: u32,
    /// The host's vsock port for the guest's outbound connections.
    pub(crate) network_port: u32,
    pub(crate) disk_rate: DiskRate,
    /// Whether each [`Order`] brings a cgroup.
    pub(crate) has_cgroups: bool,
}

/// How each worker starts its guest.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Start {
    /// Files: the kernel, and the initrd if there is one.
    Boot {
        cmdline: String,
        cpus: u8,
        memory: u64,
    },
    /// Files: the snapshot's.
    Restore(Hints),
}

/// What makes a snapshot's guests quicker, and changes nothing else.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Hints {
    pub(crate) working_sets: Vec<WorkingSet>,
    /// Whether to spend time and memory once on huge pages for them, which pays over many guests.
    pub(crate) huge_pages: bool,
}

/// The pages that a guest touched for some job. It is only a hint, and changes no page's contents.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WorkingSet {
    pub(crate) written: Vec<Pages>,
    /// These and the written ones.
    pub(crate) touched: Vec<Pages>,
    /// The 2 MiB regions that are copied whole. Each zygote chooses its own.
    #[serde(skip)]
    pub(crate) dense: Vec<u32>,
}

impl WorkingSet {
    /// The most runs in either list, so that a few sets fit in a message.
    #[cfg(feature = "zygote")]
    pub(crate) const MOST_RUNS: usize = 2500;
}

/// What a worker does with the working set of this number, if there is one.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Preparation {
    Nothing,
    Prefault(u8),
    /// Lets [`Command::Survey`] tell its pages from their neighbours.
    Isolate(u8),
    /// It starts from a [`Plan`] instead, whose files follow those of the order, and prefaults.
    Inherit(u8),
}

/// A machine as layers. It comes in a file, which is followed by the machine's state, its base
/// memory, and the layers of its memory and of its disk. No two layers hold the same byte.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// The vCPUs and the bytes of memory that the state must have. `None` if there is no state,
    /// and so only the disk counts.
    pub(crate) shape: Option<(u8, u64)>,
    pub(crate) has_base_memory: bool,
    pub(crate) memory: Vec<LayerMap>,
    pub(crate) disk: Vec<LayerMap>,
}

/// What a capture's new layers hold. It comes in a file.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Changes {
    /// Of the file that came with the [`Order`]. It lies beneath `memory`.
    pub(crate) growth: LayerMap,
    pub(crate) memory: LayerMap,
    pub(crate) disk: LayerMap,
}

/// The phases of a worker's start, whose ends [`Event::FirstExit`] reports.
pub(crate) const PHASES: [&str; 6] = [
    "fork",
    "create the VM",
    "seccomp",
    "first exit",
    "copy pages",
    "map pages",
];

/// The layers of the jail that this host refused, or why the zygote can't work.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Ready(pub(crate) Result<Vec<String>, String>);

/// Asks the zygote for a worker. Files: the worker's socket, the guest's control connection,
/// the disk's private layer, the socket for [`Connection`]s, a file for memory's growth, one for the
/// [`LayerMap`] of the private layer once the guest has ended, and its cgroup if it has one.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Spawn(Preparation),
}

/// From the supervisor to a worker.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Files: the snapshot's, and the worker's `pagemap` if it can be had. Answered with `Done`.
    Save,
    /// Whether the supervisor may open the worker's `pagemap`. Answered with `Done`.
    Expose(bool),
    /// File: the worker's `pagemap`. Answered with `Surveyed`.
    Survey,
    /// Answered with `Stopped`.
    Stop,
    /// File: a stream to join to this vsock port of the guest.
    Connect(u32),
    /// Does what it can of a capture while the guest runs. Files: its `pagemap`, its disk's top
    /// layer, and empty ones for the state, the memory, the [`Changes`] and the next top layer.
    /// Answered with `Done`.
    PrepareCapture,
    /// Pauses the guest until `Continue`, writes what it has changed in memory, and freezes its
    /// disk's top layer. Answered with `Done`, or `Failed` if it froze nothing.
    Capture,
    Continue,
    /// Files: a [`Plan`]'s, whose disk reads as the frozen layers do. Answered with `Done`.
    Restack,
}

/// From a worker, on a socket of its own, since the proxy's threads wait for these.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Connection {
    /// File: a stream that the guest opened to the network port.
    Outbound,
}

/// From a worker. Only `Started` comes before the guest has run, so only that can be trusted.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    /// File: the worker's pidfd.
    Started,
    /// The guest caused its first exit. [`monotonic_nanos`] at the end of each phase.
    FirstExit([u64; PHASES.len()]),
    Done,
    /// What the guest has touched since its restore.
    Surveyed(WorkingSet),
    /// The command met this error number, and the guest is none the worse.
    Failed(i32),
    /// The worker's last message.
    Stopped {
        reason: StopReason,
        console: String,
    },
}

impl Message for Setup {
    const LIMIT: usize = 160 * 1024;
}
impl Message for Ready {
    const LIMIT: usize = 4096;
}
impl Message for Order {
    const LIMIT: usize = 16;
}
impl Message for Command {
    const LIMIT: usize = 16;
}
impl Message for Connection {
    const LIMIT: usize = 16;
}
impl Message for Event {
    const LIMIT: usize = 64 * 1024;
}

/// Fills an empty file with what may be too long for a message.
pub(crate) fn write_enclosure(value: &impl Serialize, mut file: &File) -> io::Result<()> {
    file.write_all(&postcard::to_stdvec(value).map_err(io::Error::other)?)
}

pub(crate) fn read_enclosure<T: DeserializeOwned>(file: &File) -> io::Result<T> {
    let length = file.metadata()?.len();
    if length > MAX_ENCLOSURE {
        return Err(io::Error::other("a map of changes is too long"));
    }
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, 0)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

/// A clock that reads the same in all three processes.
pub(crate) fn monotonic_nanos() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// One end of a `SOCK_SEQPACKET` pair.
#[derive(Debug)]
pub(crate) struct Link(pub(crate) OwnedFd);

impl Link {
    pub(crate) fn send(&self, message: &impl Message, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
            return Err(io::Error::other("too many files for one message"));
        }
        let body = [IoSlice::new(&bytes)];
        retry_on_intr(|| sendmsg(&self.0, &body, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    pub(crate) fn receive<M: Message>(&self) -> io::Result<Option<(M, Vec<OwnedFd>)>> {
        receive(&self.0)
    }
}

/// The next message and its files, or `None` once the other end has closed.
pub(crate) fn receive<M: Message>(socket: &OwnedFd) -> io::Result<Option<(M, Vec<OwnedFd>)>> {
    // Most messages are tiny, and clearing room for the longest would cost more than the rest.
    let peek = RecvFlags::PEEK | RecvFlags::TRUNC;
    let (_, length) = patiently(|| recv(socket, &mut [0u8; 0], peek))?;
    let mut bytes = vec![0; length.min(M::LIMIT)];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = patiently(|| {
        let mut body = [IoSliceMut::new(&mut bytes)];
        recvmsg(socket, &mut body, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights);
        }
    }
    if received.bytes == 0 {
        return Ok(None);
    }
    if received.flags.contains(ReturnFlags::TRUNC) {
        return Err(io::Error::other("a message is too long"));
    }
    let message = postcard::from_bytes(&bytes[..received.bytes]).map_err(io::Error::other)?;
    Ok(Some((message, files)))
}

fn patiently<T>(mut receive: impl FnMut() -> rustix::io::Result<T>) -> rustix::io::Result<T> {
    loop {
        match receive() {
            // A peer that closed with a message unread causes one reset, ahead of its own.
            Err(rustix::io::Errno::INTR | rustix::io::Errno::CONNRESET) => {}
            result => return result,
        }
    }
}
