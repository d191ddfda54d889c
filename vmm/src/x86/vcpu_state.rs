//! Saves and restores one vCPU. KVM's calls affect each other, so their order matters.
#![expect(unsafe_code, reason = "KVM sizes the XSAVE area at run time")]

use std::io;

use kvm_bindings::{
    Msrs, Xsave, kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_regs, kvm_sregs,
    kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};

use super::HostCpu;
use crate::error::{During, Result};

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
const MISC_ENABLE: u32 = 0x1a0;
const MTRR_DEFAULT: u32 = 0x2ff;

/// The MSRs behind the features that [`cpuid`](super::cpuid) offers, in the order of restoring.
const SAVED_MSRS: [u32; 22] = [
    0x174,       // SYSENTER_CS
    0x175,       // SYSENTER_ESP
    0x176,       // SYSENTER_EIP
    0xc000_0081, // STAR
    0xc000_0082, // LSTAR
    0xc000_0083, // CSTAR
    0xc000_0084, // SYSCALL_MASK
    0xc000_0102, // KERNEL_GS_BASE
    0xc000_0103, // TSC_AUX
    0xc001_0015, // AMD's HWCR
    0xc001_011f, // AMD's VIRT_SPEC_CTRL
    0x48,        // SPEC_CTRL
    0x122,       // TSX_CTRL
    0x140,       // MISC_FEATURES_ENABLES
    0x277,       // PAT
    MISC_ENABLE,
    MTRR_DEFAULT,
    TSC,
    0x3b,        // TSC_ADJUST
    0x4b56_4d01, // kvm-clock's page
    0x4b56_4d04, // the paravirtual EOI flag
    TSC_DEADLINE,
];

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct VcpuState {
    mp_state: kvm_mp_state,
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: Vec<u32>,
    xcrs: kvm_xcrs,
    debug: kvm_debugregs,
    lapic: kvm_lapic_state,
    msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

impl VcpuState {
    /// `vcpu` must have finished its last instruction, by a `KVM_RUN` with `immediate_exit`.
    pub(crate) fn save(vcpu: &VcpuFd, host: &HostCpu) -> Result<Self> {
        let read = || -> io::Result<Self> {
            Ok(Self {
                // First, since it takes in a pending INIT or SIPI, which changes the rest.
                mp_state: vcpu.get_mp_state()?,
                regs: vcpu.get_regs()?,
                sregs: vcpu.get_sregs()?,
                xsave: get_xsave(vcpu, host)?,
                xcrs: vcpu.get_xcrs()?,
                debug: vcpu.get_debug_regs()?,
                lapic: vcpu.get_lapic()?,
                msrs: get_msrs(vcpu)?,
                events: vcpu.get_vcpu_events()?,
            })
        };
        read().during("save a vCPU")
    }

    pub(crate) fn restore(&self, vcpu: &VcpuFd, host: &HostCpu) -> Result<()> {
        vcpu.set_mp_state(self.mp_state)
            .during("restore a vCPU's run state")?;
        // Before the events, since it clears a pending exception.
        vcpu.set_regs(&self.regs)
            .during("restore a vCPU's registers")?;
        // Holds the APIC's mode, on which the LAPIC depends, as the deadline MSR does on the LAPIC.
        vcpu.set_sregs(&self.sregs)
            .during("restore a vCPU's segments")?;
        set_xsave(vcpu, host, &self.xsave).during("restore a vCPU's XSAVE area")?;
        vcpu.set_xcrs(&self.xcrs).during("restore a vCPU's XCRs")?;
        vcpu.set_debug_regs(&self.debug)
            .during("restore a vCPU's debug registers")?;
        vcpu.set_lapic(&self.lapic)
            .during("restore a vCPU's local APIC")?;
        set_msrs(vcpu, &self.msrs).during("restore a vCPU's MSRs")?;
        vcpu.set_vcpu_events(&self.events)
            .during("restore a vCPU's events")
    }
}

/// Sets what firmware would have.
pub(super) fn set_firmware_msrs(vcpu: &VcpuFd) -> Result<()> {
    const FAST_STRINGS: u64 = 1;
    const ENABLED_WRITE_BACK: u64 = 0x806;
    // Before Linux 6.7, KVM ignores a restored TSC that is within a second of zero.
    const TSC_START: u64 = 1 << 36;
    let msrs = [
        (MISC_ENABLE, FAST_STRINGS),
        (MTRR_DEFAULT, ENABLED_WRITE_BACK),
        (TSC, TSC_START),
    ];
    set_msrs(vcpu, &msrs).during("set a vCPU's MSRs")
}

fn msr_list(values: &[(u32, u64)]) -> io::Result<Msrs> {
    let entries = values.iter().map(|&(index, data)| kvm_msr_entry {
        index,
        data,
        reserved: 0,
    });
    Msrs::from_entries(&Vec::from_iter(entries)).map_err(io::Error::other)
}

fn get_msrs(vcpu: &VcpuFd) -> io::Result<Vec<(u32, u64)>> {
    let mut values = Vec::new();
    // One at a time, since KVM stops at the first that this CPU lacks.
    for index in SAVED_MSRS {
        let mut list = msr_list(&[(index, 0)])?;
        if vcpu.get_msrs(&mut list)? == 1 {
            values.push((index, list.as_slice()[0].data));
        }
    }
    rearm_expired_deadline(&mut values);
    Ok(values)
}

/// A timer that expired while the vCPU was stopped reads as zero, yet its interrupt is in no
/// saved state. Firing once more is harmless; never firing stops the guest's timers for good.
fn rearm_expired_deadline(values: &mut [(u32, u64)]) {
    let now = values
        .iter()
        .find(|(index, _)| *index == TSC)
        .map_or(1, |msr| msr.1);
    if let Some(expired) = values.iter_mut().find(|msr| **msr == (TSC_DEADLINE, 0)) {
        expired.1 = now;
    }
}

fn set_msrs(vcpu: &VcpuFd, values: &[(u32, u64)]) -> io::Result<()> {
    match values.get(vcpu.set_msrs(&msr_list(values)?)?) {
        Some((index, value)) => Err(io::Error::other(format!(
            "KVM refused {value:#x} in MSR {index:#x}"
        ))),
        None => Ok(()),
    }
}

/// A zeroed area of the size that KVM reads and writes on this host.
fn xsave_area(host: &HostCpu) -> io::Result<Xsave> {
    let extra = host.xsave_size.saturating_sub(size_of::<kvm_xsave>());
    Xsave::new(extra.div_ceil(size_of::<u32>())).map_err(io::Error::other)
}

fn get_xsave(vcpu: &VcpuFd, host: &HostCpu) -> io::Result<Vec<u32>> {
    let mut area = xsave_area(host)?;
    // SAFETY: the area is as large as KVM_CAP_XSAVE2 says, and the guest can't enable more.
    unsafe { vcpu.get_xsave2(&mut area) }?;
    Ok([&area.as_fam_struct_ref().xsave.region, area.as_slice()].concat())
}

fn set_xsave(vcpu: &VcpuFd, host: &HostCpu, words: &[u32]) -> io::Result<()> {
    let mut area = xsave_area(host)?;
    let (region, extra) = words
        .split_first_chunk()
        .ok_or(io::ErrorKind::InvalidData)?;
    // SAFETY: the length field is left alone.
    unsafe { area.as_mut_fam_struct() }.xsave.region = *region;
    area.as_mut_slice()
        .iter_mut()
        .zip(extra)
        .for_each(|(to, from)| *to = *from);
    // SAFETY: as in `get_xsave`.
    Ok(unsafe { vcpu.set_xsave2(&area) }?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expired_deadline_is_rearmed_and_a_live_one_kept() {
        for (saved, restored) in [(0, 700), (900, 900)] {
            let mut values = [(TSC, 700), (TSC_DEADLINE, saved)];
            rearm_expired_deadline(&mut values);
            assert_eq!(values, [(TSC, 700), (TSC_DEADLINE, restored)]);
        }
    }
}
