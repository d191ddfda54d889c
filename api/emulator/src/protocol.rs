//! What the outer process and the agent say over the virtio-serial port. Both are the same binary,
//! so nothing carries a version.
//!
//! The agent writes one byte, and from then on the port is multiplexed into the [`Channels`]. On the
//! control channel the outer process sends a [`Layout`], the content of each copied file, a
//! [`Start`], and then an [`Interrupt`] for each Ctrl-C. The agent sends [`AgentMessage`]s.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::frame::{read_frame, write_frame};
use crate::mux::{BlockingChannel, Channel};

/// The flow-control window of each channel on the port.
pub const WINDOW_BYTES: usize = 512 << 10;
/// The most that is read at once from a stream or a file.
pub const CHUNK_BYTES: usize = 64 << 10;

/// The channels on the port. The outer process opens them, in this order.
pub struct Channels {
    pub control: BlockingChannel,
    pub stdin: BlockingChannel,
    pub stdout: BlockingChannel,
    pub stderr: BlockingChannel,
    /// Unused unless the launch has a link.
    pub link: BlockingChannel,
}

impl Channels {
    /// `next` opens or accepts one channel.
    pub fn new(next: impl Fn() -> io::Result<Channel>) -> io::Result<Self> {
        Ok(Self {
            control: next()?.into_blocking(),
            stdin: next()?.into_blocking(),
            stdout: next()?.into_blocking(),
            stderr: next()?.into_blocking(),
            link: next()?.into_blocking(),
        })
    }
}

/// In the order of a run.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum AgentMessage {
    /// The kernel is up, with its modules loaded.
    Booted,
    /// The files of the [`Layout`] are in place.
    FilesReady,
    /// No process is left, but the pipes may still hold output.
    CommandEnded,
    /// The writable copy with this index has changed. Its content follows.
    FileChanged(usize),
    /// The command's exit status. All output is sent, and all writes have left the machine.
    Finished(u8),
    /// Why the agent can't go on. It may come at any point.
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub struct Interrupt;

/// The machine's file tree. All paths are absolute and lead through no symbolic link.
#[derive(Debug, Serialize, Deserialize)]
pub struct Layout {
    /// Parents come first. A share's index names its device.
    pub shares: Vec<Share>,
    /// Folders within shares that are to appear empty.
    pub hidden: Vec<OsString>,
    pub folders: Vec<OsString>,
    /// Each symbolic link's path and target.
    pub symlinks: Vec<(OsString, OsString)>,
    pub copies: Vec<CopiedFile>,
    /// Where the calling binary appears, unless a share holds it.
    pub binary: Option<OsString>,
    pub user: User,
}

/// A folder that QEMU serves over 9p.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Share {
    pub path: OsString,
    pub writable: bool,
}

/// A single file. It is copied, since 9p could only serve it along with its siblings.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CopiedFile {
    pub path: OsString,
    pub writable: bool,
    pub mode: u32,
    pub modified: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// The command, and the settings that it would have inherited on the real machine.
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub command: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub current_folder: OsString,
    pub umask: u32,
    /// The soft and the hard limit.
    pub open_files_limit: (Option<u64>, Option<u64>),
    /// Both outputs lead to one place, so one channel carries them and keeps their order.
    pub joined_output: bool,
    pub wall_time: Duration,
    pub has_link: bool,
}

/// The 9p mount tag of the share with this index.
pub fn share_tag(index: usize) -> String {
    format!("share{index}")
}

/// Sends a file's content as `Some(chunk)` messages, and then `None`.
pub fn send_file(control: &mut BlockingChannel, file: &File) -> io::Result<()> {
    loop {
        let mut chunk = ByteBuf::with_capacity(CHUNK_BYTES);
        if file.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)? == 0 {
            return write_frame(control, &None::<ByteBuf>);
        }
        write_frame(&mut *control, &Some(chunk))?;
    }
}

pub fn receive_file(control: &mut BlockingChannel, mut file: &File) -> io::Result<()> {
    while let Some(chunk) = read_frame::<Option<ByteBuf>>(&mut *control)? {
        file.write_all(&chunk)?;
    }
    Ok(())
}

/// `io::copy`, in chunks large enough that the frames' overhead doesn't matter.
pub fn copy_stream(source: impl Read, mut sink: impl Write) -> io::Result<u64> {
    io::copy(
        &mut BufReader::with_capacity(CHUNK_BYTES, source),
        &mut sink,
    )
}

/// Copies both ways. Returns once all of the socket's data is sent; the other direction ends by itself.
pub fn relay_socket(socket: UnixStream, channel: BlockingChannel) -> io::Result<()> {
    let sink = socket.try_clone()?;
    let source = channel.clone();
    thread::spawn(move || {
        _ = copy_stream(source, &sink);
        sink.shutdown(Shutdown::Write)
    });
    _ = copy_stream(socket, channel.clone());
    channel.shutdown();
    Ok(())
}
