//! Messages between the supervisor, the zygote and workers. All three come from one build, so
//! there is no version. `F` is a descriptor: see [`ipc`](crate::ipc).

use std::fs::File;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use spacelet_devices::LayerMap;
use spacelet_error::StopReason;
use spacelet_machine::arch::HostCpu;
use spacelet_machine::memory::WorkingSet;
use spacelet_machine::vm::DiskRate;

use crate::ipc::{BestEffort, Decode, Decoder, Encode, Encoder, Message, message, serde_fields};

serde_fields!(
    DiskRate,
    HostCpu,
    PhaseEnds,
    Preparation,
    StopReason,
    WorkingSet
);

message! {
    /// The supervisor's first message to a zygote.
    pub(crate) struct SetupRequest {
        kvm: File,
        cpu: HostCpu,
        root_disk: File,
        top_disk: Option<File>,
        /// The base of each worker's writable disk.
        blank_disk: File,
        disk_rate: DiskRate,
        guest: GuestSource,
        /// Whether each [`SpawnRequest`] has a cgroup.
        has_cgroups: bool,
    }
}

message! {
    /// How each worker starts its guest. `options` holds the [`RestoreOptions`].
    pub(crate) enum GuestSource {
        Boot { kernel: File, initrd: Option<File>, cmdline: String, cpus: u8, memory: u64 },
        Restore { state: File, memory: File, disk_layers: Vec<File>, options: File },
    }
}

message! {
    /// The zygote's answer to a [`SetupRequest`].
    pub(crate) enum SetupResponse {
        /// `jail_gaps` names the layers of the jail that this host refused.
        Ready { jail_gaps: Vec<String> },
        Failed { error: String },
    }
}

/// Settings that make a snapshot's guests start faster, and change nothing else.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RestoreOptions {
    /// The sets that a [`Preparation`] names by index.
    pub working_sets: Vec<WorkingSet>,
    /// Whether to copy their pages into huge pages that all workers share. That costs time and memory once, and pays off
    /// over many guests.
    pub huge_pages: bool,
}

/// What a worker does with the working set at this index, if there is one.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Preparation {
    /// Uses no working set.
    Nothing,
    /// Maps the set's pages before the guest touches them.
    Prefault(u8),
    /// Maps each of the set's pages separately, so that a working set can be measured exactly.
    Isolate(u8),
}

message! {
    /// Asks the zygote to fork a worker. The worker answers on `socket`.
    pub(crate) struct SpawnRequest<F> {
        /// For [`Command`]s and [`Event`]s.
        socket: F,
        /// The stream for guest-init's control connection.
        control: F,
        /// For [`OutboundConnection`]s.
        outbound: F,
        /// An empty file for the guest's writes to its disk.
        top_layer: F,
        /// An empty file for the [`LayerMap`] of the top layer, written when the guest ends.
        final_map: F,
        /// An empty file for the guest's writes to memory that starts out as zeros.
        zero_fill: F,
        /// The folder of the cgroup that the worker starts in.
        cgroup: Option<F>,
        /// Takes the place of the zygote's own guest, or of its disk alone.
        layers: Option<LayerFiles<F>>,
        preparation: Preparation,
    }
}

message! {
    /// The files of a machine that was captured or saved. No two layers hold the same byte.
    pub struct LayerFiles<F> {
        /// Holds the [`LayerIndex`], which may be too long for a message.
        index: F,
        /// The machine's state. Without one, only the disk is used.
        state: Option<F>,
        /// The memory beneath the layers, unless that is all zeros.
        base_memory: Option<F>,
        /// The layers of memory, in the index's order.
        memory: Vec<F>,
        /// The layers of the disk, in the index's order.
        disk: Vec<F>,
    }
}

/// Describes the contents of [`LayerFiles`].
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct LayerIndex {
    /// The number of vCPUs and the bytes of memory that the state must have, if there is a state.
    pub shape: Option<(u8, u64)>,
    /// The bytes that each layer of memory holds.
    pub memory: Vec<LayerMap>,
    /// The bytes that each layer of the disk holds.
    pub disk: Vec<LayerMap>,
}

