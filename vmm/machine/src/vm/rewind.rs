//! Puts a restored guest back in the state that it started from, in the same VM.

use spacelet_error::{During, Error, Result, lock};

use super::Vm;
use crate::memory::{MemoryBaseline, RestoredMemory};
use crate::snapshot::State;

impl Vm {
    /// Puts back the guest's memory, vCPUs, devices and disk, and leaves it paused. Its vsock
    /// streams are closed, and those of `state` reattached. After an error the guest can't go on.
    ///
    /// The guest must never have been captured. KVM must use nested paging, since shadow page
    /// tables would not follow the changes to the guest's own.
    pub fn rewind(
        &self,
        state: &State,
        baseline: &MemoryBaseline,
        memory: &RestoredMemory,
    ) -> Result<()> {
        let mut execution = lock(&self.execution);
        self.pause_locked(&mut execution)?;
        let bus = &self.shared.bus;
        baseline
            .restore(&bus.ram, memory)
            .during("rewind the guest's memory")?;
        let vcpus = || execution.paused.iter().zip(&state.vcpus);
        vcpus().try_for_each(|(vcpu, saved)| saved.prepare_rewind(vcpu))?;
        vcpus().try_for_each(|(vcpu, saved)| saved.restore(vcpu, self.hypervisor.cpu()))?;
        bus.platform.restore(&state.platform)?;
        bus.rewind(state)
            .map_err(|fault| Error::invalid("a device", format!("can't be rewound: {fault}")))
    }
}
