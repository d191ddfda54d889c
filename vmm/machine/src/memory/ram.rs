//! Guest RAM: one range of this process's address space, in which a page's offset is its offset
//! in a snapshot's memory file.
#![expect(
    unsafe_code,
    reason = "guest memory is mapped by hand and given to KVM"
)]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};
use spacelet_devices::Memory;
use spacelet_error::{During, Result};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap, MmapRegion};

use crate::arch::ram_ranges;
use crate::pages::{HUGE_PAGE, PAGE, Pages, bytes_of};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE
    .union(MapFlags::FIXED)
    .union(MapFlags::NORESERVE);

/// A handle on guest RAM, which stays mapped until the last handle is dropped.
#[derive(Debug, Clone)]
pub struct Ram {
    /// These point into `reservation`, so a clone of them must not outlive every handle.
    regions: Memory,
    reservation: Arc<MmapRegion>,
    pages: u32,
    /// The file that the memory started out as, unless it started as zeros.
    backing_file: Option<Arc<File>>,
}

impl Ram {
    /// Zeroed RAM, in huge pages where the host has them.
    pub(crate) fn zeroed(size: u64) -> Result<Self> {
        let ram = Self::reserve(size).during("allocate guest memory")?;
        // A host without huge pages refuses this.
        let _ = ram.advise(&ram.all_pages(), Advice::LinuxHugepage);
        Ok(ram)
    }

    /// RAM that starts out as `file`, which stays as it is whatever the guest writes.
    pub(crate) fn private_copy(file: &Arc<File>, size: u64) -> Result<Self> {
        let map = || {
            let mut ram = Self::reserve(size)?;
            ram.map_private(&ram.all_pages(), file)?;
            ram.backing_file = Some(file.clone());
            io::Result::Ok(ram)
        };
        map().during("map the snapshot's memory")
    }

    fn reserve(size: u64) -> io::Result<Self> {
        // KVM maps a huge page whole only if the guest and the host align it the same way.
        let reservation = MmapRegion::new(size as usize + HUGE_PAGE).map_err(io::Error::other)?;
        let mut ram = Self {
            regions: Memory::default(),
            reservation: reservation.into(),
            pages: (size / PAGE as u64) as u32,
            backing_file: None,
        };
        let mut next = ram.start();
        let mut regions = Vec::new();
        for (address, length) in ram_ranges(size) {
            // SAFETY: the range lies in the reservation, which `ram` keeps with the regions.
            let region = unsafe {
                MmapRegion::build_raw(
                    next,
                    length as usize,
                    ram.reservation.prot(),
                    ram.reservation.flags(),
                )
            };
            regions.extend(GuestRegionMmap::new(
                region.map_err(io::Error::other)?,
                address,
            ));
            next = next.wrapping_add(length as usize);
        }
        if !regions.is_empty() {
            ram.regions = Memory::from_regions(regions).map_err(io::Error::other)?;
        }
        Ok(ram)
    }

    /// Replaces `pages` with a copy-on-write mapping of the same place in `file`.
    pub(super) fn map_private(&self, pages: &Pages, file: &File) -> io::Result<()> {
        self.map_file(pages, file, PRIVATE)
    }

    /// Replaces `pages` with the same place in `file`, which then takes what is written to them.
    pub(super) fn map_shared(&self, pages: &Pages, file: &File) -> io::Result<()> {
        self.map_file(pages, file, MapFlags::SHARED | MapFlags::FIXED)
    }

    fn map_file(&self, pages: &Pages, file: &File, flags: MapFlags) -> io::Result<()> {
        let (start, length) = self.host_range(pages)?;
        // SAFETY: the range is in the reservation, to which only volatile accesses are made.
        unsafe {
            mmap(
                start.cast(),
                length,
                READ_WRITE,
                flags,
                file,
                bytes_of(pages).start,
            )
        }?;
        Ok(())
    }

