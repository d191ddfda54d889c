//! Lists folders. The guest opens no handle for this, so that a cached listing costs no request.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags, RawDir, RawDirEntry, SeekFrom, seek};

use crate::nodes::NodeId;
use crate::root::open_beneath;

const MAX_OPEN_LISTINGS: usize = 32;

/// The listings that are under way. On some file systems, an offset keeps its meaning only for as
/// long as the folder stays open.
#[derive(Debug, Default)]
pub(crate) struct Listings(HashMap<NodeId, OwnedFd>);

impl Listings {
    /// Gives `add` the entries from `offset` on, until it returns false.
    pub(crate) fn read(
        &mut self,
        node: NodeId,
        folder: BorrowedFd<'_>,
        offset: u64,
        mut add: impl FnMut(&RawDirEntry<'_>) -> io::Result<bool>,
    ) -> io::Result<()> {
        let listing = match self.0.remove(&node).filter(|_| offset != 0) {
            Some(listing) => listing,
            None => open_beneath(folder, Path::new("."), OFlags::DIRECTORY, Mode::empty())?,
        };
        seek(&listing, SeekFrom::Start(offset))?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(listing.as_fd(), &mut buffer);
        let mut is_at_end = true;
        while let Some(entry) = entries.next() {
            is_at_end = false;
            if !add(&entry?)? {
                break;
            }
        }
        if !is_at_end {
            if self.0.len() >= MAX_OPEN_LISTINGS {
                self.0.clear();
            }
            self.0.insert(node, listing);
        }
        Ok(())
    }
}
