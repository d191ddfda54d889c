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

use crate::confine::set_limit;
use crate::ipc::{MessageSocket, read_value, receive};
use crate::messages::{GuestSource, RestoreOptions, SetupRequest};
use crate::sys;

/// Enough for a worker's own descriptors, and one for each vsock stream.
const MAX_DESCRIPTORS: u64 = 2048;
const RECEIVE_ACTION: &str = "receive the zygote's files";

/// All that a zygote's workers have in common.
pub(super) struct WorkerConfig {
    pub(super) hypervisor: Hypervisor,
    pub(super) root_disk: Arc<File>,
    pub(super) top_disk: Option<Arc<File>>,
    pub(super) blank_disk: Arc<File>,
    pub(super) disk_size: u64,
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

impl Guest {
    /// The memory beneath the layers of `copy`.
    pub(super) fn base_memory(&self, copy: &Snapshot) -> Result<Ram> {
        match self {
            // Such a zygote gets only copies of its own guest, so it has their base memory.
            Self::Restore(_, ram) => Ok(ram.clone()),
            Self::Boot(_) => copy.map(),
        }
    }

    /// As [`base_memory`](Self::base_memory), in a new mapping.
    pub(super) fn map_base_memory(&self, copy: &Snapshot) -> Result<Ram> {
        match self {
            Self::Restore(snapshot, _) => snapshot.map(),
            Self::Boot(_) => copy.map(),
        }
    }
}

impl WorkerConfig {
    /// The most that a worker can need to write to one file: its layer, or part of a snapshot.
    pub(super) fn max_file_size(&self) -> u64 {
        self.disk_size.max(match &self.guest {
            Guest::Boot(config) => config.memory,
            Guest::Restore(snapshot, _) => snapshot.state().memory_size,
        })
    }

    pub(super) fn receive(supervisor: &MessageSocket) -> Result<Self> {
        let setup: SetupRequest = receive(&supervisor.0)
            .during(RECEIVE_ACTION)?
            .ok_or(Errno::PIPE)
            .during(RECEIVE_ACTION)?;
        let (guest, working_sets) = load_guest(setup.guest)?;
        Ok(Self {
            _highest_descriptor: grow_descriptor_table(&setup.root_disk)
                .during("reserve descriptors")?,
            hypervisor: Hypervisor::from_parts(sys::adopt_kvm(setup.kvm.into()), setup.cpu),
            disk_size: setup
                .blank_disk
                .metadata()
                .during("read the writable disk")?
                .len(),
            root_disk: setup.root_disk.into(),
            top_disk: setup.top_disk.map(Arc::new),
            blank_disk: setup.blank_disk.into(),
            disk_rate: setup.disk_rate,
            has_cgroups: setup.has_cgroups,
            guest,
            working_sets,
        })
    }
}

fn load_guest(source: GuestSource) -> Result<(Guest, Vec<WorkingSet>)> {
    match source {
        GuestSource::Boot {
            kernel,
            initrd,
            cmdline,
            cpus,
            memory,
        } => {
            let mut config = BootConfig::new(kernel)
                .cmdline(cmdline)
                .cpus(cpus)
                .memory(memory);
            config.initrd = initrd;
            Ok((Guest::Boot(config), Vec::new()))
        }
        GuestSource::Restore {
            state,
            memory,
            disk_layers,
            options,
        } => {
            let mut options: RestoreOptions = read_value(&options).during(RECEIVE_ACTION)?;
            let mut files = [state, memory].into_iter().chain(disk_layers);
            let snapshot =
                Snapshot::load(|_| files.next().ok_or(Errno::NOENT).during(RECEIVE_ACTION))?;
            let ram = snapshot.map()?;
            if options.huge_pages {
                share_huge_pages(&ram, &mut options.working_sets).during("make huge pages")?;
            }
            if host_has_huge_pages() {
                for set in &mut options.working_sets {
                    set.choose_huge_regions(&ram, &snapshot.state().zero_runs);
                }
            }
            Ok((
                Guest::Restore(Box::new(snapshot), ram),
                options.working_sets,
            ))
        }
    }
}

/// Growing the descriptor table stalls a process with threads for tens of milliseconds. A fork's
/// table reaches its highest open descriptor, so while the result is open no worker has to grow it.
fn grow_descriptor_table(any_file: &File) -> rustix::io::Result<OwnedFd> {
    let count = set_limit(Resource::Nofile, MAX_DESCRIPTORS)?;
    fcntl_dupfd_cloexec(any_file, count as i32 - 1)
}
