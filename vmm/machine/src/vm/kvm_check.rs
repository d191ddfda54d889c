//! Checks that the host's KVM can run Linux.

use std::io;
use std::time::Duration;

use spacelet_error::{During, Error, Result, StopReason};

use super::bus::UNEXPECTED_EXIT;
use super::{Attachments, Vm};
use crate::arch::probe;
use crate::config::{BootConfig, MIB};
use crate::hypervisor::Hypervisor;
use crate::memory::memory_file;

const PROBE_PATIENCE: Duration = Duration::from_secs(60);

impl Hypervisor {
    /// Runs a few guest instructions, to see whether this KVM can run Linux. Some, made in
    /// software for machines without hardware virtualization, open well but can't.
    pub fn check(&self) -> Result<()> {
        let config = BootConfig::new(memory_file(&probe::elf(probe::ABILITY))?).memory(2 * MIB);
        let vm = Vm::boot(self, &config, Attachments::new())?;
        let how = match vm.wait_timeout(PROBE_PATIENCE) {
            Some(StopReason::Rebooted) => return Ok(()),
            Some(StopReason::HostFailure(how)) if how.starts_with(UNEXPECTED_EXIT) => how,
            Some(reason @ StopReason::TripleFault) => reason.to_string(),
            // The rest say nothing of KVM, so they are no ground for falling back to a weaker boundary.
            Some(reason) => return Err(io::Error::other(reason)).during("run a trial guest"),
            None => return Err(io::ErrorKind::TimedOut).during("run a trial guest"),
        };
        let why = format!("this machine's KVM cannot run Linux ({how})");
        Err(Error::kvm_unusable(why))
    }
}