    /// Replaces `pages` with zeros.
    pub(super) fn map_zeros(&self, pages: &Pages) -> io::Result<()> {
        let (start, length) = self.host_range(pages)?;
        // SAFETY: as in `map_file`.
        unsafe { rustix::mm::mmap_anonymous(start.cast(), length, READ_WRITE, PRIVATE) }?;
        Ok(())
    }

    /// Gives the host back `pages`, which lie within one 2 MiB region, and which the guest has freed.
    /// They then hold zeros, or what the file beneath them holds.
    pub(crate) fn discard(&self, pages: &Pages) {
        // The first advice is for a shared mapping, and the second for a private one.
        let _ = self
            .advise(pages, Advice::LinuxRemove)
            .or_else(|_| self.advise(pages, Advice::LinuxDontNeed));
    }

    /// Fills `pages` from the same place in `source`, or with zeros. The guest must be paused.
    pub(super) fn overwrite(&self, pages: &Pages, source: Option<&Ram>) -> io::Result<()> {
        let (start, length) = self.host_range(pages)?;
        match source {
            // SAFETY: both ranges are mapped, and nothing else is using them.
            Some(source) => unsafe { start.copy_from(source.host_range(pages)?.0, length) },
            // SAFETY: as above.
            None => unsafe { start.write_bytes(0, length) },
        }
        Ok(())
    }

    /// Fills `pages` from the same place in `file`. Nothing else may be using the memory.
    pub(super) fn read_from(&self, pages: &Pages, file: &File) -> io::Result<()> {
        let (start, length) = self.host_range(pages)?;
        // SAFETY: the range is mapped, and the slice is only handed to the kernel.
        let bytes = unsafe { std::slice::from_raw_parts_mut(start, length) };
        file.read_exact_at(bytes, bytes_of(pages).start)
    }

    /// Writes `pages` to the same place in `file`. The guest must be paused.
    pub(crate) fn write_to(&self, pages: &Pages, file: &File) -> io::Result<()> {
        let (start, length) = self.host_range(pages)?;
        // SAFETY: as in `read_from`.
        let bytes = unsafe { std::slice::from_raw_parts(start, length) };
        file.write_all_at(bytes, bytes_of(pages).start)
    }

    pub(crate) fn advise(&self, pages: &Pages, advice: Advice) -> io::Result<()> {
        let (start, length) = self.host_range(pages)?;
        // SAFETY: as in `map_file`. No advice unmaps anything.
        Ok(unsafe { madvise(start.cast(), length, advice) }?)
    }

    /// The address and length of `pages` in this process.
    pub(crate) fn host_range(&self, pages: &Pages) -> io::Result<(*mut u8, usize)> {
        if pages.start > pages.end || pages.end > self.pages {
            return Err(io::Error::other("a page lies outside guest memory"));
        }
        let start = self.start().wrapping_add(pages.start as usize * PAGE);
        Ok((start, pages.len() * PAGE))
    }

    fn start(&self) -> *mut u8 {
        self.reservation
            .as_ptr()
            .map_addr(|address| address.next_multiple_of(HUGE_PAGE))
    }

    pub(crate) fn size(&self) -> u64 {
        bytes_of(&self.all_pages()).end
    }

    pub(crate) fn all_pages(&self) -> Pages {
        0..self.pages
    }

    /// Keeps the memory mapped for as long as it is held.
    pub(crate) fn reservation(&self) -> Arc<MmapRegion> {
        self.reservation.clone()
    }

    pub(crate) fn backing_file(&self) -> Option<&File> {
        self.backing_file.as_deref()
    }

    /// The memory by guest address. Whoever keeps a clone of it keeps this handle too.
    pub(crate) fn regions(&self) -> &Memory {
        &self.regions
    }

    /// Gives the memory to `vm`. The caller keeps it until `vm` and its vCPUs are closed.
    pub(crate) fn register(&self, vm: &VmFd) -> Result<()> {
        for (slot, region) in (0..).zip(self.regions.iter()) {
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
}
