//! What the caller asks the emulated host to run.

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

/// One command, and the machine that it runs on.
#[derive(Default)]
pub struct Launch {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Variables to add to those that the [`View`] passes.
    pub env: Vec<(OsString, OsString)>,
    /// The command's whole standard input, in place of this process's.
    pub input: Option<Vec<u8>>,
    /// One end of a socket pair, which the command reaches by [`connect_link`](crate::connect_link).
    /// The caller must read the other end promptly. It is closed when the machine stops.
    pub link: Option<UnixStream>,
    /// A server must save its state before it ends. So `SIGTERM` and `SIGHUP` act as Ctrl-C does,
    /// and output that can't be written is no error.
    pub is_server: bool,

    /// How much of this machine the command sees.
    pub view: View,
    /// More files and folders that the command may read. Paths that don't exist are left out.
    pub readable: Vec<PathBuf>,
    /// More files and folders that it may write. Paths that don't exist are left out.
    pub writable: Vec<PathBuf>,
    /// The caller's state folder, which holds the scratch disk and is writable inside.
    pub state_folder: PathBuf,
    /// Folders that [`View::Minimal`] hides, except for named paths within them.
    pub private_folders: Vec<PathBuf>,

    /// The machine's memory.
    pub memory_mib: u64,
    /// Whether the machine's clock advances by 1 ns for each instruction.
    pub counted: bool,
    /// Whether it is an error if this host refuses a layer of QEMU's jail.
    pub strict_jail: bool,
}

/// What the command sees of this machine, besides the paths that its [`Launch`] names.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum View {
    /// The system's folders, the calling binary, and a few harmless variables.
    #[default]
    Minimal,
    /// All files and all variables. The current folder is writable.
    Everything,
}
