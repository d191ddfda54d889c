//! Maps the pages that a guest is about to touch in batches. Left to the guest, each would cost a
//! VM exit and a fault in the host, and two of each if it is read before it is written.

use std::io;

use kvm_ioctls::VcpuFd;
use rustix::mm::Advice;

use super::Vm;
use super::memory::{Ram, union};
use super::page_map::{PageMap, Touch};
use crate::wire::WorkingSet;
use crate::x86::{self, guest_spans};

impl WorkingSet {
    /// Makes this process's own copies of the written pages.
    pub(crate) fn copy_written(&self, ram: &Ram) {
        for pages in &self.written {
            let _ = ram.advise(pages, Advice::LinuxPopulateWrite);
        }
    }

    /// Enters the pages in the nested page tables, if this KVM can.
    pub(crate) fn map_touched(&self, vcpu: &VcpuFd) {
        let mut spans = self.touched.iter().flat_map(guest_spans);
        let _ = spans.try_for_each(|(address, length)| x86::prefault(vcpu, address, length));
    }

    /// Gives each page a mapping of its own. The kernel then can't map its neighbours along with
    /// it, so that [`Vm::working_set`] finds no more than the guest touched.
    pub(crate) fn isolate(&self, ram: &Ram) {
        for page in self.touched.iter().flat_map(|run| run.clone().step_by(2)) {
            let _ = ram.advise(&(page..page + 1), Advice::LinuxDontDump);
        }
    }
}

impl Vm {
    /// What has been touched since the restore.
    pub(crate) fn working_set(&self, map: &PageMap) -> io::Result<WorkingSet> {
        let ram = self.shared.bus.platform.ram();
        let mut written = map.find(ram, Touch::Written)?;
        let mut touched = union([map.find(ram, Touch::Read)?, written.clone()].concat());
        written.truncate(WorkingSet::MOST_RUNS);
        touched.truncate(WorkingSet::MOST_RUNS);
        Ok(WorkingSet {
            written,
            touched,
            ..WorkingSet::default()
        })
    }
}
