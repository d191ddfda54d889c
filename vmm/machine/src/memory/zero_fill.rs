//! Keeps a guest's writes to zero-filled memory in a file, which its first capture freezes as a
//! layer without copying. Most of what a sandbox changes is memory that it has newly allocated.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use rangemap::RangeSet;
use rustix::mm::Advice;
use spacelet_store::sparse::ranges_with_data;

use super::huge_page::{pages_in, regions_within};
use super::ram::Ram;
use super::save::{MAX_ZERO_RUNS, largest_zero_runs};
use crate::pages::{Pages, pages_of};

/// A file that takes what a guest writes to memory that started out as zeros.
#[derive(Debug, Default)]
pub(crate) struct ZeroFillFile {
    /// The pages that were zeros at the start, and have been in no capture since.
    zeros: RangeSet<u32>,
    /// The file and where it is mapped, until it is frozen.
    shared: Option<(File, RangeSet<u32>)>,
}

impl ZeroFillFile {
    /// Maps the empty `file` over the whole 2 MiB regions in the `zeros` runs of `ram`, except for
    /// the `private` pages. No guest may be using `ram` yet.
    pub(super) fn map(
        ram: &Ram,
        zeros: &[Pages],
        private: &[Pages],
        file: File,
    ) -> io::Result<Self> {
        let zeros = RangeSet::from_iter(
            zeros
                .iter()
                .take(MAX_ZERO_RUNS)
                .filter(|run| !run.is_empty())
                .cloned(),
        );
        // A limit on the size of files only makes captures slower.
        if file.set_len(ram.size()).is_err() {
            return Ok(Self {
                zeros,
                shared: None,
            });
        }
        let mut mapped = RangeSet::new();
        for regions in zeros
            .iter()
            .map(regions_within)
            .filter(|regions| !regions.is_empty())
        {
            mapped.insert(pages_in(regions.start).start..pages_in(regions.end - 1).end);
        }
        private.iter().for_each(|run| mapped.remove(run.clone()));
        mapped
            .iter()
            .try_for_each(|run| ram.map_shared(run, &file))?;
        Ok(Self {
            zeros,
            shared: Some((file, mapped)),
        })
    }

    /// The pages at which the file is mapped shared, which therefore can't be private pages.
    pub(crate) fn mapped(&self) -> RangeSet<u32> {
        self.shared
            .as_ref()
            .map(|(_, mapped)| mapped.clone())
            .unwrap_or_default()
    }

    /// The pages that the file holds, in order.
    pub(crate) fn written_pages(&self) -> io::Result<Vec<Pages>> {
        let Some((file, mapped)) = &self.shared else {
            return Ok(Vec::new());
        };
        // A huge page in the file may reach beyond the mapped pages.
        let with_data = RangeSet::from_iter(ranges_with_data(file)?.iter().map(pages_of));
        Ok(with_data.intersection(mapped).collect())
    }

    /// Makes the mapped pages zeros again, and frees their memory.
    pub(super) fn clear(&self, ram: &Ram) -> io::Result<()> {
        match &self.shared {
            Some((file, mapped)) if file.metadata()?.blocks() > 0 => mapped
                .iter()
                .try_for_each(|run| ram.advise(run, Advice::LinuxRemove)),
            _ => Ok(()),
        }
    }

    /// Records the `changed` pages, and returns the largest runs that still hold only zeros.
    pub(crate) fn zero_runs_without<'a>(
        &mut self,
        changed: impl Iterator<Item = &'a Pages>,
    ) -> Vec<Pages> {
        changed.for_each(|run| self.zeros.remove(run.clone()));
        largest_zero_runs(self.zeros.iter().cloned())
    }

    /// Makes the paused guest's further writes private, so that the file can be sealed.
    pub(crate) fn freeze(&mut self, ram: &Ram) -> io::Result<()> {
        let Some((file, mapped)) = self.shared.take() else {
            return Ok(());
        };
        // A write to a hole would take a page in the file as well as a private one.
        let zeros = RangeSet::from_iter(largest_zero_runs(self.zeros.intersection(&mapped)));
        for run in mapped.iter().flat_map(|run| zeros.gaps(run)) {
            ram.map_private(&run, &file)?;
        }
        zeros.iter().try_for_each(|run| ram.map_zeros(run))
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
    fn the_file_keeps_what_was_written_before_it_is_frozen() {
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

        let zeros = [0..1100, 1536..4096];
        let mut zero_fill =
            ZeroFillFile::map(&ram, &zeros, &[pages_in(1)], file.try_clone().unwrap()).unwrap();
        let pages = [1099, 100, 600, 2048];
        pages.iter().for_each(|&page| write(page, 1));
        let written_pages = zero_fill.written_pages().unwrap();
        let is_in_file =
            pages.map(|page| written_pages.iter().any(|run| run.contains(&(page as u32))));
        assert_eq!(is_in_file, [false, true, false, true]);
        let changed = [100..101, 512..1024, 2048..2560];
        assert_eq!(
            zero_fill.zero_runs_without(changed.iter()),
            [2560..4096, 1536..2048]
        );

        zero_fill.freeze(&ram).unwrap();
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
        assert!(zero_fill.written_pages().unwrap().is_empty());
    }
}
