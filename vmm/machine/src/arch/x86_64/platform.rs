//! The chipset: interrupt routing, the clock, I/O ports and reset.

use std::sync::{Arc, Mutex};

use kvm_bindings::{KVM_CAP_SPLIT_IRQCHIP, kvm_clock_data, kvm_enable_cap, kvm_msi};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use spacelet_devices::{Memory, Serial};
use spacelet_error::{During, Result, StopReason, lock};
use vm_memory::{Bytes, GuestAddress, MmapRegion};

use super::ioapic::{self, Ioapic};
use super::layout::{IDENTITY_MAP, IOAPIC, REBOOT_MODE, TSS, page_at};
use crate::memory::Ram;
use crate::pages::{HUGE_PAGE, PAGE, Pages};
use crate::stop::{Stop, UnexpectedExit};

const SERIAL_PORT: u16 = 0x3f8;
const SERIAL_LAST_PORT: u16 = 0x3ff;
const KEYBOARD_COMMAND_PORT: u16 = 0x64;
const RESET_COMMAND: u8 = 0xfe;
const WARM_REBOOT: u16 = 0x1234;
const RTC_DATA_PORT: u16 = 0x71;
/// Takes a block of memory that the guest has freed: see `guest-kernel/free_pages.c`.
const FREE_BLOCK_PORT: u16 = 0x510;
/// That port's word is a frame number, followed by the block's order in this many bits.
const ORDER_BITS: u32 = 4;

#[derive(Debug)]
pub(crate) struct Platform {
    pub(crate) vm: VmFd,
    ioapic: Mutex<Ioapic>,
    memory: Memory,
    /// Keeps `memory` mapped. This is dropped after `vm`, so for as long as KVM may use the memory.
    _reservation: Arc<MmapRegion>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PlatformState {
    ioapic: Ioapic,
    clock_nanos: u64,
}

impl Platform {
    /// `vm` has its memory, and no vCPU yet.
    pub(crate) fn new(vm: VmFd, memory: Memory, reservation: Arc<MmapRegion>) -> Result<Self> {
        vm.set_identity_map_address(IDENTITY_MAP)
            .during("place KVM's identity map")?;
        vm.set_tss_address(TSS)
            .during("place KVM's task state segment")?;
        let local_apics_only = kvm_enable_cap {
            cap: KVM_CAP_SPLIT_IRQCHIP,
            args: [ioapic::PINS as u64, 0, 0, 0],
            ..kvm_enable_cap::default()
        };
        vm.enable_cap(&local_apics_only)
            .during("create the interrupt controller")?;
        Ok(Self {
            vm,
            ioapic: Mutex::new(Ioapic::new()),
            memory,
            _reservation: reservation,
        })
    }

    pub(crate) fn save(&self) -> Result<PlatformState> {
        Ok(PlatformState {
            ioapic: lock(&self.ioapic).clone(),
            clock_nanos: self.vm.get_clock().during("read the guest's clock")?.clock,
        })
    }

    /// Call this after restoring the vCPUs, and before any device can interrupt.
    pub(crate) fn restore(&self, state: &PlatformState) -> Result<()> {
        *lock(&self.ioapic) = state.ioapic.clone();
        // No flags, or KVM would move the monotonic clock on by the snapshot's age.
        let clock = kvm_clock_data {
            clock: state.clock_nanos,
            ..kvm_clock_data::default()
        };
        self.vm
            .set_clock(&clock)
            .during("restore the guest's clock")
    }

    /// Keeps the guest's watchdogs from taking a pause for a hang.
    pub(crate) fn notify_guest_of_pause(vcpu: &VcpuFd) {
        // This fails only if the guest doesn't use kvm-clock, and then there is no one to tell.
        let _ = vcpu.kvmclock_ctrl();
    }

    pub(crate) fn raise(&self, line: u8) {
        let message = lock(&self.ioapic).raise(line.into());
        self.deliver(message);
    }

