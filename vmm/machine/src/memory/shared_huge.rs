//! Moves the busiest parts of a snapshot's memory into huge pages, which all workers share.
//!
//! A guest then pays one fault for each 2 MiB that it only reads, rather than one for each page.
//! Few file systems cache in huge pages, so the copy is in a memfd, which is sealed and
//! mapped privately just as the snapshot is.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;

use super::file::{seal, sealable_file};
use super::huge_page::{HugePageAllocator, fullest_regions, pages_in, region_of};
use super::ram::Ram;
use super::working_set::WorkingSet;
use crate::pages::{append, union};

/// Bounds the copy at 256 MiB.
const MAX_REGIONS: usize = 128;
/// A region with fewer pages in use isn't worth its memory.
const MIN_TOUCHED_PAGES: usize = 4;

/// Moves the regions that `sets` use most into shared huge pages, as far as the host has them.
/// `ram` must be unwritten, and its contents stay the same.
pub fn share_huge_pages(ram: &Ram, sets: &mut [WorkingSet]) -> io::Result<()> {
    let Ok((file, copied)) = copy_to_memfd(ram, busiest_regions(sets)) else {
        return Ok(());
    };
    for &region in &copied {
        ram.map_private(&pages_in(region), &file)?;
    }
    for set in sets {
        set.trim_read_only_regions(&copied);
    }
    Ok(())
}

/// Returns a sealed memfd, and those of `regions` that got a huge page in it, at their own offsets.
fn copy_to_memfd(ram: &Ram, regions: Vec<u32>) -> io::Result<(File, BTreeSet<u32>)> {
    let file = sealable_file("spacelet-huge")?;
    file.set_len(ram.size())?;
    let allocator = HugePageAllocator::new(&file, ram)?;
    let copy = |region| {
        allocator
            .allocate(region)
            .and_then(|()| ram.write_to(&pages_in(region), &file))
    };
    let copied = BTreeSet::from_iter(
        regions
            .into_iter()
            .take_while(|&region| copy(region).is_ok()),
    );
    seal(&file)?;
    Ok((file, copied))
}

fn busiest_regions(sets: &[WorkingSet]) -> Vec<u32> {
    let touched = union(sets.iter().flat_map(|set| set.touched.clone()).collect());
    let mut regions = fullest_regions(&touched, MIN_TOUCHED_PAGES);
    regions.truncate(MAX_REGIONS);
    regions
}

impl WorkingSet {
    /// Keeps one page for each of the `huge` regions that is only read, since one fault maps it whole.
    fn trim_read_only_regions(&mut self, huge: &BTreeSet<u32>) {
        let written = self.written.iter().cloned().flatten();
        let read_only = huge - &BTreeSet::from_iter(written.map(region_of));
        let mut last_region = None;
        for page in std::mem::take(&mut self.touched).into_iter().flatten() {
            let region = region_of(page);
            if last_region.replace(region) != Some(region) || !read_only.contains(&region) {
                append(&mut self.touched, page..page + 1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use rustix::mm::Advice;
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::pages::HUGE_PAGE;

    fn set() -> WorkingSet {
        WorkingSet {
            written: vec![1030..1031, 1040..1042],
            touched: vec![3..6, 500..530, 600..610, 1024..1050, 2000..2002],
            huge_regions: Vec::new(),
        }
    }

    #[test]
    fn only_regions_that_are_huge_and_unwritten_shrink_to_a_page() {
        assert_eq!(busiest_regions(&[set(), set()]), [1, 2, 0]);
        let mut set = set();
        set.trim_read_only_regions(&BTreeSet::from([1, 2]));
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

        let address = GuestAddress(HUGE_PAGE as u64);
        ram.regions().write_obj(u64::MAX, address).unwrap();
        ram.advise(&ram.all_pages(), Advice::LinuxDontNeed).unwrap();
        let mut seen = vec![0; SIZE];
        let read = ram.regions().read_slice(&mut seen, GuestAddress(0));
        assert!(read.is_ok() && seen == contents);
    }
}
