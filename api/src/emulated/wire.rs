//! What crosses the serial port. Both ends are the same binary, so nothing carries a version.

use std::ffi::OsString;
use std::io::{self, Read};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The most bytes of a stream or a file in one message.
pub const CHUNK: usize = 32 * 1024 - 16;
/// Room for the longest command line and environment that Linux accepts.
const MAX_MESSAGE: usize = 8 << 20;

pub type StreamId = u32;
pub const STDIN: StreamId = 0;
pub const STDOUT: StreamId = 1;
pub const STDERR: StreamId = 2;
/// Each socket has one id for both directions.
pub const FIRST_SOCKET: StreamId = 3;

/// The messages of both sides, in the order of a run.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// From the agent: the kernel is up.
    Hello,
    /// From outside: the files to show. The content of each copy follows, in order.
    Layout(Layout),
    /// The next piece of a copy. An empty one ends it.
    Content(ByteBuf),
    /// From the agent: the files are in place.
    Ready,
    Start(Start),
    Stream(StreamId, Flow),
    /// From outside: Ctrl-C.
    Interrupt,
    /// From the agent: a writable copy has changed, and its content follows.
    Changed(usize),
    /// From the agent: all output is sent and all writes have left the machine.
    Exited(u8),
    /// From the agent: why it can't go on.
    Failed(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Flow {
    Data(ByteBuf),
    End,
    /// From the receiver: one `Data` was passed on, so another may come.
    Credit,
    /// From the receiver: nobody reads any longer.
    Closed,
}

/// The machine's file tree. All paths are absolute and lead through no symbolic link.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Layout {
    /// Parents come first. A share's index names its device.
    pub shares: Vec<Share>,
    /// Folders within shares that the command has no use for.
    pub hidden: Vec<OsString>,
    pub folders: Vec<OsString>,
    /// Each link's path and target.
    pub links: Vec<(OsString, OsString)>,
    pub copies: Vec<Copied>,
    /// Where our own binary appears, unless a share holds it.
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
pub struct Copied {
    pub path: OsString,
    pub writable: bool,
    pub mode: u32,
    pub modified: Duration,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// The command, and what it would have inherited natively.
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub command: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub folder: OsString,
    pub umask: u32,
    /// The soft and the hard limit.
    pub open_files: (Option<u64>, Option<u64>),
    /// Both outputs lead to one place, so one stream carries them and keeps their order.
    pub joined_output: bool,
    pub wall_time: Duration,
    /// The names of the sockets that lead outside.
    pub sockets: Vec<String>,
}

pub fn share_tag(index: usize) -> String {
    format!("share{index}")
}

impl Message {
    pub fn read(port: &mut impl Read) -> io::Result<Self> {
        read_frame(port)
    }
}

/// A little-endian `u32` length, then that many bytes of postcard.
pub fn encode_frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = within_limit(frame.len() - 4)? as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

pub fn read_frame<T: DeserializeOwned>(port: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    port.read_exact(&mut length)?;
    let mut body = vec![0; within_limit(u32::from_le_bytes(length) as usize)?];
    port.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}

fn within_limit(length: usize) -> io::Result<usize> {
    if length > MAX_MESSAGE {
        let message = format!("a message of {length} bytes is over the limit of {MAX_MESSAGE}");
        return Err(io::Error::other(message));
    }
    Ok(length)
}

pub fn out_of_turn() -> io::Error {
    io::Error::other("a message came out of turn")
}
