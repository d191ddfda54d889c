//! What the zygote receives from the supervisor, and every worker inherits.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::Resource;
use spacelet_error::{During, Result};
use spacelet_machine::memory::{Ram, WorkingSet, host_has_huge_pages, share_huge_pages};
use spacelet_machine::vm::DiskRate;
use spacelet_machine::{BootConfig, Hypervisor, Snapshot};

use super::{jail, sys};
use crate::link::Link;
use crate::messages::{Setup, Start};

/// Enough for a worker's own descriptors, and one for each vsock stream.
const DESCRIPTORS: u64 = 2048;

/// All that workers have in common.
pub(super) struct Seed {
    pub(super) hypervisor: Hypervisor,
    pub(super) root_disk: Arc<File>,
    pub(super) blank_disk: Arc<File>,
    pub(super) disk_size: u64,
    pub(super) control_port: u32,
    pub(super) network_port: u32,
    pub(super) disk_rate: DiskRate,
    pub(super) has_cgroups: bool,
    pub(super) guest: Guest,
    pub(super) working_sets: Vec<WorkingSet>,
    _highest_descriptor: OwnedFd,
}

pub(super) enum Guest {
    Boot(BootConfig),
    /// The mapping is private, and the zygote never touches it, so each fork gets a clean one.
    Restore(Box<Snapshot>, Ram),
}

impl Seed {
    /// The most that a worker can need to write to one file: its layer, or part of a snapshot.
    pub(super) fn largest_file(&self) -> u64 {
        self.disk_size.max(match &self.guest {
            Guest::Boot(config) => config.memory,
            Guest::Restore(snapshot, _) => snapshot.state().memory_size,
        })
    }

    pub(super) fn receive(supervisor: &Link) -> Result<Self> {
        const ACTION: &str = "receive the zygote's files";
        let (setup, files): (Setup, _) = supervisor
            .receive()
            .during(ACTION)?
            .ok_or(Errno::PIPE)
            .during(ACTION)?;
        let mut files = files.into_iter().map(File::from);
        let mut next = || files.next().ok_or(Errno::MFILE).during(ACTION);
        let (kvm, root_disk, blank_disk) = (next()?, next()?, next()?);
        let mut working_sets = Vec::new();
        let guest = match setup.start {
            Start::Boot {
                cmdline,
                cpus,
                memory,
            } => {
                let mut config = BootConfig::new(next()?)
                    .cmdline(cmdline)
                    .cpus(cpus)
                    .memory(memory);
                config.initrd = next().ok();
                Guest::Boot(config)
            }
            Start::Restore(hints) => {
                working_sets = hints.working_sets;
                let snapshot = Snapshot::load(|_| next())?;
                let memory = snapshot.map()?;
                if hints.huge_pages {
                    share_huge_pages(&memory, &mut working_sets).during("make huge pages")?;
                    if host_has_huge_pages() {
                        (working_sets.iter_mut()).for_each(|set| set.set_dense_apart(&memory));
                    }
                }
                Guest::Restore(Box::new(snapshot), memory)
            }
        };
        Ok(Self {
            _highest_descriptor: grow_descriptor_table(&root_disk).during("reserve descriptors")?,
            hypervisor: Hypervisor::inherit(sys::adopt_kvm(kvm.into()), setup.cpu),
            disk_size: blank_disk
                .metadata()
                .during("read the writable disk")?
                .len(),
            root_disk: root_disk.into(),
            blank_disk: blank_disk.into(),
            control_port: setup.control_port,
            network_port: setup.network_port,
            disk_rate: setup.disk_rate,
            has_cgroups: setup.has_cgroups,
            guest,
            working_sets,
        })
    }
}

/// Growing the table stalls a process with threads for tens of milliseconds. A fork's table
/// reaches its highest open descriptor, so with this one open no worker has to.
fn grow_descriptor_table(any: &File) -> rustix::io::Result<OwnedFd> {
    let count = jail::limit(Resource::Nofile, DESCRIPTORS)?;
    fcntl_dupfd_cloexec(any, count as i32 - 1)
}
