//! Copies memory a huge page at a time where much of one is written. The kernel's work for each
//! small page is several times that of the copy itself.
#![expect(unsafe_code, reason = "guest memory is replaced by hand")]

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;

use rustix::mm::{MremapFlags, mremap_fixed};

use super::huge::{Window, dense_regions, pages_in, region_of};
use super::{Ram, WorkingSet};
use crate::pages::{HUGE_PAGE, Pages, append, union};

/// For a capture, where a region pays from about this many. It is a third of one.
const FEWEST_TO_CAPTURE: usize = 170;
/// For a restore, where each page would also have to be mapped.
const FEWEST_TO_PREPARE: usize = 80;
/// They are copied before the guest runs, so this bounds the time of a restore.
const MOST_PREPARED: usize = 6;

/// Whether a process can have huge pages of its own. The jail hides the answer.
pub fn host_has_huge_pages() -> bool {
    let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    setting.is_ok_and(|it| !it.contains("[never]"))
}

impl WorkingSet {
    /// Leaves its dense regions to [`copy_dense`](Self::copy_dense), and one page of each to map.
    pub fn set_dense_apart(&mut self, ram: &Ram) {
        self.dense = dense_regions(&self.written, FEWEST_TO_PREPARE);
        (self.dense).retain(|&region| ram.span(&pages_in(region)).is_ok());
        // A small set's copies then take at most about three times the memory of its pages.
        let written: usize = self.written.iter().map(Pages::len).sum();
        self.dense.truncate(MOST_PREPARED.min(written / 256));
        let elsewhere = |runs: &[Pages]| {
            let (pages, mut kept) = (runs.iter().cloned().flatten(), Vec::new());
            (pages.filter(|&page| !self.dense.contains(&region_of(page))))
                .for_each(|page| append(&mut kept, page..page + 1));
            kept
        };
        let (written, mut touched) = (elsewhere(&self.written), elsewhere(&self.touched));
        let firsts = self.dense.iter().map(|&region| pages_in(region).start);
        touched.extend(firsts.map(|page| page..page + 1));
        (self.written, self.touched) = (written, union(touched));
    }

    /// Gives each dense region a huge page of this process's own. No guest may have `ram` yet.
    pub fn copy_dense(&self, ram: &Ram) -> io::Result<()> {
        for &region in &self.dense {
            let fresh = Ram::blank(HUGE_PAGE as u64).map_err(io::Error::other)?;
            let (copy, _) = fresh.span(&fresh.all())?;
            let (place, _) = ram.span(&pages_in(region))?;
            // SAFETY: both spans are mapped and unused. The move leaves no gap in `fresh`.
            unsafe {
                copy.copy_from_nonoverlapping(place, HUGE_PAGE);
                let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
                mremap_fixed(copy.cast(), HUGE_PAGE, HUGE_PAGE, flags, place.cast())?;
            }
        }
        Ok(())
    }
}

/// Gives `file`, which is empty and as large as `ram`, a huge page for each region that is dense
/// with `written`, as far as the host has them. Returns the pages of those.
pub(crate) fn reserve_dense(ram: &Ram, written: &[Pages], file: &File) -> Vec<Pages> {
    let Ok(window) = Window::on(file, ram) else {
        return Vec::new();
    };
    let regions = BTreeSet::from_iter(dense_regions(written, FEWEST_TO_CAPTURE)).into_iter();
    let whole = regions.filter(|&region| ram.span(&pages_in(region)).is_ok());
    let reserved = whole.take_while(|&region| window.make_huge(region).is_ok());
    union(reserved.map(pages_in).collect())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    #[test]
    fn a_run_counts_in_each_region_that_it_crosses() {
        let written = [0..27, 412..1100, 1500..1700, 2048..2175];
        assert_eq!(dense_regions(&written, 128), [1, 3]);
    }

    #[test]
    fn a_dense_region_keeps_its_contents_and_one_page_to_map() {
        const SIZE: usize = 3 * HUGE_PAGE + (1 << 20);
        let contents = Vec::from_iter((0..SIZE).map(|index| (index % 251) as u8));
        let file = Arc::new(tempfile::tempfile().unwrap());
        file.write_all_at(&contents, 0).unwrap();
        let ram = Ram::private_copy(&file, SIZE as u64).unwrap();
        // The last region is dense too, but memory ends within it.
        let mut set = WorkingSet {
            written: vec![500..800, 1536..1700],
            touched: vec![400..1030, 1536..1700],
            dense: Vec::new(),
        };
        set.set_dense_apart(&ram);
        assert_eq!(set.dense, [1]);
        assert_eq!(set.written, [500..512, 1536..1700]);
        assert_eq!(set.touched, [400..513, 1024..1030, 1536..1700]);

        set.copy_dense(&ram).unwrap();
        let mut seen = vec![0; SIZE];
        let read = ram.regions().read_slice(&mut seen, GuestAddress(0));
        assert!(read.is_ok() && seen == contents);
    }
}
