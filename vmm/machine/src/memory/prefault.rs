//! Maps the pages that a guest is about to touch in batches. Left to the guest, each would cost a
//! VM exit and a fault in the host, and two of each if it is read before it is written.

use kvm_ioctls::VcpuFd;
use rustix::mm::Advice;

use super::ram::Ram;
use super::working_set::WorkingSet;
use crate::arch::{self, guest_ranges};

impl WorkingSet {
    /// Makes this process's own copies of the written pages.
    pub fn copy_written(&self, ram: &Ram) {
        for pages in &self.written {
            let _ = ram.advise(pages, Advice::LinuxPopulateWrite);
        }
    }

    /// Enters the pages in the nested page tables, if this KVM can.
    pub fn map_touched(&self, vcpu: &VcpuFd) {
        let _ = self
            .touched
            .iter()
            .flat_map(guest_ranges)
            .try_for_each(|(address, length)| arch::prefault(vcpu, address, length));
    }

    /// Gives each page a mapping of its own. The kernel then can't map neighbouring pages on a
    /// fault, so [`Vm::working_set`](crate::Vm::working_set) finds no more than the guest touched.
    pub fn isolate(&self, ram: &Ram) {
        for page in self.touched.iter().flat_map(|run| run.clone().step_by(2)) {
            let _ = ram.advise(&(page..page + 1), Advice::LinuxDontDump);
        }
    }
}