message! {
    /// From the supervisor to a worker.
    pub(crate) enum Command<F> {
        /// Pauses the guest, and writes a snapshot to empty files. Answered with `Done`.
        Save { state: F, memory: F, disk_layers: Vec<F>, page_map: BestEffort<F> },
        /// The supervisor can open the `pagemap` only of a dumpable worker. Answered with `Done`.
        SetDumpable { dumpable: bool },
        /// Pauses the guest. Answered with `WorkingSet`.
        GetWorkingSet { page_map: F },
        /// Answered with `Stopped`.
        Stop,
        /// Joins `stream` to a vsock port of the guest. Not answered.
        Connect { port: u32, stream: BestEffort<F> },
        /// Does the part of a capture that needs no pause. `changes` is an empty file for the
        /// capture's `Changes`, and the rest are its `CaptureFiles`. Answered with `Done`.
        PrepareCapture { page_map: F, top: F, state: F, memory: F, next_top: F, changes: F },
        /// Pauses the guest until `Resume`, writes what it has changed in memory, and freezes its
        /// disk's top layer. Answered with `Done`, or with `Failed` if nothing was frozen.
        Capture,
        /// Not answered.
        Resume,
        /// Replaces the disk's frozen layers with ones of equal contents. Answered with `Done`.
        ReplaceDiskLayers { layers: LayerFiles<F> },
        /// Copies and maps the pages of one more working set. Not answered.
        Prefault { set: u8 },
        /// Comes before the first `Rewind`, with the layers that the worker was spawned from.
        /// Answered with `Done`.
        PrepareRewind { page_map: F, layers: Option<LayerFiles<F>> },
        /// Pauses the guest until `Resume`, and puts it back as it started, with `control` as its
        /// control connection. Answered with `Done`.
        Rewind { control: F },
    }
}

message! {
    /// From a worker. Only `Started` is sent before the guest has run, so only it can be trusted.
    pub enum Event<F> {
        /// The worker's first message.
        Started {
            /// The worker's own pidfd.
            pidfd: F,
        },
        /// The guest caused its first exit.
        FirstExit {
            /// When each phase of the start ended.
            phase_ends: PhaseEnds,
        },
        /// The command succeeded.
        Done,
        /// The answer to `GetWorkingSet`.
        WorkingSet {
            /// What the guest has touched since its restore.
            set: WorkingSet,
        },
        /// The command failed, and the guest can go on.
        Failed {
            /// The system's error number.
            errno: i32,
        },
        /// The worker's last message.
        Stopped {
            /// Why the guest ended.
            reason: StopReason,
            /// The last of the console's output.
            console: String,
        },
    }
}

message! {
    /// From a worker, on a socket of its own, since the proxy's threads wait for these.
    pub struct OutboundConnection<F> {
        /// A stream that the guest opened to the host's network port.
        stream: BestEffort<F>,
    }
}

impl Message for SetupRequest {
    const MAX_BYTES: usize = 64 * 1024;
}
impl Message for SetupResponse {
    const MAX_BYTES: usize = 4096;
}
impl Message for SpawnRequest {
    const MAX_BYTES: usize = 16;
}
impl Message for Command {
    const MAX_BYTES: usize = 16;
}
impl Message for Event {
    const MAX_BYTES: usize = 64 * 1024;
}
impl Message for OutboundConnection {
    const MAX_BYTES: usize = 16;
}

/// The phases of a worker's start.
pub const PHASES: [&str; 6] = [
    "fork",
    "create the VM",
    "seccomp",
    "first exit",
    "copy pages",
    "map pages",
];

/// The monotonic clock, in nanoseconds, at the end of each of the [`PHASES`].
pub type PhaseEnds = [u64; PHASES.len()];

/// A clock that reads the same in all three processes.
pub(crate) fn monotonic_nanos() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

message! {
    /// The supervisor's first message to a mount's server. It is answered with a [`SetupResponse`].
    pub(crate) struct MountRequest<F> {
        folder: F,
        /// The stream to the guest.
        stream: F,
        writable: bool,
        /// Whether to send a [`ReserveRequest`] before the guest uses more space.
        has_quota: bool,
        /// Whether to fail if the host refuses a layer of the jail.
        strict: bool,
    }
}

message! {
    /// Asks whether a mount may write more. It is answered with a [`ReserveResponse`].
    pub(crate) struct ReserveRequest {
        bytes: u64,
        /// The space of the files that are deleted but still open.
        unlinked: u64,
    }
}

message! {
    pub(crate) struct ReserveResponse {
        granted: bool,
    }
}

impl Message for MountRequest {
    const MAX_BYTES: usize = 16;
}

impl Message for ReserveRequest {
    const MAX_BYTES: usize = 32;
}

impl Message for ReserveResponse {
    const MAX_BYTES: usize = 1;
}
