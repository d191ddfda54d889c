//! Arranges the guest's memory ahead of a snapshot, through the kernel's `gather_pages.c`.

use std::fs::File;
use std::io::Write;

use crate::console::log;

const PATH: &str = "/proc/gather_pages";

/// Moves each of `groups` of page frames together. The next allocations then fill the rest of the
/// last group's 2 MiB region, and then fresh regions. A failure only makes sandboxes slower.
pub fn gather(groups: &[Vec<u32>]) {
    let written = File::options().write(true).open(PATH).and_then(|mut file| {
        groups.iter().try_for_each(|frames| {
            let bytes = Vec::from_iter(frames.iter().flat_map(|frame| frame.to_ne_bytes()));
            file.write_all(&bytes)
        })
    });
    if let Err(error) = written {
        log(format_args!("cannot arrange memory with {PATH}: {error}"));
    }
}

/// Makes the next allocations lie in fresh 2 MiB regions, apart from all pages that are in use.
pub fn start_new_region() {
    gather(&[]);
}
