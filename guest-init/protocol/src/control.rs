//! The messages on the control connection, which runs programs, moves their files and prepares
//! snapshots. It carries one operation at a time, and the host may send the next one ahead.

use serde::{Deserialize, Serialize};

use crate::{Bytes, CONTROL_PORT, Failure, Language, MAX_CHUNK, RunStatus, Settings};

/// How many bytes of [`Request::Input`] the host may send ahead of [`Response::InputTaken`].
pub const INPUT_WINDOW: usize = 4 * MAX_CHUNK;

/// From the host to guest-init.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Starts the warm runners, ahead of a snapshot. Answered with `Done` once they are idle.
    WarmUp,
    /// The first request after a restore, or after a boot without `WarmUp`. Answered with `Done`.
    Resume {
        /// Fresh bytes for the kernel's generator.
        entropy: [u8; 32],
        /// The wall clock, since 1970.
        unix_nanos: u64,
    },
    /// Runs a program. Answered with output and `InputTaken`, then `Exited` or `Failed`.
    Run(Run),
    /// Standard input for the running program. Dropped if none runs, like the next three.
    Input(Bytes),
    /// Closes the running program's standard input.
    InputEnd,
    /// Sends a signal to the running program's process group, as a terminal would.
    Signal(i32),
    /// Kills the running program and all its descendants.
    Kill,
    /// Writes a file, whole or not at all, making its parents. `Data` follows, then `DataEnd` or
    /// `DataAbort`. Answered once, after that, with `Done` or `Failed`.
    WriteFile {
        /// Where it goes.
        path: Bytes,
        /// Its permission bits.
        mode: u32,
        /// Its modification time, in seconds since 1970.
        modified: i64,
    },
    /// Part of the file being written.
    Data(Bytes),
    /// The file being written is complete.
    DataEnd,
    /// The file being written is to be dropped.
    DataAbort,
    /// Makes a folder and its parents. Answered with `Done` or `Failed`.
    MakeFolder(Bytes),
    /// Records the present state of the working folder, for `SendChanges`. Answered with `Done` or
    /// `Failed`.
    MarkFiles,
    /// Asks for all that is new or changed in the working folder since `MarkFiles`. Answered with a
    /// `Changed` for each, parents first, then `Done` or `Failed`.
    SendChanges,
    /// Adds a certificate authority, in PEM, to those that programs trust. It comes before
    /// `WarmUp`. Answered with `Done` or `Failed`.
    TrustCertificate(Bytes),
    /// Freezes every program, ahead of a fork or a save. Answered with `Done`, or with `Failed`
    /// and nothing frozen.
    Freeze {
        /// Whether to write all files out to the disk too.
        sync: bool,
    },
    /// Undoes `Freeze`, in the machine that was copied. Answered with `Done`.
    Thaw,
    /// The first request in a copy of a frozen machine: `Resume`, then `Thaw`. Answered with `Done`.
    ResumeCopy {
        /// Fresh bytes for the kernel's generator.
        entropy: [u8; 32],
        /// The wall clock, since 1970.
        unix_nanos: u64,
        /// The sandbox's id, for programs to read.
        id: String,
    },
    /// Replaces the settings, for a build's next step. Answered with `Done` or `Failed`.
    ApplySettings(Settings),
    /// In a build, asks for what has changed since the boot or the last such request. Answered
    /// with a tar in `Data` of any length, then `Done` or `Failed`.
    SendLayer,
    /// Follows `WarmUp`. Moves each group of page frames together, so that a restored guest writes
    /// to few 2 MiB regions. Answered with `Done` or `Failed`.
    GatherPages(Vec<Vec<u32>>),
    /// In a build, replaces the mounts of the last such request. Answered with `Done` or `Failed`.
    SetStepMounts(Vec<StepMount>),
    /// As `SendLayer`, for the folder of this name in [`STAGED_FOLDER`].
    SendStagedChanges(String),
}

/// Where the disk of a build's steps has the files of their mounts. `/proc` hides it from steps.
pub const STAGED_FOLDER: &str = "/proc/spacelet";

/// What a step of a build sees only while it runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepMount {
    /// An absolute path, which is made if need be and removed afterwards.
    pub target: String,
    /// What is mounted there.
    pub source: StepMountSource,
    /// Whether the step may not write to it.
    pub is_read_only: bool,
}

/// What a [`StepMount`] shows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum StepMountSource {
    /// The file or folder of this name in [`STAGED_FOLDER`].
    Staged(String),
    /// A file in memory.
    Secret {
        /// Its contents.
        bytes: Bytes,
        /// Its permission bits.
        mode: u16,
        /// Its user and group.
        owner: (u32, u32),
    },
    /// An empty folder in memory, of at most this many bytes.
    Tmpfs(Option<u64>),
}

/// A program to run as the [`Settings`] say.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// Which interpreter runs it.
    pub language: Language,
    /// Its code.
    pub source: Source,
    /// The arguments that follow the code.
    pub args: Vec<Bytes>,
    /// Variables set on top of the default environment.
    pub env: Vec<(Bytes, Bytes)>,
    /// Whether `Input` follows. If not, standard input is at its end.
    pub has_input: bool,
}

/// Where a program's code is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// In a file of the guest, as in `python3 FILE`.
    File(Bytes),
    /// Here, as in `python3 -c CODE`, `node -e CODE` or `bash -c CODE`.
    Code(Bytes),
    /// In an executable, by its path or its name. The language is ignored.
    Executable(Bytes),
}

/// From guest-init to the host, which trusts none of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Response {
    /// The first message on the control connection.
    Booted {
        /// This guest-init's [`VERSION`](crate::VERSION).
        version: u32,
    },
    /// The operation succeeded.
    Done,
    /// The operation failed.
    Failed(Failure),
    /// The program wrote to standard output.
    Stdout(Bytes),
    /// The program wrote to standard error.
    Stderr(Bytes),
    /// This many more bytes of `Input` may be sent.
    InputTaken(u32),
    /// The main process has ended, its output is sent and its descendants are killed.
    Exited(Exit),
    /// A new or changed entry.
    Changed {
        /// Relative to the working folder.
        path: Bytes,
        /// What it is.
        kind: EntryKind,
    },
    /// Part of the file that `Changed` announced: [`MAX_CHUNK`] bytes, or all that is left.
    Data(Bytes),
    /// The most bytes of memory that the program's processes held at once. It comes just before
    /// `Exited`, except from a guest of version 1.
    PeakMemory(u64),
}

impl crate::Response for Response {
    type Request = Request;
    const PORT: u32 = CONTROL_PORT;
    const DONE: Self = Self::Done;

    fn into_result(self) -> Result<Self, Failure> {
        match self {
            Self::Failed(failure) => Err(failure),
            other => Ok(other),
        }
    }
}

/// How a program ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// How the main process ended: `Code` or `Signal`. The host works out the reason for a kill.
    pub status: RunStatus,
    /// Whether the kernel killed one of the run's processes for lack of memory.
    pub out_of_memory: bool,
    /// Whether the writable disk was full at the end.
    pub disk_full: bool,
}

/// The kind of a changed entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum EntryKind {
    /// A folder.
    Folder,
    /// A plain file. Exactly `size` bytes of `Data` follow.
    File {
        /// Its length.
        size: u64,
    },
    /// A link, pipe, socket or device, which is never followed or sent.
    Other,
}
