//! Ways in to the private parsers, for the harnesses in `tests/fuzz`. No part of it is promised.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;

use spacelet_devices::{BlockState, LayerMap, SerialState, VsockState};
use spacelet_machine::snapshot::State;
use spacelet_machine::vm::capture::Changes;
use spacelet_worker::link;
use spacelet_worker::messages::Event;
use tokio::io::AsyncReadExt;

use crate::network::pieces::Pieces;
pub use crate::sandbox::channel::guest_error;
pub use crate::sandbox::download::download_replies;
pub use crate::sandbox::service::fuzzing::{Readings, read_answers};
pub use crate::saving::manifest::read_manifest;
use crate::template::training;

/// A guest's outbound connection: its destination, its bytes, and whether it ended cleanly.
pub async fn read_pieces(socket: OwnedFd) -> io::Result<((String, u16), Vec<u8>, bool)> {
    let (mut pieces, mut bytes) = (Pieces::new(socket)?, Vec::new());
    let destination = pieces.destination().await?;
    let is_whole = pieces.read_to_end(&mut bytes).await.is_ok();
    Ok((destination, bytes, is_whole))
}

/// A worker's next message, as it would be sent again.
pub fn read_event(socket: &OwnedFd) -> Option<Vec<u8>> {
    let (event, _) = link::receive::<Event>(socket).ok()??;
    postcard::to_stdvec(&event).ok()
}

/// The maps that a worker gives of a capture.
pub fn read_changes(file: &File) -> Option<[LayerMap; 3]> {
    let changes: Changes = link::read_enclosure(file).ok()?;
    Some([changes.growth, changes.memory, changes.disk])
}

/// The states of a machine's devices. All of its state is written to `copy` again.
pub fn read_state(file: &File, copy: &File) -> Option<(SerialState, VsockState, Vec<BlockState>)> {
    let state = State::read(file).ok()?;
    state.write(copy).ok()?;
    let disks = state.disks.into_iter().map(|disk| disk.device);
    Some((state.serial, state.vsock, disks.collect()))
}

/// Each list of pages in a snapshot's working sets.
pub fn read_working_sets(folder: &Path) -> Option<Vec<Vec<Range<u32>>>> {
    let sets = training::load(folder).ok()?.into_iter();
    Some(sets.flat_map(|set| [set.written, set.touched]).collect())
}
