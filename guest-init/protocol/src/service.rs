//! Calls to the guest's service: processes, files and contexts.
//!
//! The host opens a stream to [`SERVICE_PORT`] and sends a [`Request`]. It may send another once
//! that is answered. Any request may be answered with `Failed`, which ends the stream. No object
//! with an id depends on a stream, so all of them survive a snapshot.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Failure, Language, RunStatus, SERVICE_PORT};

/// From the host to guest-init. Unless it says otherwise, the answer is `Done`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Starts a process. Answered with `Found`, then as `Follow` is.
    Spawn(Spawn),
    /// Asks whether this id is known and of this kind. Answered with `Found`.
    Find(ObjectKind, u64),
    /// Asks for all objects of a kind that have not ended. Answered with a `Process` or a `Context` for
    /// each, then `Done`.
    List(ObjectKind),
    /// Reads a journal. Answered with `Position` and each `Entry`, then `Done` after the last.
    Follow {
        /// The process, watch or cell.
        id: u64,
        /// How many entries to skip.
        position: u64,
    },
    /// As `Follow`, but `Done` comes after the entries that are there now.
    Peek {
        /// The process, watch or cell.
        id: u64,
        /// How many entries to skip.
        position: u64,
    },
    /// Asks for a journal's last `Entry`. Answered with `Done` if there is none yet.
    LastEntry {
        /// The process, watch or cell.
        id: u64,
        /// Whether to wait for it.
        wait: bool,
    },
    /// Kills a process's tree, closes a context, interrupts a cell or ends a watch.
    Stop(u64),
    /// Sends a signal to a process's group.
    Signal(u64, i32),
    /// Writes to a process's input. Answered once all of it is in the pipe.
    Input(u64, Bytes),
    /// Closes a process's input.
    CloseInput(u64),
    /// Resizes a process's terminal.
    Resize(u64, TerminalSize),
    /// Acts on a path.
    File {
        /// The account whose rights apply, and whose home a relative path starts at.
        user: String,
        /// The path.
        path: Bytes,
        /// What to do.
        action: FileAction,
    },
    /// Part of the file being written. Not answered.
    Data(Bytes),
    /// The file being written is complete. Answered with `File`.
    DataEnd,
    /// Starts a context. Answered with `Found`.
    CreateContext(Language, Environment),
    /// Replaces a context's interpreter.
    Restart(u64),
    /// Interrupts whichever cell a context is running.
    Interrupt(u64),
    /// Queues a cell in a context. Answered with `Found`, then as `Follow` is.
    Submit(u64, Cell),
    /// Kills a process's tree after this many milliseconds, if its main process still runs then.
    KillAfter(u64, u64),
    /// Mounts a folder of the host, or gives an existing mount its new server. After `Done`, this
    /// is the [mount's stream](crate::mount).
    Mount {
        /// Where to mount it.
        path: Bytes,
        /// Whether the server allows changes.
        writable: bool,
    },
    /// Asks for all but the folders that [`SendChanges`](crate::control::Request::SendChanges)
    /// would send. Answered with a `File` for each, whose path is relative, then `Done`.
    ListChanges,
}

/// The kinds of object that have ids. No two objects have the same id, whatever their kinds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ObjectKind {
    /// A process and its descendants.
    Process,
    /// A watch on a folder.
    Watch,
    /// An interpreter that keeps its state.
    Context,
    /// Code that was submitted to a context.
    Cell,
}

/// A process's account, working folder and variables.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment {
    /// The account's name, or empty for the template's.
    pub user: String,
    /// The working folder, relative to the template's or to another account's home.
    pub folder: Bytes,
    /// Variables set on top of the default environment.
    pub env: Vec<(Bytes, Bytes)>,
}

/// A process to start.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spawn {
    /// A path, or a name to find in `PATH`.
    pub program: Bytes,
    /// Its arguments.
    pub args: Vec<Bytes>,
    /// Its account, working folder and variables.
    pub environment: Environment,
    /// Whether `Input` may follow. If not, and without a terminal, its input is at its end.
    pub has_input: bool,
    /// The size of its terminal, if it is to have one in place of pipes.
    pub terminal: Option<TerminalSize>,
    /// When its tree is killed.
    pub timeout_millis: Option<u64>,
    /// A label for the host's use, which `List` returns.
    pub label: Option<String>,
}

/// A terminal's size in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    /// Its width.
    pub columns: u16,
    /// Its height.
    pub rows: u16,
}

/// Code for a context.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cell {
    /// The source.
    pub code: String,
    /// Variables that are set while it runs.
    pub env: Vec<(Bytes, Bytes)>,
    /// When it is interrupted, counted from now.
    pub timeout_millis: Option<u64>,
}

