//! Writes guest RAM to a sparse file, for a snapshot.

use std::fs::File;
use std::io;

use rangemap::RangeSet;
use spacelet_store::sparse;
use vm_memory::Bytes;

use super::page_map::{Access, PageMap};
use super::ram::Ram;
use crate::arch::guest_ranges;
use crate::pages::{HUGE_PAGE, PAGE, Pages, pages_of, union};

const COPY_PAGES: u32 = 64;
/// Each run costs a restored guest a mapping.
pub(super) const MAX_ZERO_RUNS: usize = 8;

/// Writes `ram` to the empty file `into`, leaving holes for pages of zeros. Without `map`, all of
/// it has to be read. Returns the [largest](largest_zero_runs) holes.
pub(crate) fn save(ram: &Ram, map: Option<&PageMap>, into: &File) -> io::Result<Vec<Pages>> {
    let mut buffer = vec![0; COPY_PAGES as usize * PAGE];
    let mut data = RangeSet::new();
    for run in possibly_nonzero_pages(ram, map)? {
        for first in run.clone().step_by(COPY_PAGES as usize) {
            let mut offset = u64::from(first) * PAGE as u64;
            for (address, length) in guest_ranges(&(first..run.end.min(first + COPY_PAGES))) {
                let chunk = &mut buffer[..length as usize];
                ram.regions()
                    .read_slice(chunk, address)
                    .map_err(io::Error::other)?;
                if sparse::write(chunk, into, offset)? {
                    data.insert(pages_of(&(offset..offset + length)));
                }
                offset += length;
            }
        }
    }
    into.set_len(ram.size())?;
    Ok(largest_zero_runs(data.gaps(&ram.all_pages())))
}

/// The runs of zeros that are long enough to be worth a mapping of their own.
pub(super) fn largest_zero_runs(runs: impl Iterator<Item = Pages>) -> Vec<Pages> {
    let mut runs = Vec::from_iter(runs.filter(|run| run.len() * PAGE >= HUGE_PAGE));
    runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
    runs.truncate(MAX_ZERO_RUNS);
    runs
}

fn possibly_nonzero_pages(ram: &Ram, map: Option<&PageMap>) -> io::Result<Vec<Pages>> {
    let Some(map) = map else {
        return Ok(Vec::from([ram.all_pages()]));
    };
    let mut runs = map.find(ram, Access::Written)?;
    if let Some(file) = ram.backing_file() {
        runs.extend(sparse::ranges_with_data(file)?.iter().map(pages_of));
    }
    Ok(union(runs))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::sync::Arc;

    use vm_memory::GuestAddress;

    use super::*;

    fn saved(ram: &Ram, map: Option<&PageMap>) -> Arc<File> {
        let file = tempfile::tempfile().unwrap();
        save(ram, map, &file).unwrap();
        Arc::new(file)
    }

    fn word(ram: &Ram, address: u64) -> u64 {
        ram.regions().read_obj(GuestAddress(address)).unwrap()
    }

    fn write(ram: &Ram, address: u64, word: u64) {
        let written = ram.regions().write_obj(word, GuestAddress(address));
        written.unwrap();
    }

    #[test]
    fn both_sides_of_the_hole_are_saved_sparsely() {
        let addresses = [0, 0x5ffc, (3 << 30) - 8, 4 << 30, (9 << 30) - 8];
        let ram = Ram::zeroed(8 << 30).unwrap();
        addresses
            .iter()
            .for_each(|&address| write(&ram, address, !address));
        (256..1280).for_each(|page| write(&ram, page * PAGE as u64, 0));
        let file = saved(&ram, Some(&PageMap::open_own().unwrap()));
        assert!(file.metadata().unwrap().blocks() * 512 < 1 << 20);
        let copy = Ram::private_copy(&file, 8 << 30).unwrap();
        assert_eq!(
            addresses.map(|address| word(&copy, address)),
            addresses.map(|address| !address)
        );
    }

    #[test]
    fn the_long_runs_of_zeros_are_named() {
        let ram = Ram::zeroed(8 << 20).unwrap();
        [0, 300, 1100]
            .iter()
            .for_each(|page| write(&ram, page * PAGE as u64, 1));
        let zero_runs = save(&ram, None, &tempfile::tempfile().unwrap()).unwrap();
        assert_eq!(zero_runs, [1152..2048, 320..1088]);
    }

    #[test]
    fn a_copy_keeps_its_writes_to_itself_and_saves_them() {
        const SIZE: u64 = 4 << 20;
        for map in [None, Some(&PageMap::open_own().unwrap())] {
            let original = Ram::zeroed(SIZE).unwrap();
            write(&original, 0, 1);
            let file = saved(&original, map);
            let copy = Ram::private_copy(&file, SIZE).unwrap();
            write(&copy, 0x9000, 2);
            assert_eq!(word(&Ram::private_copy(&file, SIZE).unwrap(), 0x9000), 0);
            let grandchild = Ram::private_copy(&saved(&copy, map), SIZE).unwrap();
            assert_eq!((word(&grandchild, 0), word(&grandchild, 0x9000)), (1, 2));
        }
    }
}
