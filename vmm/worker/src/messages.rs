//! Messages between the supervisor, the zygote and workers. All three come from one build, so
//! there is no version.

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use spacelet_devices::LayerMap;
use spacelet_error::StopReason;
use spacelet_machine::arch::HostCpu;
use spacelet_machine::memory::WorkingSet;
use spacelet_machine::vm::DiskRate;

use crate::link::Message;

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
pub struct Hints {
    /// The sets that a [`Preparation`] names by number.
    pub working_sets: Vec<WorkingSet>,
    /// Whether to spend time and memory once on huge pages for them, which pays over many guests.
    pub huge_pages: bool,
}

/// What a worker does with the working set of this number, if there is one.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Preparation {
    /// It uses none.
    Nothing,
    /// It maps the pages ahead of the guest.
    Prefault(u8),
    /// Lets a survey tell its pages from their neighbours.
    Isolate(u8),
    /// It starts from a [`Plan`] instead, whose files follow those of the order, and prefaults.
    Inherit(u8),
}

/// A machine as layers. It comes in a file, which is followed by the machine's state, its base
/// memory, and the layers of its memory and of its disk. No two layers hold the same byte.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    /// The vCPUs and the bytes of memory that the state must have. `None` if there is no state,
    /// and so only the disk counts.
    pub shape: Option<(u8, u64)>,
    /// Whether a file of base memory follows the state.
    pub has_base_memory: bool,
    /// The bytes that each layer of memory holds.
    pub memory: Vec<LayerMap>,
    /// The bytes that each layer of the disk holds.
    pub disk: Vec<LayerMap>,
}

/// The phases of a worker's start, whose ends [`Event::FirstExit`] reports.
pub const PHASES: [&str; 6] = [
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
    /// layer, and empty ones for the state, the memory, the `Changes` and the next top layer.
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
pub enum Connection {
    /// File: a stream that the guest opened to the network port.
    Outbound,
}

/// From a worker. Only `Started` comes before the guest has run, so only that can be trusted.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// File: the worker's pidfd.
    Started,
    /// The guest caused its first exit. The monotonic clock, in nanoseconds, at the end of each phase.
    FirstExit([u64; PHASES.len()]),
    /// The command succeeded.
    Done,
    /// What the guest has touched since its restore.
    Surveyed(WorkingSet),
    /// The command met this error number, and the guest is none the worse.
    Failed(i32),
    /// The worker's last message.
    Stopped {
        /// Why the guest ended.
        reason: StopReason,
        /// The last of its console's output.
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

/// A clock that reads the same in all three processes.
pub(crate) fn monotonic_nanos() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
