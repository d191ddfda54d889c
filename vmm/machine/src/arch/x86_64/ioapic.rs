//! The I/O APIC, which turns an edge on a device's line into a message to a local APIC.
//!
//! KVM has one of its own, but registering it makes a VM's teardown wait for some 15 ms.
//! Every device here is edge-triggered, so no end of interrupt needs tracking.

use kvm_bindings::kvm_msi;
use serde::{Deserialize, Serialize};

use super::layout::LAPIC;

pub(super) const PINS: usize = 24;
pub(super) const VERSION: u8 = 0x11;
pub(super) const WINDOW_SIZE: u64 = 0x20;

const SELECT: u64 = 0;
const WINDOW: u64 = 0x10;
const ID_REGISTER: u8 = 0;
const VERSION_REGISTER: u8 = 1;
const FIRST_ROUTE_REGISTER: u8 = 0x10;

const MASKED: u32 = 1 << 16;
const LOGICAL_DESTINATION: u32 = 1 << 11;
const VECTOR_AND_MODE: u32 = 0x7ff;
/// Delivery status and remote IRR.
const READ_ONLY: u32 = 1 << 12 | 1 << 14;

/// A snapshot stores it, so its fields are part of that format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Ioapic {
    id: u32,
    selected: u8,
    /// The low and high word of each pin's route.
    routes: [[u32; 2]; PINS],
    /// Edges that came while their pin was masked, a bit each.
    pending: u32,
}

impl Ioapic {
    pub(super) fn new() -> Self {
        Self {
            id: 0,
            selected: 0,
            routes: [[MASKED, 0]; PINS],
            pending: 0,
        }
    }

    /// Raises `pin`, and returns the message to deliver unless the pin is masked.
    pub(super) fn raise(&mut self, pin: usize) -> Option<kvm_msi> {
        self.pending |= 1 << pin;
        self.take_pending(pin)
    }

    pub(super) fn read(&self, offset: u64) -> u32 {
        match (offset, self.selected, self.selected_route()) {
            (SELECT, ..) => self.selected.into(),
            (WINDOW, ID_REGISTER, _) => self.id,
            (WINDOW, VERSION_REGISTER, _) => (PINS as u32 - 1) << 16 | u32::from(VERSION),
            (WINDOW, _, Some((pin, half))) => self.routes[pin][half],
            _ => 0,
        }
    }

    /// Returns a message to deliver if the write unmasked a pin with an edge waiting.
    pub(super) fn write(&mut self, offset: u64, value: u32) -> Option<kvm_msi> {
        match (offset, self.selected, self.selected_route()) {
            (SELECT, ..) => self.selected = value as u8,
            (WINDOW, ID_REGISTER, _) => self.id = value & 0x0f00_0000,
            (WINDOW, _, Some((pin, half))) => {
                self.routes[pin][half] = value & !READ_ONLY;
                return self.take_pending(pin);
            }
            _ => {}
        }
        None
    }

    fn selected_route(&self) -> Option<(usize, usize)> {
        let register = usize::from(self.selected.checked_sub(FIRST_ROUTE_REGISTER)?);
        if register >= 2 * PINS {
            return None;
        }
        Some((register / 2, register % 2))
    }

    fn take_pending(&mut self, pin: usize) -> Option<kvm_msi> {
        let [low, high] = self.routes[pin];
        if low & MASKED != 0 || self.pending & 1 << pin == 0 {
            return None;
        }
        self.pending &= !(1 << pin);
        let logical = u32::from(low & LOGICAL_DESTINATION != 0);
        Some(kvm_msi {
            address_lo: LAPIC as u32 | (high >> 24) << 12 | logical << 2,
            data: low & VECTOR_AND_MODE,
            ..kvm_msi::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(ioapic: &mut Ioapic, register: u32, value: u32) -> Option<(u32, u32)> {
        ioapic.write(SELECT, register);
        let message = ioapic.write(WINDOW, value);
        message.map(|message| (message.address_lo, message.data))
    }

    #[test]
    fn an_edge_on_a_masked_pin_survives_a_snapshot_and_is_delivered_once() {
        let mut ioapic = Ioapic::new();
        assert!(ioapic.raise(5).is_none());
        let mut ioapic =
            postcard::from_bytes::<Ioapic>(&postcard::to_stdvec(&ioapic).unwrap()).unwrap();
        assert_eq!(set(&mut ioapic, 0x1b, 3 << 24), None);
        assert_eq!(set(&mut ioapic, 0x1a, 0x831), Some((0xfee0_3004, 0x31)));
        assert_eq!(set(&mut ioapic, 0x1a, 0x31), None);
        assert_eq!(ioapic.raise(5).unwrap().address_lo, 0xfee0_3000);
    }

    #[test]
    fn registers_past_the_last_pin_read_as_zero() {
        let mut ioapic = Ioapic::new();
        for register in 0x40..=0xff {
            assert_eq!(set(&mut ioapic, register, u32::MAX), None);
            assert_eq!(ioapic.read(WINDOW), 0);
        }
    }
}
