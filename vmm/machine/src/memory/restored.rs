//! The memory of a restored guest: which parts are copied ahead, and where its new pages go.

use std::fs::File;
use std::io;

use kvm_ioctls::VcpuFd;
use rustix::mm::Advice;

use super::huge_page::pages_in;
use super::private_huge::growth_pages;
use super::ram::Ram;
use super::working_set::WorkingSet;
use super::zero_fill::ZeroFillFile;
use crate::pages::{Pages, difference, union};

/// What has been laid over a guest's private mapping of its snapshot.
#[derive(Debug, Default)]
pub struct RestoredMemory {
    pub(crate) zero_fill: ZeroFillFile,
    /// The working sets that have been applied.
    applied: WorkingSet,
}

impl RestoredMemory {
    /// Copies the huge regions of `set`, whose other pages the caller applies later. The empty
    /// `zero_fill` takes most writes to the `zero_runs`. No guest may be using `ram` yet.
    pub fn prepare(
        ram: &Ram,
        zero_runs: &[Pages],
        set: &WorkingSet,
        zero_fill: File,
    ) -> io::Result<Self> {
        set.copy_huge_regions(ram)?;
        let copied = pages_of_regions(&set.huge_regions);
        let growth = difference(&growth_pages(zero_runs), &copied);
        for run in &growth {
            ram.map_zeros(run)?;
            // A host without huge pages refuses this.
            let _ = ram.advise(run, Advice::LinuxHugepage);
        }
        Ok(Self {
            zero_fill: ZeroFillFile::map(ram, zero_runs, &[copied, growth].concat(), zero_fill)?,
            applied: set.clone(),
        })
    }

    /// Copies and maps what `set` adds to the earlier sets. The guest must be paused.
    pub(crate) fn prefault(
        &mut self,
        set: &WorkingSet,
        ram: &Ram,
        vcpu: &VcpuFd,
    ) -> io::Result<()> {
        let mut added = set.without(&self.applied);
        let in_file = self.zero_fill.mapped();
        added
            .huge_regions
            .retain(|&region| !in_file.overlaps(&pages_in(region)));
        self.applied.add(&added);
        added.copy_huge_regions(ram)?;
        added.copy_written(ram);
        added.map_touched(vcpu);
        Ok(())
    }

    /// The pages at which a copy has taken the place of the snapshot's mapping.
    pub(super) fn copied_regions(&self) -> Vec<Pages> {
        pages_of_regions(&self.applied.huge_regions)
    }
}

fn pages_of_regions(regions: &[u32]) -> Vec<Pages> {
    union(regions.iter().copied().map(pages_in).collect())
}
