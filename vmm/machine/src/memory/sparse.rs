//! The sparse file that holds guest RAM in a snapshot.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rangemap::RangeSet;
use spacelet_store::checksum::ranges_with_data;
use vm_memory::Bytes;

use super::Ram;
use super::page_map::{PageMap, Touch};
use crate::arch::guest_spans;
use crate::pages::{HUGE_PAGE, PAGE, Pages, bytes_of, pages_of, union};

const COPY_PAGES: u32 = 64;
/// Each costs a worker a mapping.
pub(super) const MOST_BLANK_RUNS: usize = 8;

/// Writes `ram` to the empty file `into`, leaving holes for pages of zeros. Without `map`, all of
/// it has to be read. Returns the [largest](largest_blank) holes.
pub(crate) fn save(ram: &Ram, map: Option<&PageMap>, into: &File) -> io::Result<Vec<Pages>> {
    let mut buffer = vec![0; COPY_PAGES as usize * PAGE];
    let mut data = RangeSet::new();
    for run in maybe_not_zero(ram, map)? {
        for first in run.clone().step_by(COPY_PAGES as usize) {
            let mut offset = u64::from(first) * PAGE as u64;
            for (address, length) in guest_spans(&(first..run.end.min(first + COPY_PAGES))) {
                let chunk = &mut buffer[..length as usize];
                let read = ram.regions().read_slice(chunk, address);
                read.map_err(io::Error::other)?;
                if write_sparsely(chunk, into, offset)? {
                    data.insert(pages_of(&(offset..offset + length)));
                }
                offset += length;
            }
        }
    }
    into.set_len(bytes_of(&ram.all()).end)?;
    Ok(largest_blank(data.gaps(&ram.all())))
}

/// Those of `runs` that are worth a mapping of their own.
pub(super) fn largest_blank(runs: impl Iterator<Item = Pages>) -> Vec<Pages> {
    let mut runs = Vec::from_iter(runs.filter(|run| run.len() * PAGE >= HUGE_PAGE));
    runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
    runs.truncate(MOST_BLANK_RUNS);
    runs
}

fn maybe_not_zero(ram: &Ram, map: Option<&PageMap>) -> io::Result<Vec<Pages>> {
    let Some(map) = map else {
        return Ok(Vec::from([ram.all()]));
    };
    let mut runs = map.find(ram, Touch::Written)?;
    if let Some(file) = ram.origin() {
        runs.extend(ranges_with_data(file)?.iter().map(pages_of));
    }
    Ok(union(runs))
}

/// Copies `ranges` of `from` to the same places in `into`, leaving holes for pages of zeros.
pub fn copy(
    from: &File,
    ranges: impl IntoIterator<Item = std::ops::Range<u64>>,
    into: &File,
) -> io::Result<()> {
    let mut buffer = vec![0; COPY_PAGES as usize * PAGE];
    for range in ranges {
        for offset in range.clone().step_by(buffer.len()) {
            let length = (range.end - offset).min(buffer.len() as u64) as usize;
            from.read_exact_at(&mut buffer[..length], offset)?;
            write_sparsely(&buffer[..length], into, offset)?;
        }
    }
    Ok(())
}

/// Returns whether it wrote anything.
fn write_sparsely(bytes: &[u8], into: &File, mut offset: u64) -> io::Result<bool> {
    let is_zero = |page: &[u8; PAGE]| *page == [0; PAGE];
    let (pages, rest) = bytes.as_chunks();
    let mut has_written = !rest.is_empty();
    for run in pages.chunk_by(|one, next| is_zero(one) == is_zero(next)) {
        if !is_zero(&run[0]) {
            into.write_all_at(run.as_flattened(), offset)?;
            has_written = true;
        }
        offset += size_of_val(run) as u64;
    }
    into.write_all_at(rest, offset).map(|()| has_written)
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
        let ram = Ram::blank(8 << 30).unwrap();
        addresses.iter().for_each(|&at| write(&ram, at, !at));
        (256..1280).for_each(|page| write(&ram, page * PAGE as u64, 0));
        let file = saved(&ram, Some(&PageMap::own().unwrap()));
        assert!(file.metadata().unwrap().blocks() * 512 < 1 << 20);
        let copy = Ram::private_copy(&file, 8 << 30).unwrap();
        assert_eq!(addresses.map(|at| word(&copy, at)), addresses.map(|at| !at));
    }

    #[test]
    fn the_long_runs_of_zeros_are_named() {
        let ram = Ram::blank(8 << 20).unwrap();
        [0, 300, 1100]
            .iter()
            .for_each(|page| write(&ram, page * PAGE as u64, 1));
        let blank = save(&ram, None, &tempfile::tempfile().unwrap()).unwrap();
        assert_eq!(blank, [1152..2048, 320..1088]);
    }

    #[test]
    fn a_copy_keeps_its_writes_to_itself_and_saves_them() {
        const SIZE: u64 = 4 << 20;
        for map in [None, Some(&PageMap::own().unwrap())] {
            let original = Ram::blank(SIZE).unwrap();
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
