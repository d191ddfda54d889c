//! Which pages of guest RAM have been touched, according to the kernel's `pagemap` file.
#![expect(unsafe_code, reason = "the scanning ioctl has no safe wrapper")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use vmm_sys_util::ioctl::{_IOC_READ, _IOC_WRITE, ioctl_expr};

use super::ram::Ram;
use crate::pages::{PAGE, Pages, append, pages_of};

const ENTRY_BYTES: usize = size_of::<u64>();
const ENTRIES_PER_READ: u32 = 8192;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FROM_FILE: u64 = 1 << 61;

const REGIONS_PER_SCAN: usize = 512;
const SCAN_FROM_FILE: u64 = 1 << 2;
const SCAN_PRESENT: u64 = 1 << 3;
const SCAN_SWAPPED: u64 = 1 << 4;

/// The kernel's `pm_scan_arg`.
#[repr(C)]
#[derive(Default)]
struct ScanArguments {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    regions: u64,
    region_count: u64,
    max_pages: u64,
    inverted: u64,
    all_of: u64,
    any_of: u64,
    reported: u64,
}

/// The open `pagemap` of this process.
#[derive(Debug)]
pub struct PageMap(pub File);

/// What has been done to a page.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    /// The page, or a near neighbour, was read from a file and is still mapped.
    Read,
    /// The page may differ from the file or the zeros that it started as.
    Written,
}

impl PageMap {
    /// `PAGEMAP_SCAN`, of Linux 6.7. A seccomp filter must allow it.
    pub const SCAN_IOCTL: u64 = ioctl_expr(
        _IOC_READ | _IOC_WRITE,
        b'f' as u32,
        16,
        size_of::<ScanArguments>() as u32,
    );

    /// `None` if there is no `/proc`, or this process is not dumpable.
    pub(crate) fn open_own() -> Option<Self> {
        File::open("/proc/self/pagemap").ok().map(Self)
    }

    /// The pages of `ram` with this `access`, in order.
    pub(crate) fn find(&self, ram: &Ram, access: Access) -> io::Result<Vec<Pages>> {
        self.find_in(ram, &ram.all_pages(), access)
    }

    /// As [`find`](Self::find), among the pages `within`.
    pub(crate) fn find_in(
        &self,
        ram: &Ram,
        within: &Pages,
        access: Access,
    ) -> io::Result<Vec<Pages>> {
        self.scan(ram, within, access)
            .or_else(|_| self.read(ram, within, access))
    }

    /// Uses the ioctl, which skips absent page tables, so its time depends on what was touched.
    fn scan(&self, ram: &Ram, within: &Pages, access: Access) -> io::Result<Vec<Pages>> {
        let first = ram.host_range(&ram.all_pages())?.0.addr() as u64;
        let (pointer, length) = ram.host_range(within)?;
        let mut start = pointer.addr() as u64;
        let end = start + length as u64;
        let mut regions = [[0u64; 3]; REGIONS_PER_SCAN];
        let mut found = Vec::new();
        while start < end {
            let mut scan = ScanArguments {
                size: size_of::<ScanArguments>() as u64,
                start,
                end,
                regions: regions.as_mut_ptr() as u64,
                region_count: REGIONS_PER_SCAN as u64,
                inverted: match access {
                    Access::Read => 0,
                    Access::Written => SCAN_FROM_FILE,
                },
                all_of: SCAN_FROM_FILE,
                any_of: SCAN_PRESENT | SCAN_SWAPPED,
                ..ScanArguments::default()
            };
            // SAFETY: the kernel writes to `scan`, and to as many regions as `regions` holds.
            let count =
                unsafe { libc::ioctl(self.0.as_raw_fd(), Self::SCAN_IOCTL as _, &raw mut scan) };
            let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
            for [from, to, _] in &regions[..count] {
                append(&mut found, pages_of(&(from - first..to - first)));
            }
            start = scan.walk_end;
        }
        Ok(found)
    }

    /// For kernels without the ioctl. It reads an entry for every page, touched or not.
    fn read(&self, ram: &Ram, within: &Pages, access: Access) -> io::Result<Vec<Pages>> {
        let mut buffer = vec![0; ENTRIES_PER_READ as usize * ENTRY_BYTES];
        let mut found = Vec::new();
        for first in within.clone().step_by(ENTRIES_PER_READ as usize) {
            let pages = first..within.end.min(first + ENTRIES_PER_READ);
            let offset = ram.host_range(&pages)?.0.addr() / PAGE * ENTRY_BYTES;
            let entries = &mut buffer[..pages.len() * ENTRY_BYTES];
            self.0.read_exact_at(entries, offset as u64)?;
            for (page, entry) in pages.zip(entries.as_chunks().0) {
                if access_of(u64::from_ne_bytes(*entry)) == Some(access) {
                    append(&mut found, page..page + 1);
                }
            }
        }
        Ok(found)
    }
}

fn access_of(entry: u64) -> Option<Access> {
    match (entry & (PRESENT | SWAPPED), entry & FROM_FILE) {
        (0, _) => None,
        (_, 0) => Some(Access::Written),
        _ => Some(Access::Read),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    #[test]
    fn both_ways_find_exactly_the_written_pages() {
        const SIZE: u64 = 64 << 20;
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE).unwrap();
        let ram = Ram::private_copy(&Arc::new(file), SIZE).unwrap();
        let address = |page: u32| GuestAddress(u64::from(page) * PAGE as u64);
        // More runs than one scan returns.
        let written = Vec::from_iter((1..1500).map(|run| run * 7..run * 7 + 1 + run % 3));
        for page in written.iter().cloned().flatten() {
            ram.regions().write_obj(1u8, address(page)).unwrap();
        }
        assert_eq!(ram.regions().read_obj::<u8>(address(16_000)).unwrap(), 0);
        let map = PageMap::open_own().unwrap();
        for find in [PageMap::find_in, PageMap::read] {
            assert_eq!(
                find(&map, &ram, &ram.all_pages(), Access::Written).unwrap(),
                written
            );
            assert_eq!(
                find(&map, &ram, &(8..22), Access::Written).unwrap(),
                [8..9, 14..17, 21..22]
            );
            let read = find(&map, &ram, &ram.all_pages(), Access::Read).unwrap();
            assert!(read.iter().any(|run| run.contains(&16_000)));
        }
    }
}
