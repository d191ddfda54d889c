//! Saves and restores one vCPU. KVM's calls affect each other, so their order matters.
#![expect(unsafe_code, reason = "KVM sizes the XSAVE area at run time")]

use std::io;

use kvm_bindings::{
    Xsave, kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_regs, kvm_sregs, kvm_vcpu_events,
    kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};
use spacelet_error::{During, Result};

use super::{HostCpu, msrs};
use crate::pages::PAGE;

/// The saved registers of one vCPU.
#[derive(Debug, Serialize, Deserialize)]
pub struct VcpuState {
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
                // First, since it accepts a pending INIT or SIPI, which changes the rest.
                mp_state: vcpu.get_mp_state()?,
                regs: vcpu.get_regs()?,
                sregs: vcpu.get_sregs()?,
                xsave: get_xsave(vcpu, host)?,
                xcrs: vcpu.get_xcrs()?,
                debug: vcpu.get_debug_regs()?,
                lapic: vcpu.get_lapic()?,
                msrs: msrs::read(vcpu, &host.saved_msrs)?,
                events: vcpu.get_vcpu_events()?,
            })
        };
        read().during("save a vCPU")
    }

    /// Readies a vCPU that has run for [`restore`](Self::restore). Call it for every vCPU first.
    pub(crate) fn prepare_rewind(&self, vcpu: &VcpuFd) -> Result<()> {
        // KVM flushes the TLB only if a control register changes, so this makes sure that one does.
        let sregs = kvm_sregs {
            cr3: self.sregs.cr3 ^ PAGE as u64,
            ..self.sregs
        };
        vcpu.set_sregs(&sregs).during("flush a vCPU's TLB")?;
        msrs::displace_tsc(vcpu, &self.msrs).during("reset a vCPU's TSC")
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
        msrs::write(vcpu, &self.msrs).during("restore a vCPU's MSRs")?;
        vcpu.set_vcpu_events(&self.events)
            .during("restore a vCPU's events")
    }
}

/// A zeroed area of the size that KVM reads and writes on this host.
fn xsave_area(host: &HostCpu) -> io::Result<Xsave> {
    let extra = host
        .offered
        .xsave_size
        .saturating_sub(size_of::<kvm_xsave>());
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
    for (target, word) in area.as_mut_slice().iter_mut().zip(extra) {
        *target = *word;
    }
    // SAFETY: as in `get_xsave`.
    Ok(unsafe { vcpu.set_xsave2(&area) }?)
}
