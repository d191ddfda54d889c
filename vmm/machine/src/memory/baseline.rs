//! Puts back the memory that a guest has changed since its start.

use std::io;

use rustix::mm::Advice;

use super::page_map::{Access, PageMap};
use super::ram::Ram;
use super::restored::RestoredMemory;
use crate::pages::{Pages, count, difference, intersection, union};

/// Up to 32 MiB of written pages are overwritten, so that the next run finds them mapped. More are
/// given back to the host, or every later rewind would pay for one large run.
const MAX_KEPT_PAGES: usize = 8192;

/// A guest's memory as it was at the start.
#[derive(Debug)]
pub struct MemoryBaseline {
    ram: Ram,
    zero_runs: Vec<Pages>,
    /// The pages that were copied from layers, and which the mapping beneath them therefore lacks.
    copied_from_layers: Vec<Pages>,
    page_map: PageMap,
}

impl MemoryBaseline {
    /// `ram` is a second mapping of all that the guest started from, with the snapshot's
    /// `zero_runs`. `page_map` is this process's.
    pub fn new(ram: Ram, zero_runs: &[Pages], page_map: PageMap) -> io::Result<Self> {
        Ok(Self {
            copied_from_layers: page_map.find(&ram, Access::Written)?,
            zero_runs: union(zero_runs.to_vec()),
            ram,
            page_map,
        })
    }

    /// Makes `ram` equal to the baseline. Its guest must be paused, and never have been captured.
    pub(crate) fn restore(&self, ram: &Ram, memory: &RestoredMemory) -> io::Result<()> {
        memory.zero_fill.clear(ram)?;
        // The guest may have discarded these, so they are overwritten whether they are there or not.
        let copied = union([memory.copied_regions(), self.copied_from_layers.clone()].concat());
        let mut written = Vec::new();
        for pages in memory.zero_fill.mapped().gaps(&ram.all_pages()) {
            written.extend(self.page_map.find_in(ram, &pages, Access::Written)?);
        }
        let mut written = difference(&written, &copied);
        if count(&written) > MAX_KEPT_PAGES {
            for run in written.drain(..) {
                ram.advise(&run, Advice::LinuxDontNeed)?;
            }
        }
        for runs in [written, copied] {
            for run in intersection(&runs, &self.zero_runs) {
                ram.overwrite(&run, None)?;
            }
            for run in difference(&runs, &self.zero_runs) {
                ram.overwrite(&run, Some(&self.ram))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use spacelet_devices::LayerMap;
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::memory::{WorkingSet, sealable_file};
    use crate::pages::{PAGE, bytes_of};

    const PAGES: u32 = 24_576;
    const SIZE: u64 = PAGES as u64 * PAGE as u64;
    const ZEROS: Pages = 10_000..PAGES;

    fn file_of(byte: u8, pages: &Pages) -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE).unwrap();
        let bytes = vec![byte; pages.len() * PAGE];
        file.write_all_at(&bytes, bytes_of(pages).start).unwrap();
        file
    }

    fn first_bytes(ram: &Ram) -> Vec<u8> {
        let address = |page| GuestAddress(bytes_of(&(page..page)).start);
        Vec::from_iter((0..PAGES).map(|page| ram.regions().read_obj::<u8>(address(page)).unwrap()))
    }

    #[test]
    fn every_kind_of_page_is_put_back_after_writes_and_discards() {
        let base = Arc::new(file_of(1, &(0..ZEROS.start)));
        let map = || {
            let ram = Ram::private_copy(&base, SIZE).unwrap();
            let runs = [5..6, 100..200, 600..601].map(|run| bytes_of(&run));
            let layer = (file_of(2, &(0..1024)), LayerMap::from_ranges(runs));
            ram.apply_layers(&[layer]).unwrap();
            ram
        };
        let expected = first_bytes(&map());
        let ram = map();
        let set = WorkingSet {
            huge_regions: vec![1, 3],
            ..WorkingSet::default()
        };
        let zero_fill = sealable_file("test").unwrap();
        let memory = RestoredMemory::prepare(&ram, &[ZEROS], &set, zero_fill).unwrap();
        let baseline = MemoryBaseline::new(map(), &[ZEROS], PageMap::open_own().unwrap()).unwrap();

        // The second round writes more pages than are kept.
        for (step, discarded) in [(97, &[][..]), (1, &[]), (5, &[0, 512, 15_360, PAGES - 512])] {
            for page in (0..PAGES).step_by(step) {
                let address = GuestAddress(bytes_of(&(page..page)).start);
                ram.regions().write_obj(9u8, address).unwrap();
            }
            for &page in discarded {
                ram.discard(&(page..page + 512));
                ram.discard(&(page / 2 + 100..page / 2 + 104));
            }
            baseline.restore(&ram, &memory).unwrap();
            assert!(first_bytes(&ram) == expected, "step {step}");
        }
    }
}
