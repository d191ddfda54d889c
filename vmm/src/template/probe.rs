//! A template whose guest is a few instructions, for timing restores on a KVM that can't run Linux.

use std::path::Path;
use std::time::Instant;

use spacelet_error::Result;
use spacelet_machine::arch::probe;
use spacelet_machine::memory::memory_file;
use spacelet_machine::snapshot::SnapshotFiles;
use spacelet_machine::{BootConfig, Hypervisor};
use spacelet_worker::messages::{Preparation, RestoreOptions};
use spacelet_worker::supervisor::Zygote;

use super::{Template, TemplateBuilder};
use crate::embedded::ZYGOTE;

impl TemplateBuilder {
    /// Opens a template of this size and with the usual devices, but whose guest is a few
    /// instructions. Its sandboxes run no programs, and only have
    /// [timings](crate::Sandbox::timings). Its snapshot goes in the empty folder `folder`.
    pub fn open_probe(&self, folder: &Path) -> Result<Template> {
        let hypervisor = Hypervisor::open()?;
        let inputs = self.inputs()?;
        let config = BootConfig::new(memory_file(&probe::elf(probe::RESTORE_TIMING))?)
            .cpus(self.size.cpus)
            .memory(self.size.memory);
        let zygote = Zygote::booting(ZYGOTE, &hypervisor, &inputs.disks, &config, &inputs.jail)?;
        let (worker, _control, _connections) = zygote.spawn(&[], Preparation::Nothing)?;
        worker.time_to_first_exit(Instant::now())?;
        worker.save(&SnapshotFiles::create(folder, 1)?)?;
        inputs.uncached_template(&hypervisor, folder, RestoreOptions::default())
    }
}
