//! Checks that the host's KVM can run Linux.

use std::io;
use std::time::Duration;

use spacelet_error::{During, Error, Result, StopReason};

use super::{Attachments, Vm};
use crate::arch::probe;
use crate::config::{BootConfig, MIB};
use crate::hypervisor::Hypervisor;
use crate::memory::memory_file;
use crate::stop::Stop;

const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

impl Hypervisor {
    /// Runs a few guest instructions, to see whether this KVM can run Linux. A KVM that is
    /// implemented in software, for machines without hardware virtualization, may open but can't.
    pub fn check(&self) -> Result<()> {
        let config = BootConfig::new(memory_file(&probe::elf(probe::KVM_CHECK))?).memory(2 * MIB);
        let vm = Vm::boot(self, &config, Attachments::new())?;
        let stop = vm.shared.wait_for_stop(PROBE_TIMEOUT);
        let cause = match stop
            .ok_or(io::ErrorKind::TimedOut)
            .during("run a trial guest")?
        {
            Stop {
                unexpected_exit: Some(exit),
                ..
            } => exit.to_string(),
            Stop { reason, .. } => match reason {
                StopReason::Rebooted => return Ok(()),
                StopReason::TripleFault => reason.to_string(),
                // These say nothing about KVM, so they don't justify a fallback to weaker isolation.
                _ => return Err(io::Error::other(reason)).during("run a trial guest"),
            },
        };
        Err(Error::kvm_unusable(format!(
            "this machine's KVM cannot run Linux ({cause})"
        )))
    }
}
