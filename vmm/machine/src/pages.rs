//! Ranges of guest pages, and where they lie in a memory file.

use std::ops::Range;

/// The size of a page in bytes.
pub const PAGE: usize = 4096;

pub(crate) const HUGE_PAGE: usize = 512 * PAGE;

/// A run of consecutive pages, numbered from the start of RAM.
pub type Pages = Range<u32>;

/// Where `pages` lie in a memory file.
pub fn bytes_of(pages: &Pages) -> Range<u64> {
    u64::from(pages.start) * PAGE as u64..u64::from(pages.end) * PAGE as u64
}

/// The pages that `bytes` of a memory file lie in.
pub(crate) fn pages_of(bytes: &Range<u64>) -> Pages {
    (bytes.start / PAGE as u64) as u32..bytes.end.div_ceil(PAGE as u64) as u32
}

/// Adds `more`, which starts no earlier than any of `runs`. It is merged with the last run if they touch.
pub(crate) fn append(runs: &mut Vec<Pages>, more: Pages) {
    match runs.last_mut() {
        Some(last) if last.end >= more.start => last.end = last.end.max(more.end),
        _ => runs.push(more),
    }
}

/// The pages that are in any of `runs`, in order and in the fewest runs.
pub fn union(mut runs: Vec<Pages>) -> Vec<Pages> {
    runs.sort_by_key(|run| run.start);
    let mut joined = Vec::new();
    for run in runs {
        append(&mut joined, run);
    }
    joined
}
