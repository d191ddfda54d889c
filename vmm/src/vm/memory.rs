//! Guest RAM, and the sparse file that holds it in a snapshot.
#![expect(unsafe_code, reason = "KVM is given the address of a mapping")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use rustix::fs::{MemfdFlags, SeekFrom, memfd_create, seek};
use rustix::io::Errno;
use spacelet_devices::Memory;
use vm_memory::{
    Bytes, FileOffset, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap, MemoryRegionAddress,
    MmapRegion,
};

use crate::error::{During, Result};
use crate::x86::ram_ranges;

const PAGE: usize = 4096;
const COPY_BYTES: usize = 64 * PAGE;

/// Zeroed RAM. It lives in a memfd, whose holes tell [`save`] what was never touched.
pub(super) fn blank(size: u64) -> Result<Memory> {
    let create = || {
        let file = File::from(memfd_create("guest-memory", MemfdFlags::CLOEXEC)?);
        file.set_len(size)?;
        map(&Arc::new(file), size, libc::MAP_SHARED)
    };
    create().during("allocate guest memory")
}

/// RAM that starts out as `file`, which stays as it is whatever the guest writes.
pub(crate) fn private_copy(file: &Arc<File>, size: u64) -> Result<Memory> {
    map(file, size, libc::MAP_PRIVATE).during("map the snapshot's memory")
}

fn map(file: &Arc<File>, size: u64, sharing: i32) -> io::Result<Memory> {
    let mut offset = 0;
    let mut regions = Vec::new();
    for (start, length) in ram_ranges(size) {
        let mapping = MmapRegion::build(
            Some(FileOffset::from_arc(file.clone(), offset)),
            length as usize,
            libc::PROT_READ | libc::PROT_WRITE,
            sharing | libc::MAP_NORESERVE,
        );
        regions.extend(GuestRegionMmap::new(
            mapping.map_err(io::Error::other)?,
            start,
        ));
        offset += length;
    }
    Memory::from_regions(regions).map_err(io::Error::other)
}

/// Gives `memory` to `vm`. The caller keeps it mapped until `vm` and its vCPUs are closed.
pub(super) fn register(vm: &VmFd, memory: &Memory) -> Result<()> {
    for (slot, region) in (0..).zip(memory.iter()) {
        let slot = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        // SAFETY: the regions are live mappings that don't overlap, and outlast every KVM_RUN.
        unsafe { vm.set_user_memory_region(slot) }.during("give the VM its memory")?;
    }
    Ok(())
}

/// Writes `memory` to the empty file `into`, leaving holes for pages of zeros.
pub(super) fn save(memory: &Memory, into: &File) -> io::Result<()> {
    let mut buffer = vec![0; COPY_BYTES];
    let mut base = 0;
    for region in memory.iter() {
        for range in maybe_written(region)? {
            for start in range.clone().step_by(COPY_BYTES) {
                let chunk = &mut buffer[..COPY_BYTES.min((range.end - start) as usize)];
                region
                    .read_slice(chunk, MemoryRegionAddress(start))
                    .map_err(io::Error::other)?;
                write_sparsely(chunk, into, base + start)?;
            }
        }
        base += region.len();
    }
    into.set_len(base)
}

fn maybe_written(region: &GuestRegionMmap) -> io::Result<Vec<Range<u64>>> {
    let shared = region.flags() & libc::MAP_SHARED != 0;
    let Some(backing) = region.file_offset().filter(|_| shared) else {
        return Ok(Vec::from_iter(std::iter::once(0..region.len())));
    };
    let (base, end) = (backing.start(), backing.start() + region.len());
    let mut ranges = Vec::new();
    let mut position = base;
    loop {
        let start = match seek(backing.file(), SeekFrom::Data(position)) {
            Ok(start) if start < end => start,
            Ok(_) | Err(Errno::NXIO) => return Ok(ranges),
            Err(error) => return Err(error.into()),
        };
        position = seek(backing.file(), SeekFrom::Hole(start))?.min(end);
        ranges.push(start - base..position - base);
    }
}

fn write_sparsely(bytes: &[u8], into: &File, mut offset: u64) -> io::Result<()> {
    let is_zero = |page: &[u8; PAGE]| *page == [0; PAGE];
    let (pages, _) = bytes.as_chunks();
    for run in pages.chunk_by(|one, next| is_zero(one) == is_zero(next)) {
        if !is_zero(&run[0]) {
            into.write_all_at(run.as_flattened(), offset)?;
        }
        offset += size_of_val(run) as u64;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use vm_memory::GuestAddress;

    use super::*;

    fn saved(memory: &Memory) -> Arc<File> {
        let file = tempfile::tempfile().unwrap();
        save(memory, &file).unwrap();
        Arc::new(file)
    }

    fn word(memory: &Memory, address: u64) -> u64 {
        memory.read_obj(GuestAddress(address)).unwrap()
    }

    #[test]
    fn both_sides_of_the_hole_are_saved_sparsely() {
        let addresses = [0, 0x5ffc, (3 << 30) - 8, 4 << 30, (9 << 30) - 8];
        let memory = blank(8 << 30).unwrap();
        for address in addresses {
            memory.write_obj(!address, GuestAddress(address)).unwrap();
        }
        memory
            .write_slice(&vec![0; 4 << 20], GuestAddress(1 << 20))
            .unwrap();
        let file = saved(&memory);
        assert!(file.metadata().unwrap().blocks() * 512 < 1 << 20);
        let copy = private_copy(&file, 8 << 30).unwrap();
        assert_eq!(addresses.map(|at| word(&copy, at)), addresses.map(|at| !at));
    }

    #[test]
    fn a_copy_keeps_its_writes_to_itself_and_saves_them() {
        const SIZE: u64 = 4 << 20;
        let original = blank(SIZE).unwrap();
        original.write_obj(1u64, GuestAddress(0)).unwrap();
        let file = saved(&original);
        let copy = private_copy(&file, SIZE).unwrap();
        copy.write_obj(2u64, GuestAddress(0x9000)).unwrap();
        assert_eq!(word(&private_copy(&file, SIZE).unwrap(), 0x9000), 0);
        let grandchild = private_copy(&saved(&copy), SIZE).unwrap();
        assert_eq!((word(&grandchild, 0), word(&grandchild, 0x9000)), (1, 2));
    }
}
