//! Copies memory a huge page at a time where much of a region is written. The kernel's work for each
//! small page is several times that of the copy itself.
#![expect(unsafe_code, reason = "guest memory is replaced by hand")]

use std::collections::BTreeSet;
use std::fs::File;
use std::io;

use rustix::mm::{MremapFlags, mremap_fixed};

use super::huge_page::{HugePageAllocator, first_page, fullest_regions, pages_in, regions_within};
use super::ram::Ram;
use super::working_set::WorkingSet;
use crate::pages::{HUGE_PAGE, Pages, difference, union};

/// A capture copies a region whole from this many written pages, a third of the region.
const MIN_PAGES_FOR_CAPTURE: usize = 170;
/// A restore copies a region whole if it would otherwise copy and map this many small pages, with
/// each copy and each mapping counted once. Both take about as long.
const MIN_STEPS_FOR_RESTORE: usize = 80;
/// The regions are copied before the guest runs, so this bounds the time of a restore, and the
/// memory of an idle sandbox.
const MAX_REGIONS_FOR_RESTORE: usize = 4;
/// Enough for a short program. A capture has to copy these regions, unlike later ones.
const GROWTH_REGIONS: usize = 10;

impl WorkingSet {
    /// Moves the most written regions from the lists of pages to `huge_regions`. One page of each
    /// stays in `touched`, which maps the whole region. `zero_runs` are the snapshot's.
    pub fn choose_huge_regions(&mut self, ram: &Ram, zero_runs: &[Pages]) {
        let growth = growth_pages(zero_runs);
        let written = difference(&self.written, &growth);
        let steps = [&written[..], &self.touched].concat();
        let written_regions = fullest_regions(&written, 1);
        self.huge_regions = fullest_regions(&steps, MIN_STEPS_FOR_RESTORE);
        self.huge_regions.retain(|&region| {
            written_regions.contains(&region) && ram.host_range(&pages_in(region)).is_ok()
        });
        self.huge_regions.truncate(MAX_REGIONS_FOR_RESTORE);
        let regions = || self.huge_regions.iter().copied();
        let huge = union(regions().map(pages_in).chain(growth).collect());
        self.written = difference(&written, &huge);
        let mut touched = difference(&self.touched, &huge);
        touched.extend(regions().map(first_page));
        self.touched = union(touched);
    }

    /// Copies each of `huge_regions` into a private huge page. The guest must not be running.
    pub(super) fn copy_huge_regions(&self, ram: &Ram) -> io::Result<()> {
        for &region in &self.huge_regions {
            let fresh = Ram::zeroed(HUGE_PAGE as u64).map_err(io::Error::other)?;
            let (copy, _) = fresh.host_range(&fresh.all_pages())?;
            let (original, _) = ram.host_range(&pages_in(region))?;
            // SAFETY: both ranges are mapped and unused. The move leaves no gap in `fresh`.
            unsafe {
                copy.copy_from_nonoverlapping(original, HUGE_PAGE);
                let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
                mremap_fixed(copy.cast(), HUGE_PAGE, HUGE_PAGE, flags, original.cast())?;
            }
        }
        Ok(())
    }
}

/// The highest zero-filled regions, which the guest's kernel allocates first. They get huge pages
/// as the guest touches them.
pub(super) fn growth_pages(zero_runs: &[Pages]) -> Vec<Pages> {
    let regions = union(zero_runs.to_vec()).into_iter();
    let highest = regions.flat_map(|run| regions_within(&run)).rev();
    union(highest.take(GROWTH_REGIONS).map(pages_in).collect())
}

/// Gives `file`, which is empty and as large as `ram`, a huge page for each region that has many
/// `written` pages, as far as the host has huge pages. Returns the pages of those regions.
pub(crate) fn reserve_huge_pages(ram: &Ram, written: &[Pages], file: &File) -> Vec<Pages> {
    let Ok(allocator) = HugePageAllocator::new(file, ram) else {
        return Vec::new();
    };
    let regions = BTreeSet::from_iter(fullest_regions(written, MIN_PAGES_FOR_CAPTURE)).into_iter();
    let in_ram = regions.filter(|&region| ram.host_range(&pages_in(region)).is_ok());
    let reserved = in_ram.take_while(|&region| allocator.allocate(region).is_ok());
    union(reserved.map(pages_in).collect())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    #[test]
    fn a_guest_grows_into_the_highest_whole_regions_of_zeros() {
        let zero_runs = [1000..50_000, 60_000..61_000, 100..700];
        assert_eq!(growth_pages(&zero_runs), [45_056..49_664, 60_416..60_928]);
    }

    #[test]
    fn a_huge_region_keeps_its_contents_and_one_page_to_map() {
        const SIZE: usize = 3 * HUGE_PAGE + (1 << 20);
        let contents = Vec::from_iter((0..SIZE).map(|index| (index % 251) as u8));
        let file = Arc::new(tempfile::tempfile().unwrap());
        file.write_all_at(&contents, 0).unwrap();
        let ram = Ram::private_copy(&file, SIZE as u64).unwrap();
        // The last region has enough written pages too, but memory ends within it.
        let mut set = WorkingSet {
            written: vec![3..4, 512..800, 1536..1700],
            touched: vec![3..4, 500..1030, 1536..1700],
            huge_regions: Vec::new(),
        };
        set.choose_huge_regions(&ram, &[]);
        assert_eq!(set.huge_regions, [1]);
        assert_eq!(set.written, [3..4, 1536..1700]);
        assert_eq!(set.touched, [3..4, 500..513, 1024..1030, 1536..1700]);

        set.copy_huge_regions(&ram).unwrap();
        let mut seen = vec![0; SIZE];
        let read = ram.regions().read_slice(&mut seen, GuestAddress(0));
        assert!(read.is_ok() && seen == contents);
    }
}