/// What to do with a path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileAction {
    /// Answered with `File`. A link is not followed.
    Stat,
    /// Answered with a `File` for each entry, then `Done`.
    List,
    /// Answered with `File` and the `Data`, then `Done`.
    Read,
    /// Writes a file, whole or not at all, making its parents. After the answer `Data` follows.
    Write,
    /// Makes a folder and its parents. Answered with `File` if it is new, and else with `Done`.
    MakeFolder,
    /// Moves it to this path, making the parents.
    Rename(Bytes),
    /// Removes it, with all that it holds.
    Remove,
    /// Watches a folder. Answered with `Found`, then as `Follow` is.
    Watch {
        /// Whether the folders in it are watched too.
        recursive: bool,
    },
    /// As `Read`, but the `Data` starts at this offset.
    ReadFrom(u64),
    /// Unpacks a tar archive into a folder, making that first. It goes on as `Write` does.
    Unpack,
    /// As `MakeFolder`, but each new folder is given to this account and its primary group. The
    /// account is named as in [`Environment::user`].
    MakeFolderFor(String),
    /// Gives the file to this account and its primary group. The account is named as in
    /// [`Environment::user`]. A link is followed.
    SetOwner(String),
    /// Reads extended attributes. Answered with `Xattrs`. A link is followed.
    GetXattrs {
        /// Only attributes whose names start with this are read.
        prefix: Bytes,
    },
    /// Sets extended attributes, each a name and a value, in order and up to the first failure.
    /// The file keeps its other attributes. A link is followed.
    SetXattrs(Vec<(Bytes, Bytes)>),
}

/// From guest-init to the host, which trusts none of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Response {
    /// The call succeeded, and nothing more comes.
    Done,
    /// The call failed.
    Failed(Failure),
    /// What was started or asked for.
    Found {
        /// Its id.
        id: u64,
        /// A process's pid in the guest, and otherwise 0.
        pid: u32,
    },
    /// How many entries come before the next. More than was asked for, if some have been dropped.
    Position(u64),
    /// An entry of a journal.
    Entry(JournalEntry),
    /// A running process.
    Process {
        /// Its id.
        id: u64,
        /// Its pid in the guest.
        pid: u32,
        /// How it was started, with its folder as an absolute path.
        spawn: Spawn,
    },
    /// An open context.
    Context {
        /// Its id.
        id: u64,
        /// Its interpreter.
        language: Language,
        /// How it was started, with its folder as an absolute path.
        environment: Environment,
        /// Whether its interpreter is running.
        is_alive: bool,
    },
    /// A file's metadata.
    File(Stat),
    /// Part of the file being read.
    Data(Bytes),
    /// A file's extended attributes, each a full name and a value.
    Xattrs(Vec<(Bytes, Bytes)>),
}

impl crate::Response for Response {
    type Request = Request;
    const PORT: u32 = SERVICE_PORT;
    const DONE: Self = Self::Done;

    fn into_result(self) -> Result<Self, Failure> {
        match self {
            Self::Failed(failure) => Err(failure),
            other => Ok(other),
        }
    }
}

/// Something that happened to a process, a watch or a cell.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum JournalEntry {
    /// Standard output, or the terminal's.
    Stdout(Bytes),
    /// Standard error.
    Stderr(Bytes),
    /// The main process has ended.
    Exited(RunStatus),
    /// Entries are missing here.
    Missed,
    /// This path, relative to the watched folder, changed.
    Changed(Bytes, FileChange),
    /// The cell began. The number counts this interpreter's cells, from 1.
    Began(u64),
    /// A bundle of this many bytes follows, in `BundleData` entries with nothing between them. It is a
    /// series of fields, each `LENGTH NAME`, a line feed and then that many bytes.
    Bundle(BundleKind, u64),
    /// Part of a bundle.
    BundleData(Bytes),
    /// The cell has ended.
    Finished(CellStatus),
}

/// What a bundle holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum BundleKind {
    /// Something that the cell displayed. The fields are named by media type.
    Display,
    /// The value of its last expression, likewise.
    Value,
    /// Its error, as the fields `name`, `value` and `traceback`.
    Error,
}

/// How a cell ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum CellStatus {
    /// It ran to its end.
    Succeeded,
    /// It raised an error.
    Failed,
    /// The host interrupted it.
    Interrupted,
    /// It was interrupted at its deadline.
    TimedOut,
    /// Its interpreter ended.
    Died(RunStatus),
}

/// What happened to a watched path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileChange {
    /// It was made, or moved here.
    Created,
    /// Its contents changed.
    Written,
    /// It was removed.
    Removed,
    /// It was moved elsewhere.
    MovedAway,
    /// Its mode, owner or times changed.
    Attributes,
}

/// A file's metadata.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    /// Its absolute path.
    pub path: Bytes,
    /// Its type and permission bits, as in `st_mode`.
    pub mode: u32,
    /// Its length.
    pub size: u64,
    /// Its owner's name, or else number.
    pub owner: String,
    /// Its group's name, or else number.
    pub group: String,
    /// Its modification time: seconds since 1970, and nanoseconds.
    pub modified: (i64, u32),
    /// Its target, if it is a link.
    pub link: Option<Bytes>,
}
