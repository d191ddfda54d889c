//! Runs this crate's parsers of untrusted bytes with no sandbox, for the targets in `tests/fuzz`.
//! It needs the `fuzzing` feature, and may change in any release.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;

use tokio::io::AsyncReadExt;

use crate::network::chunked::ChunkedStream;
pub use crate::sandbox::call::guest_error;
pub use crate::sandbox::download::download_responses;
pub use crate::sandbox::service::fuzzing::{Decoded, decode_responses};
pub use crate::saving::manifest::read_manifest;
use crate::template::working_set_file;

/// A guest's outbound connection: its destination, its bytes, and whether it ended cleanly.
pub async fn read_chunked(socket: OwnedFd) -> io::Result<((String, u16), Vec<u8>, bool)> {
    let mut stream = ChunkedStream::new(socket)?;
    let mut bytes = Vec::new();
    let destination = stream.destination().await?;
    let is_whole = stream.read_to_end(&mut bytes).await.is_ok();
    Ok((destination, bytes, is_whole))
}

/// Each list of pages in a snapshot's working sets.
pub fn read_working_sets(folder: &Path) -> Option<Vec<Vec<Range<u32>>>> {
    let sets = working_set_file::load(folder).ok()?.into_iter();
    Some(sets.flat_map(|set| [set.written, set.touched]).collect())
}
