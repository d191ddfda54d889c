//! Moves the busiest parts of a snapshot's memory into huge pages, which all workers share.
//!
//! A guest then pays one fault for each 2 MiB that it only reads, rather than one for each page.
//! Few file systems cache in huge pages, so the copy is in a memory file, which is sealed and
//! mapped privately just as the snapshot is.
#![expect(unsafe_code, reason = "rustix has no `MADV_COLLAPSE`")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::mm::Advice;

use super::{Ram, WorkingSet};
use crate::pages::{HUGE_PAGE, PAGE, Pages, append, bytes_of, union};

const PAGES: u32 = (HUGE_PAGE / PAGE) as u32;
/// Bounds the copy at 256 MiB.
const MOST_REGIONS: usize = 128;
/// A region with fewer pages in use isn't worth its memory.
const FEWEST_PAGES: usize = 4;

/// Moves the regions that `sets` use most into shared huge pages, as far as the host has them.
/// `ram` must be unwritten, and its contents stay the same.
pub fn share_huge_pages(ram: &Ram, sets: &mut [WorkingSet]) -> io::Result<()> {
    let Ok((file, copied)) = copy_all(ram, busiest(sets)) else {
        return Ok(());
    };
    for &region in &copied {
        ram.overlay(&pages_in(region), &file, offset_of(region))?;
    }
    sets.iter_mut().for_each(|set| set.condense(&copied));
    Ok(())
}

/// A sealed file, and those of `regions` that it holds, each at its own offset.
fn copy_all(ram: &Ram, regions: Vec<u32>) -> io::Result<(File, BTreeSet<u32>)> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create("spacelet-huge", flags)?);
    file.set_len(bytes_of(&ram.all()).end)?;
    let window = Window::on(&file, ram)?;
    let copy = |region| {
        window
            .make_huge(region)
            .and_then(|()| ram.write_to(&pages_in(region), &file))
    };
    let copied = regions.into_iter().take_while(|&it| copy(it).is_ok());
    let copied = BTreeSet::from_iter(copied);
    fcntl_add_seals(
        &file,
        SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW,
    )?;
    Ok((file, copied))
}

pub(super) fn region_of(page: u32) -> u32 {
    page / PAGES
}

pub(super) fn pages_in(region: u32) -> Pages {
    region * PAGES..(region + 1) * PAGES
}

fn offset_of(region: u32) -> u64 {
    u64::from(region) * HUGE_PAGE as u64
}

/// The regions with at least `fewest` pages of `runs`, the fullest first.
pub(super) fn dense_regions(runs: &[Pages], fewest: usize) -> Vec<u32> {
    let mut counts = BTreeMap::<u32, usize>::new();
    for mut run in runs.iter().cloned() {
        while !run.is_empty() {
            let region = region_of(run.start);
            let end = run.end.min(pages_in(region).end);
            *counts.entry(region).or_default() += (end - run.start) as usize;
            run.start = end;
        }
    }
    let mut regions = Vec::from_iter(counts.into_iter().filter(|it| it.1 >= fewest));
    regions.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    Vec::from_iter(regions.into_iter().map(|it| it.0))
}

fn busiest(sets: &[WorkingSet]) -> Vec<u32> {
    let touched = union(sets.iter().flat_map(|set| set.touched.clone()).collect());
    let mut regions = dense_regions(&touched, FEWEST_PAGES);
    regions.truncate(MOST_REGIONS);
    regions
}

/// A mapping of a memory file, through which it is given huge pages.
pub(super) struct Window(Ram);

impl Window {
    /// `file` is as large as `ram`.
    pub(super) fn on(file: &File, ram: &Ram) -> io::Result<Self> {
        let window = Ram::blank(bytes_of(&ram.all()).end).map_err(io::Error::other)?;
        window.overlay(&window.all(), file, 0)?;
        Ok(Self(window))
    }

    pub(super) fn make_huge(&self, region: u32) -> io::Result<()> {
        let (start, length) = self.0.span(&pages_in(region))?;
        // The kernel won't collapse a mere hole, nor where it has no page table yet.
        let first = pages_in(region).start;
        (self.0).advise(&(first..first + 1), Advice::LinuxPopulateRead)?;
        // SAFETY: the span is mapped, and this advice changes no contents.
        let collapse = || match unsafe { libc::madvise(start.cast(), length, libc::MADV_COLLAPSE) }
        {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        };
        // It fails if the page is busy just then, or if one round of compaction is too little.
        collapse().or_else(|_| collapse())
    }
}

impl WorkingSet {
    /// Keeps one page for each of the `huge` regions that is only read, since that maps it whole.
    fn condense(&mut self, huge: &BTreeSet<u32>) {
        let written = self.written.iter().cloned().flatten();
        let whole = huge - &BTreeSet::from_iter(written.map(|page| page / PAGES));
        let mut last_region = None;
        for page in std::mem::take(&mut self.touched).into_iter().flatten() {
            let region = page / PAGES;
            if last_region.replace(region) != Some(region) || !whole.contains(&region) {
                append(&mut self.touched, page..page + 1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    fn set() -> WorkingSet {
        WorkingSet {
            written: vec![1030..1031, 1040..1042],
            touched: vec![3..6, 500..530, 600..610, 1024..1050, 2000..2002],
            dense: Vec::new(),
        }
    }

    #[test]
    fn only_regions_that_are_huge_and_unwritten_shrink_to_a_page() {
        assert_eq!(busiest(&[set(), set()]), [1, 2, 0]);
        let mut set = set();
        set.condense(&BTreeSet::from([1, 2]));
        assert_eq!(set.touched, [3..6, 500..513, 1024..1050, 2000..2002]);
    }

    #[test]
    fn the_contents_stay_the_same_and_writes_stay_private() {
        const SIZE: usize = 4 * HUGE_PAGE;
        let contents = Vec::from_iter((0..SIZE).map(|index| (index % 251) as u8));
        let file = Arc::new(tempfile::tempfile().unwrap());
        file.write_all_at(&contents, 0).unwrap();
        let ram = Ram::private_copy(&file, SIZE as u64).unwrap();
        share_huge_pages(&ram, &mut [set()]).unwrap();

        let address = GuestAddress(offset_of(1));
        ram.regions().write_obj(u64::MAX, address).unwrap();
        ram.advise(&ram.all(), Advice::LinuxDontNeed).unwrap();
        let mut seen = vec![0; SIZE];
        let read = ram.regions().read_slice(&mut seen, GuestAddress(0));
        assert!(read.is_ok() && seen == contents);
    }
}
