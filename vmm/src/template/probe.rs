//! A template whose guest is a few instructions, for timing restores on a KVM that can't run Linux.

use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use spacelet_error::Result;
use spacelet_machine::arch::probe;
use spacelet_machine::memory::{WorkingSet, memory_file};
use spacelet_machine::snapshot::SnapshotFiles;
use spacelet_machine::{BootConfig, Hypervisor};
use spacelet_worker::messages::{Preparation, RestoreOptions};
use spacelet_worker::supervisor::Zygote;

use super::{Template, TemplateBuilder};
use crate::embedded::ZYGOTE;
use crate::sandbox::working_sets::Workload;

impl TemplateBuilder {
    /// Opens a template of this size and with the usual devices, but whose guest is a few
    /// instructions. Its sandboxes run no programs, and only have
    /// [timings](crate::Sandbox::timings). Its snapshot goes in the empty folder `folder`.
    pub fn open_probe(&self, folder: &Path) -> Result<Template> {
        self.open_probe_with(folder, probe::RESTORE_TIMING, RestoreOptions::default())
    }

    /// As [`open_probe`](Self::open_probe), but each guest writes 380 pages and reads 400, which
    /// are prefaulted as a program's are. It then reboots, which fails the sandbox's first call.
    pub fn open_probe_with_working_set(&self, folder: &Path) -> Result<Template> {
        let single_pages = |pages: Range<u32>| {
            let numbers = pages.step_by(probe::PAGE_STRIDE as usize);
            Vec::from_iter(numbers.map(|page| page..page + 1))
        };
        let set = WorkingSet {
            written: single_pages(probe::WRITTEN_PAGES),
            touched: single_pages(probe::WRITTEN_PAGES.start..probe::READ_PAGES.end),
            ..WorkingSet::default()
        };
        let options = RestoreOptions {
            working_sets: vec![set; Workload::COUNT],
            huge_pages: true,
        };
        self.open_probe_with(folder, &probe::with_working_set(), options)
    }

    fn open_probe_with(
        &self,
        folder: &Path,
        code: &[u8],
        options: RestoreOptions,
    ) -> Result<Template> {
        let hypervisor = Hypervisor::open()?;
        let inputs = self.inputs()?;
        let config = BootConfig::new(memory_file(&probe::elf(code))?)
            .cpus(self.size.cpus)
            .memory(self.size.memory);
        let zygote = Zygote::booting(ZYGOTE, &hypervisor, &inputs.disks, &config, &inputs.jail)?;
        let (worker, _control, _connections) = zygote.spawn(&[], Preparation::Nothing)?;
        worker.time_to_first_exit(Instant::now())?;
        worker.save(&SnapshotFiles::create(folder, 1)?)?;
        inputs.uncached_template(&hypervisor, folder, options)
    }
}
