//! What the inner process can ask of the outer one.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The flow-control window of each channel on the link.
pub const WINDOW_BYTES: usize = 256 << 10;

/// Each request opens a channel. If it fails, the outer process resets the channel with the error.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered with the subcommand's settings, but only the first time.
    Settings,
    /// The inner process writes the audit log's lines to the channel.
    Audit,
    /// Answered with the name's addresses.
    Resolve(String),
    /// Answered with the real machine's addresses.
    OwnAddresses,
    /// Answered with `()`, after which the channel carries the TCP connection.
    Dial(SocketAddr),
    /// As `Dial`, to the cluster's store with this index.
    DialStore(usize),
    /// As `Dial`, to another server of the cluster.
    DialPeer(SocketAddr),
    /// Answered with the ranges that aren't holes in this file of a cluster's server. 9p doesn't tell.
    FindData(PathBuf),
    /// The channel carries the stream of the mount with this index. It has no answer.
    Mount(usize),
    /// Answered with `()`, once the kernel and the root disk of the template of this name are built.
    PrepareTemplate(String),
}
