//! The messages. A connection carries one operation at a time; the host may send ahead.
//!
//! Saved sandboxes hold an old guest-init, so the protocol only grows: postcard numbers variants
//! by position, so add new ones at the end, leave the fields of old ones alone, and raise
//! [`VERSION`].

use serde::{Deserialize, Serialize};
pub use serde_bytes::ByteBuf as Bytes;

use crate::Settings;

/// What guest-init announces in [`Reply::Booted`].
pub const VERSION: u32 = 2;
/// The host's vsock port, to which guest-init connects once it has booted.
pub const CONTROL_PORT: u32 = 1;
/// The most bytes in one chunk of input, output or file.
pub const CHUNK: usize = 64 * 1024;
/// How many bytes of [`Request::Input`] the host may send ahead of [`Reply::InputTaken`].
pub const INPUT_WINDOW: usize = 4 * CHUNK;
/// The home of `user`, and so the working folder unless the [`Settings`] say otherwise.
/// Relative paths start at the working folder.
pub const HOME: &str = "/home/user";

/// From the host to guest-init.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Starts the warm runners, ahead of a snapshot. Answered with `Done` when all is quiet.
    Warm,
    /// The first request after a restore, or after a boot without `Warm`. Answered with `Done`.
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
    /// Notes the present state of the working folder, for `SendChanges`. Answered with `Done` or `Failed`.
    MarkFiles,
    /// Asks for all that is new or changed there since `MarkFiles`. Answered with a
    /// `Changed` for each, parents first, then `Done` or `Failed`.
    SendChanges,
    /// Adds a certificate authority, in PEM, to those that programs trust. It comes before
    /// `Warm`. Answered with `Done` or `Failed`.
    Trust(Bytes),
    /// Freezes every program, ahead of a fork or a save. Answered with `Done`, or with `Failed`
    /// and nothing frozen.
    Hold {
        /// Whether to write all files out to the disk too.
        sync: bool,
    },
    /// Undoes `Hold`, in the machine that was copied. Answered with `Done`.
    Release,
    /// The first request in a copy of a held machine: `Resume`, then `Release`. Answered with `Done`.
    Wake {
        /// Fresh bytes for the kernel's generator.
        entropy: [u8; 32],
        /// The wall clock, since 1970.
        unix_nanos: u64,
        /// The sandbox's id, for programs to read.
        id: String,
    },
    /// Replaces the settings, for a build's next step. Answered with `Done` or `Failed`.
    Adopt(Settings),
    /// In a build, asks for what has changed since the boot or the last such request. Answered
    /// with a tar in `Data` of any length, then `Done` or `Failed`.
    SendLayer,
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

/// An interpreter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Language {
    /// `python3`.
    Python,
    /// `node`.
    JavaScript,
    /// `bash`.
    Bash,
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
pub enum Reply {
    /// The first message on the control connection.
    Booted {
        /// This guest-init's [`VERSION`].
        version: u32,
    },
    /// The operation succeeded.
    Done,
    /// The operation failed.
    Failed {
        /// The system's error number, or 0.
        errno: i32,
        /// What failed, and why.
        message: String,
    },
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
    /// Part of the file that `Changed` announced: [`CHUNK`] bytes, or all that is left.
    Data(Bytes),
}

/// How a program ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// The main process's end.
    pub ending: Ending,
    /// Whether the kernel killed one of the run's processes for lack of memory.
    pub out_of_memory: bool,
    /// Whether the writable disk was full at the end.
    pub disk_full: bool,
}

/// A process's wait status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// It exited with this status.
    Code(u8),
    /// This signal killed it.
    Signal(u8),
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
