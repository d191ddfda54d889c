//! Where things are in the guest's physical address space.

use spacelet_devices::MMIO_SIZE;
use vm_memory::GuestAddress;

use crate::pages::{PAGE, Pages, bytes_of};

/// Linux stores 0x1234 here ahead of a warm reboot.
pub(super) const REBOOT_MODE: u64 = 0x472;
pub(super) const GDT: u64 = 0x500;
pub(super) const ZERO_PAGE: u64 = 0x7000;
pub(super) const STACK_TOP: u64 = 0x8ff0;
pub(super) const PAGE_TABLES: u64 = 0x9000;
pub(super) const CMDLINE: u64 = 0x2_0000;
/// The last KiB of base memory, one of the places where Linux looks for the MP table.
pub(super) const MP_TABLE: u64 = 0x9_fc00;
pub(super) const HIGH_MEMORY: u64 = 0x10_0000;

/// RAM leaves a hole for devices from here to 4 GiB.
pub(super) const MMIO_HOLE_START: u64 = 0xc000_0000;
const MMIO_HOLE_END: u64 = 1 << 32;
const VIRTIO: u64 = 0xd000_0000;
pub(super) const IOAPIC: u64 = 0xfec0_0000;
pub(super) const LAPIC: u64 = 0xfee0_0000;
/// Pages that KVM needs for itself on Intel.
pub(super) const IDENTITY_MAP: u64 = 0xfffb_c000;
pub(super) const TSS: usize = 0xfffb_d000;

pub(crate) const SERIAL_IRQ: u8 = 4;
const FIRST_VIRTIO_IRQ: u8 = 5;

/// The start and length of each range of RAM.
pub(crate) fn ram_ranges(size: u64) -> impl Iterator<Item = (GuestAddress, u64)> {
    split_at_mmio_hole(0, size)
}

/// The start and length of each range of guest addresses that `pages` cover.
pub(crate) fn guest_ranges(pages: &Pages) -> impl Iterator<Item = (GuestAddress, u64)> + use<> {
    let bytes = bytes_of(pages);
    split_at_mmio_hole(bytes.start, bytes.end)
}

/// The page at a guest address, if RAM were large enough to reach there.
pub(super) fn page_at(address: u64) -> Option<u32> {
    let offset = match address {
        ..MMIO_HOLE_START => address,
        MMIO_HOLE_START..MMIO_HOLE_END => return None,
        _ => address - (MMIO_HOLE_END - MMIO_HOLE_START),
    };
    u32::try_from(offset / PAGE as u64).ok()
}

/// The guest's own number for a page of RAM.
pub fn page_frame(page: u32) -> u32 {
    let address = guest_ranges(&(page..page + 1)).next();
    address.map_or(0, |(address, _)| (address.0 / PAGE as u64) as u32)
}

fn split_at_mmio_hole(start: u64, end: u64) -> impl Iterator<Item = (GuestAddress, u64)> {
    let high = start.max(MMIO_HOLE_START);
    let below = (GuestAddress(start), end.min(high).saturating_sub(start));
    let above = (
        GuestAddress(high - MMIO_HOLE_START + MMIO_HOLE_END),
        end.saturating_sub(high),
    );
    [below, above].into_iter().filter(|&(_, length)| length > 0)
}

/// The address and interrupt line of virtio device number `index`.
pub(crate) fn virtio_slot(index: usize) -> (u64, u8) {
    (
        VIRTIO + index as u64 * MMIO_SIZE,
        FIRST_VIRTIO_IRQ + index as u8,
    )
}

/// The number of the virtio device that would be at `address`, and the offset into it.
pub(crate) fn virtio_at(address: u64) -> Option<(usize, u64)> {
    let offset = address.checked_sub(VIRTIO)?;
    Some(((offset / MMIO_SIZE) as usize, offset % MMIO_SIZE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ram_avoids_the_device_hole() {
        let ranges =
            |size| Vec::from_iter(ram_ranges(size).map(|(start, length)| (start.0, length)));
        assert_eq!(ranges(3 << 30), [(0, 3 << 30)]);
        assert_eq!(ranges(8 << 30), [(0, 3 << 30), (4 << 30, 5 << 30)]);
        let beyond = Vec::from_iter(guest_ranges(&(0xc0001..0xc0003)));
        assert_eq!(beyond, [(GuestAddress(0x1_0000_1000), 0x2000)]);
        assert_eq!([0xbffff, 0xc0001].map(page_frame), [0xbffff, 0x100001]);
        let addresses = [0xbfff_f000, 0xc000_0000, 0x1_0000_1000, 1 << 52];
        assert_eq!(
            addresses.map(page_at),
            [Some(0xbffff), None, Some(0xc0001), None]
        );
    }
}
