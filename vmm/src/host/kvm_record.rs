//! Remembers that KVM has passed its check, so that a short-lived process needs no VM but its
//! sandbox's. Creating a VM takes global locks, and ending one waits for RCU grace periods.

use std::fs;
use std::os::unix::fs::MetadataExt;

use spacelet_error::Result;
use spacelet_store::write_atomically;

use crate::{Home, Hypervisor};

/// One line: the [stamp](kvm_stamp), a space, and the TSC's rate in kHz. It is only a hint.
const FILE: &str = "kvm-check";

/// Opens KVM and [checks](Hypervisor::check) it, unless `home` records that it has passed since this
/// machine started. In that case no VM is created, so KVM is not kept switched on: a process that
/// starts many sandboxes should use [`Hypervisor::open`].
pub fn checked_hypervisor(home: &Home) -> Result<Hypervisor> {
    let path = home.folder().join(FILE);
    let stamp = kvm_stamp();
    let record = fs::read_to_string(&path).unwrap_or_default();
    if let Some(tsc_khz) = stamp.as_ref().and_then(|stamp| tsc_khz(&record, stamp)) {
        return Hypervisor::open_with_tsc_rate(tsc_khz);
    }
    let hypervisor = Hypervisor::open()?;
    hypervisor.check()?;
    if let Some(stamp) = stamp {
        let record = format!("{stamp} {}\n", hypervisor.tsc_khz());
        let _ = write_atomically(&path, record.as_bytes());
    }
    Ok(hypervisor)
}

/// Changes when the machine restarts, and when KVM's modules are loaded again.
fn kvm_stamp() -> Option<String> {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let device = fs::metadata("/sys/class/misc/kvm").ok()?;
    Some(format!("{} {}", boot_id.trim(), device.ino()))
}

fn tsc_khz(record: &str, stamp: &str) -> Option<u32> {
    let (recorded_stamp, rate) = record.strip_suffix('\n')?.rsplit_once(' ')?;
    let rate = rate.parse().ok()?;
    (recorded_stamp == stamp && rate > 0).then_some(rate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_record_with_the_same_stamp_counts() {
        assert_eq!(tsc_khz("boot 7 2600000\n", "boot 7"), Some(2_600_000));
        for record in [
            "",
            "boot 8 2600000\n",
            "boot 7 26",
            "boot 7 0\n",
            "boot 7\n",
        ] {
            assert_eq!(tsc_khz(record, "boot 7"), None, "{record:?}");
        }
    }
}
