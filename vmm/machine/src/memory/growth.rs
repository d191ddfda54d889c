//! Keeps what a guest writes to its blank memory in a file, which its first capture hands over
//! with no copy. Most of what a sandbox changes is memory that it has newly taken.

use std::fs::File;
use std::io;

use rangemap::RangeSet;
use spacelet_store::checksum::ranges_with_data;

use super::sparse::{MOST_BLANK_RUNS, largest_blank};
use super::{Ram, huge};
use crate::pages::{Pages, bytes_of, pages_of};

/// A file that takes what a guest writes to memory that started out as zeros.
#[derive(Default)]
pub struct Growth {
    /// Zeros at the start, and in no capture since.
    blank: RangeSet<u32>,
    /// The file and where it is mapped, until it is handed over.
    shared: Option<(File, RangeSet<u32>)>,
}

impl Growth {
    /// Maps the empty `file` over the `blank` runs of `ram`, which no guest has yet, but for the
    /// `private` regions.
    pub fn start(ram: &Ram, blank: &[Pages], private: &[u32], file: File) -> io::Result<Self> {
        let runs = blank.iter().take(MOST_BLANK_RUNS);
        let blank = RangeSet::from_iter(runs.filter(|run| !run.is_empty()).cloned());
        // A limit on the size of files only makes captures slower.
        if file.set_len(bytes_of(&ram.all()).end).is_err() {
            let shared = None;
            return Ok(Self { blank, shared });
        }
        let mut mapped = blank.clone();
        (private.iter()).for_each(|&region| mapped.remove(huge::pages_in(region)));
        mapped.iter().try_for_each(|run| ram.share(run, &file))?;
        let shared = Some((file, mapped));
        Ok(Self { blank, shared })
    }

    /// The pages that can't be private ones.
    pub(crate) fn mapped(&self) -> RangeSet<u32> {
        (self.shared.as_ref()).map_or_else(RangeSet::new, |(_, mapped)| mapped.clone())
    }

    /// What the file holds, in order.
    pub(crate) fn grown(&self) -> io::Result<Vec<Pages>> {
        let Some((file, mapped)) = &self.shared else {
            return Ok(Vec::new());
        };
        // A huge page in it may reach further than its mapping.
        let held = RangeSet::from_iter(ranges_with_data(file)?.iter().map(pages_of));
        Ok(held.intersection(mapped).collect())
    }

    /// What is still blank for a copy that has the `changed` pages.
    pub(crate) fn blank_without<'a>(
        &mut self,
        changed: impl Iterator<Item = &'a Pages>,
    ) -> Vec<Pages> {
        changed.for_each(|run| self.blank.remove(run.clone()));
        largest_blank(self.blank.iter().cloned())
    }

    /// Makes the paused guest's further writes private, so that the file can be sealed.
    pub(crate) fn hand_over(&mut self, ram: &Ram) -> io::Result<()> {
        let Some((file, mapped)) = self.shared.take() else {
            return Ok(());
        };
        // A write to a hole would take a page in the file as well as a private one.
        let blank = RangeSet::from_iter(largest_blank(self.blank.intersection(&mapped)));
        for run in mapped.iter().flat_map(|run| blank.gaps(run)) {
            ram.overlay(&run, &file, bytes_of(&run).start)?;
        }
        blank.iter().try_for_each(|run| ram.clear(run))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::pages::PAGE;

    #[test]
    fn the_file_keeps_what_was_written_before_it_is_handed_over() {
        const SIZE: u64 = 16 << 20;
        let base = Arc::new(tempfile::tempfile().unwrap());
        base.set_len(SIZE).unwrap();
        let ram = Ram::private_copy(&base, SIZE).unwrap();
        let file = File::from(memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap());
        let offset = |page: u64| page * PAGE as u64;
        let write = |page, byte: u8| {
            ram.regions()
                .write_obj(byte, GuestAddress(offset(page)))
                .unwrap()
        };
        let read = |page| {
            ram.regions()
                .read_obj::<u8>(GuestAddress(offset(page)))
                .unwrap()
        };

        let blank = [100..1024, 1536..4096];
        let mut growth = Growth::start(&ram, &blank, &[1], file.try_clone().unwrap()).unwrap();
        let pages = [99, 100, 600, 2048];
        pages.iter().for_each(|&page| write(page, 1));
        let grown = growth.grown().unwrap();
        let is_grown = pages.map(|page| grown.iter().any(|run| run.contains(&(page as u32))));
        assert_eq!(is_grown, [false, true, false, true]);
        let changed = [100..101, 512..1024, 2048..2560];
        assert_eq!(
            growth.blank_without(changed.iter()),
            [2560..4096, 1536..2048]
        );

        growth.hand_over(&ram).unwrap();
        fcntl_add_seals(&file, SealFlags::WRITE).unwrap();
        assert_eq!(pages.map(read), [1; 4]);
        write(100, 2);
        write(3000, 2);
        let stored = [100, 3000].map(|page| {
            let mut byte = [9];
            file.read_exact_at(&mut byte, offset(page)).unwrap();
            byte[0]
        });
        assert_eq!((stored, [100, 3000].map(read)), ([1, 0], [2, 2]));
        assert!(growth.grown().unwrap().is_empty());
    }
}
