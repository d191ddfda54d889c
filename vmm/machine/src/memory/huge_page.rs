//! Regions of guest memory, each the size of a huge page, and huge pages in memfds.
#![expect(unsafe_code, reason = "rustix has no `MADV_COLLAPSE`")]

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;

use rustix::mm::Advice;

use super::ram::Ram;
use crate::pages::{HUGE_PAGE, PAGE, Pages};

const PAGES_PER_REGION: u32 = (HUGE_PAGE / PAGE) as u32;

/// Whether transparent huge pages are enabled. It reads `/sys`, so call it before entering a jail.
pub fn host_has_huge_pages() -> bool {
    fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
        .is_ok_and(|setting| !setting.contains("[never]"))
}

pub(super) fn region_of(page: u32) -> u32 {
    page / PAGES_PER_REGION
}

pub(super) fn pages_in(region: u32) -> Pages {
    region * PAGES_PER_REGION..(region + 1) * PAGES_PER_REGION
}

/// A fault on this one page maps the whole of a region that is a huge page.
pub(super) fn first_page(region: u32) -> Pages {
    let start = pages_in(region).start;
    start..start + 1
}

/// The regions that lie wholly in `pages`.
pub(super) fn regions_within(pages: &Pages) -> Range<u32> {
    pages.start.div_ceil(PAGES_PER_REGION)..region_of(pages.end)
}

/// The regions that hold at least `min_pages` pages of `runs`, the fullest first.
pub(super) fn fullest_regions(runs: &[Pages], min_pages: usize) -> Vec<u32> {
    let mut counts = BTreeMap::<u32, usize>::new();
    for mut run in runs.iter().cloned() {
        while !run.is_empty() {
            let region = region_of(run.start);
            let end = run.end.min(pages_in(region).end);
            *counts.entry(region).or_default() += (end - run.start) as usize;
            run.start = end;
        }
    }
    let mut regions = Vec::from_iter(counts.into_iter().filter(|&(_, count)| count >= min_pages));
    regions.sort_by_key(|&(_, count)| Reverse(count));
    Vec::from_iter(regions.into_iter().map(|(region, _)| region))
}

/// Gives a memfd huge pages, through a mapping of it.
pub(super) struct HugePageAllocator(Ram);

impl HugePageAllocator {
    /// `file` is as large as `ram`.
    pub(super) fn new(file: &File, ram: &Ram) -> io::Result<Self> {
        let mapping = Ram::zeroed(ram.size()).map_err(io::Error::other)?;
        mapping.map_private(&mapping.all_pages(), file)?;
        Ok(Self(mapping))
    }

    pub(super) fn allocate(&self, region: u32) -> io::Result<()> {
        let (start, length) = self.0.host_range(&pages_in(region))?;
        // The kernel won't collapse a region that is only a hole, or that has no page table yet.
        self.0
            .advise(&first_page(region), Advice::LinuxPopulateRead)?;
        // SAFETY: the range is mapped, and this advice changes no contents.
        let collapse = || match unsafe { libc::madvise(start.cast(), length, libc::MADV_COLLAPSE) }
        {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        };
        // The first try fails if the page is busy, or if one round of compaction is too little.
        collapse().or_else(|_| collapse())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_counts_in_each_region_that_it_crosses() {
        let written = [0..27, 412..1100, 1500..1700, 2048..2175];
        assert_eq!(fullest_regions(&written, 128), [1, 3]);
    }
}
