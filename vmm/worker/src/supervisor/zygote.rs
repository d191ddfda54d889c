//! Starts a zygote, and starts it again if it has died.

use std::fs::File;
use std::io;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use spacelet_error::{During, Error, Result, lock};
use spacelet_machine::memory::memory_file;
use spacelet_machine::vm::DiskRate;
use spacelet_machine::{BootConfig, Hypervisor};
use tracing::debug;

use super::cgroup::Cgroups;
use super::disks::Disks;
use super::jail::Jail;
use super::process::ZygoteProcess;
use crate::ipc::write_value;
use crate::messages::{GuestSource, RestoreOptions, SetupRequest, SpawnRequest};

const START_ACTION: &str = "start the zygote process";

/// A running zygote. Each constructor takes the bytes of a static `spacelet-zygote` as `program`.
/// Dropping it ends the zygote and all its workers, and waits for that.
#[derive(Debug)]
pub struct Zygote {
    process: Mutex<Arc<ZygoteProcess>>,
    /// Dropped after `process`, since only an empty cgroup can be removed.
    pub(super) cgroups: Option<Arc<Cgroups>>,
    /// Kept for a restart, as `setup` is.
    program: &'static [u8],
    setup: SetupRequest,
    /// The settings of its workers' jail.
    pub jail: Jail,
    /// As [`Disks::layer_folder`].
    pub layer_folder: PathBuf,
    /// The layers of the jail that this host refused, each with the reason.
    pub jail_gaps: Vec<String>,
    /// The KVM that its workers use.
    pub hypervisor: Hypervisor,
}

impl Zygote {
    /// Starts a zygote whose workers boot `config`. Workers share the offsets of its files, so
    /// start one worker at a time.
    pub fn booting(
        program: &'static [u8],
        hypervisor: &Hypervisor,
        disks: &Disks,
        config: &BootConfig,
        jail: &Jail,
    ) -> Result<Arc<Self>> {
        let guest = GuestSource::Boot {
            kernel: duplicate(&config.kernel)?,
            initrd: config.initrd.as_ref().map(duplicate).transpose()?,
            cmdline: config.cmdline.clone(),
            cpus: config.cpus,
            memory: config.memory,
        };
        Self::start(program, hypervisor, disks, guest, config.memory, jail)
    }

    /// Starts a zygote whose workers restore a snapshot. `files` are those that `Snapshot::load`
    /// asks for, in its order.
    pub fn restoring(
        program: &'static [u8],
        hypervisor: &Hypervisor,
        disks: &Disks,
        files: &[File],
        memory_size: u64,
        options: RestoreOptions,
        jail: &Jail,
    ) -> Result<Arc<Self>> {
        let [state, memory, disk_layers @ ..] = files else {
            return Err(Error::invalid("the snapshot", "lacks its state or memory"));
        };
        let options_file = memory_file(&[])?;
        write_value(&options, &options_file).during(START_ACTION)?;
        let guest = GuestSource::Restore {
            state: duplicate(state)?,
            memory: duplicate(memory)?,
            disk_layers: disk_layers.iter().map(duplicate).collect::<Result<_>>()?,
            options: options_file,
        };
        Self::start(program, hypervisor, disks, guest, memory_size, jail)
    }

    /// Starts a zygote with no guest of its own. Its workers are all spawned from layers, with
    /// `memory_size` bytes of memory.
    pub fn without_guest(
        program: &'static [u8],
        hypervisor: &Hypervisor,
        disks: &Disks,
        memory_size: u64,
        jail: &Jail,
    ) -> Result<Arc<Self>> {
        let no_kernel = BootConfig::new(memory_file(&[])?).memory(memory_size);
        Self::booting(program, hypervisor, disks, &no_kernel, jail)
    }

    fn start(
        program: &'static [u8],
        hypervisor: &Hypervisor,
        disks: &Disks,
        guest: GuestSource,
        memory_size: u64,
        jail: &Jail,
    ) -> Result<Arc<Self>> {
        jail.check()?;
        let open_cgroups = |folder| Cgroups::open(folder, jail, disks, memory_size);
        let cgroups = jail.cgroup.as_deref().map(open_cgroups).transpose()?;
        let setup = SetupRequest {
            kvm: duplicate(hypervisor)?,
            cpu: hypervisor.cpu().clone(),
            root_disk: duplicate(&disks.root)?,
            top_disk: disks.top.as_ref().map(duplicate).transpose()?,
            blank_disk: duplicate(&disks.blank)?,
            disk_rate: DiskRate {
                bytes: jail.disk_bytes_per_second,
                requests: jail.disk_requests_per_second,
            },
            guest,
            has_cgroups: cgroups.is_some(),
        };
        let (process, jail_gaps) = ZygoteProcess::start(program, &setup).during(START_ACTION)?;
        if jail.strict && !jail_gaps.is_empty() {
            return Err(Error::jail_incomplete(jail_gaps));
        }
        Ok(Arc::new(Self {
            process: Mutex::new(process.into()),
            cgroups,
            program,
            setup,
            jail: jail.clone(),
            layer_folder: disks.layer_folder.clone(),
            jail_gaps,
            hypervisor: hypervisor.clone(),
        }))
    }

    pub(super) fn send(&self, request: &SpawnRequest<BorrowedFd<'_>>) -> io::Result<()> {
        let process = lock(&self.process).clone();
        match process.send(request) {
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                self.restart(&process)?.send(request)
            }
            result => result,
        }
    }

    /// Replaces the `dead` process, unless another thread has already done so.
    fn restart(&self, dead: &Arc<ZygoteProcess>) -> io::Result<Arc<ZygoteProcess>> {
        let mut current = lock(&self.process);
        if Arc::ptr_eq(&current, dead) {
            debug!("restarting a zygote that died");
            let (process, gaps) = ZygoteProcess::start(self.program, &self.setup)?;
            if let Some(gap) = gaps.iter().find(|gap| !self.jail_gaps.contains(gap)) {
                return Err(io::Error::other(format!(
                    "it died, and a new one would go without {gap}"
                )));
            }
            *current = process.into();
        }
        Ok(current.clone())
    }

    /// Creates an empty file with no name, on the host's disk.
    pub fn scratch_file(&self) -> Result<File> {
        let folder = &self.layer_folder;
        tempfile::tempfile_in(folder).during(format_args!("make a writable disk in {folder:?}"))
    }
}

fn duplicate(file: impl AsFd) -> Result<File> {
    file.as_fd()
        .try_clone_to_owned()
        .map(File::from)
        .during(START_ACTION)
}