    fn deliver(&self, message: Option<kvm_msi>) {
        if let Some(message) = message {
            // This fails only if the guest routed the line to no CPU, and hardware drops that too.
            let _ = self.vm.signal_msi(message);
        }
    }

    pub(crate) fn read_mmio(&self, address: u64, data: &mut [u8]) {
        match (ioapic_offset(address), <&mut [u8; 4]>::try_from(&mut *data)) {
            (Some(offset), Ok(word)) => *word = lock(&self.ioapic).read(offset).to_le_bytes(),
            _ => data.fill(0xff),
        }
    }

    pub(crate) fn write_mmio(&self, address: u64, data: &[u8]) {
        if let (Some(offset), Ok(word)) = (ioapic_offset(address), data.try_into()) {
            let message = lock(&self.ioapic).write(offset, u32::from_le_bytes(word));
            self.deliver(message);
        }
    }

    /// Handles the exits that are specific to x86, or says why the guest can't go on.
    pub(crate) fn handle_exit(
        &self,
        exit: VcpuExit<'_>,
        serial: &Serial,
        ram: &Ram,
    ) -> Result<(), Stop> {
        match exit {
            VcpuExit::IoIn(port, data) => Self::read_port(serial, port, data),
            VcpuExit::IoOut(FREE_BLOCK_PORT, &[a, b, c, d]) => {
                if let Some(pages) = freed_pages(u32::from_le_bytes([a, b, c, d])) {
                    ram.discard(&pages);
                }
            }
            VcpuExit::IoOut(port, data) => self.write_port(serial, port, data)?,
            VcpuExit::Shutdown => return Err(StopReason::TripleFault.into()),
            other => return Err(UnexpectedExit(format!("{other:?}")).into()),
        }
        Ok(())
    }

    fn read_port(serial: &Serial, port: u16, data: &mut [u8]) {
        data.fill_with(|| match port {
            SERIAL_PORT..=SERIAL_LAST_PORT => serial.read((port - SERIAL_PORT) as u8),
            // "Not busy", or Linux would wait for these two absent devices.
            KEYBOARD_COMMAND_PORT | RTC_DATA_PORT => 0,
            _ => 0xff,
        });
    }

    fn write_port(&self, serial: &Serial, port: u16, data: &[u8]) -> Result<(), StopReason> {
        match (port, data) {
            (SERIAL_PORT..=SERIAL_LAST_PORT, _) => {
                for &byte in data {
                    serial.write((port - SERIAL_PORT) as u8, byte);
                }
            }
            (KEYBOARD_COMMAND_PORT, [RESET_COMMAND]) => {
                return Err(match self.memory.read_obj(GuestAddress(REBOOT_MODE)) {
                    Ok(WARM_REBOOT) => StopReason::Panicked,
                    _ => StopReason::Rebooted,
                });
            }
            _ => {}
        }
        Ok(())
    }
}

/// The pages of the block that `word` names, unless it is larger than a huge page or not aligned.
fn freed_pages(word: u32) -> Option<Pages> {
    let frame = word >> ORDER_BITS;
    let count: u32 = 1 << (word % (1 << ORDER_BITS));
    let first = page_at(u64::from(frame) * PAGE as u64)?;
    (count as usize * PAGE <= HUGE_PAGE && frame.is_multiple_of(count))
        .then(|| first..first + count)
}

fn ioapic_offset(address: u64) -> Option<u64> {
    address
        .checked_sub(IOAPIC)
        .filter(|&offset| offset < ioapic::WINDOW_SIZE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_aligned_block_of_at_most_a_huge_page_is_freed() {
        let freed = |frame: u32, order: u32| freed_pages((frame << ORDER_BITS) | order);
        assert_eq!(freed(7, 0), Some(7..8));
        assert_eq!(freed(1024, 9), Some(1024..1536));
        assert_eq!(freed(1024, 10), None);
        assert_eq!(freed(6, 2), None);
        assert_eq!(freed((IOAPIC / PAGE as u64) as u32, 0), None);
    }
}
