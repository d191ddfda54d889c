//! The model-specific registers that a snapshot holds.

use std::io;

use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::VcpuFd;
use spacelet_error::{During, Result};

const TSC: u32 = 0x10;
const SPEC_CTRL: u32 = 0x48;
const TSX_CTRL: u32 = 0x122;
const MISC_ENABLE: u32 = 0x1a0;
const MTRR_DEFAULT: u32 = 0x2ff;
const TSC_DEADLINE: u32 = 0x6e0;

/// The MSRs behind the features that [`cpuid`](super::cpuid) offers, in the order of restoring.
const GUEST_MSRS: [u32; 22] = [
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
    SPEC_CTRL,
    TSX_CTRL,
    0x140, // MISC_FEATURES_ENABLES
    0x277, // PAT
    MISC_ENABLE,
    MTRR_DEFAULT,
    TSC,
    0x3b,        // TSC_ADJUST
    0x4b56_4d01, // kvm-clock's page
    0x4b56_4d04, // the paravirtual EOI flag
    TSC_DEADLINE,
];

/// Guests write these, but KVM never lists the MTRRs, and Linux 6.1 doesn't list `TSX_CTRL`.
const NEEDED_THOUGH_UNLISTED: [u32; 2] = [MTRR_DEFAULT, TSX_CTRL];

/// Chooses the MSRs to save, given `KVM_GET_MSR_INDEX_LIST`. KVM lets some others be read, and then
/// refuses to have them written.
pub(super) fn to_save(listed: &[u32]) -> Vec<u32> {
    let is_saved = |index: &u32| listed.contains(index) || NEEDED_THOUGH_UNLISTED.contains(index);
    GUEST_MSRS.into_iter().filter(is_saved).collect()
}

/// Sets the MSRs that firmware would have set.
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
    write(vcpu, &msrs).during("set a vCPU's MSRs")
}

/// Sets the TSC far from its value in `saved`. KVM takes a write within a second of the running
/// TSC for a request to synchronize vCPUs, and would ignore the saved value.
pub(super) fn displace_tsc(vcpu: &VcpuFd, saved: &[(u32, u64)]) -> io::Result<()> {
    const DISTANCE: u64 = 1 << 60;
    let tsc = saved.iter().filter(|(index, _)| *index == TSC);
    write(
        vcpu,
        &Vec::from_iter(tsc.map(|&(index, value)| (index, value ^ DISTANCE))),
    )
}

pub(super) fn read(vcpu: &VcpuFd, indexes: &[u32]) -> io::Result<Vec<(u32, u64)>> {
    let mut values = Vec::new();
    // One at a time, since KVM stops at the first that this CPU lacks.
    for &index in indexes {
        let mut list = to_list(&[(index, 0)])?;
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
    let tsc = values.iter().find(|(index, _)| *index == TSC);
    let now = tsc.map_or(1, |&(_, value)| value);
    if let Some((_, deadline)) = values.iter_mut().find(|msr| **msr == (TSC_DEADLINE, 0)) {
        *deadline = now;
    }
}

pub(super) fn write(vcpu: &VcpuFd, values: &[(u32, u64)]) -> io::Result<()> {
    write_with(values, |values| Ok(vcpu.set_msrs(&to_list(values)?)?))
}

/// `set` stops at the first value that it refuses, and returns how many it wrote.
fn write_with(
    mut values: &[(u32, u64)],
    mut set: impl FnMut(&[(u32, u64)]) -> io::Result<usize>,
) -> io::Result<()> {
    loop {
        let written = set(values)?;
        let Some(&(index, value)) = values.get(written) else {
            return Ok(());
        };
        // Another CPU or microcode may lack the MSR. At zero the guest made no use of it, and
        // `TSX_CTRL` only turns off what a CPU without it doesn't offer.
        if value != 0 && index != TSX_CTRL {
            return Err(io::Error::other(format!(
                "KVM refused {value:#x} in MSR {index:#x}"
            )));
        }
        values = &values[written + 1..];
    }
}

fn to_list(values: &[(u32, u64)]) -> io::Result<Msrs> {
    let entries = values.iter().map(|&(index, data)| kvm_msr_entry {
        index,
        data,
        reserved: 0,
    });
    Msrs::from_entries(&Vec::from_iter(entries)).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_and_needed_msrs_are_saved() {
        const UNUSED_BY_GUESTS: u32 = 0xc1;
        assert_eq!(
            to_save(&[TSC_DEADLINE, UNUSED_BY_GUESTS, TSC]),
            [TSX_CTRL, MTRR_DEFAULT, TSC, TSC_DEADLINE]
        );
        assert!(to_save(&[SPEC_CTRL]).contains(&SPEC_CTRL));
    }

    #[test]
    fn a_refused_msr_fails_a_restore_only_if_the_guest_used_it() {
        let write_without_speculation_msrs = |values: &[(u32, u64)]| {
            let mut written = Vec::new();
            let result = write_with(values, |values| {
                let is_known = |msr: &&(u32, u64)| ![SPEC_CTRL, TSX_CTRL].contains(&msr.0);
                let count = values.iter().take_while(is_known).count();
                written.extend_from_slice(&values[..count]);
                Ok(count)
            });
            result.map(|()| written).map_err(|error| error.to_string())
        };
        let unused = [(MISC_ENABLE, 1), (SPEC_CTRL, 0), (TSX_CTRL, 3), (TSC, 700)];
        assert_eq!(
            write_without_speculation_msrs(&unused),
            Ok(vec![(MISC_ENABLE, 1), (TSC, 700)])
        );
        assert_eq!(
            write_without_speculation_msrs(&[(SPEC_CTRL, 4)]),
            Err("KVM refused 0x4 in MSR 0x48".into())
        );
    }

    #[test]
    fn an_expired_deadline_is_rearmed_and_a_live_one_kept() {
        for (saved, restored) in [(0, 700), (900, 900)] {
            let mut values = [(TSC, 700), (TSC_DEADLINE, saved)];
            rearm_expired_deadline(&mut values);
            assert_eq!(values, [(TSC, 700), (TSC_DEADLINE, restored)]);
        }
    }
}
