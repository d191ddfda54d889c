//! What a process on the emulated host can find out about that host.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{env, io};

pub const CLOCK_VARIABLE: &str = "SPACELET_CLOCK";
/// Under `/dev`, because a mount anywhere else would hide some of the real machine's files.
pub const SCRATCH_FOLDER: &str = "/dev/scratch";
pub const LINK_SOCKET: &str = "/dev/outside";

/// Whether this process runs on the emulated host.
pub fn is_inside() -> bool {
    is_counted() || env::var_os(CLOCK_VARIABLE).is_some_and(|clock| clock == "emulated")
}

/// Whether this process runs on the emulated host, with a clock that counts instructions.
pub fn is_counted() -> bool {
    env::var_os(CLOCK_VARIABLE).is_some_and(|clock| clock == "counted")
}

/// Whether this process runs on the emulated host, and was launched with a link to the outer process.
pub fn has_link() -> bool {
    is_inside() && Path::new(LINK_SOCKET).exists()
}

/// Connects to the outer process's [`link`](crate::Launch::link). Only the first call succeeds.
pub fn connect_link() -> io::Result<UnixStream> {
    UnixStream::connect(LINK_SOCKET)
}
