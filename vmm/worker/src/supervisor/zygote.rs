//! Starts a zygote, asks it for workers, and starts it again if it has died.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use spacelet_error::{During, Result, lock};
use spacelet_machine::memory::memory_file;
use spacelet_machine::vm::DiskRate;
use spacelet_machine::{BootConfig, Hypervisor};
use spacelet_protocol::{CONTROL_PORT, NETWORK_PORT};

use super::cgroup::Cgroups;
use super::process::Process;
use super::{Disks, Jail};
use crate::messages::{Hints, Order, Setup, Start};

const START: &str = "start the zygote process";

/// A running zygote. Each constructor takes the bytes of a static `spacelet-zygote` as `program`.
/// Dropping it ends the zygote and all its workers, and waits for that.
#[derive(Debug)]
pub struct Zygote {
    process: Mutex<Arc<Process>>,
    /// After `process`, since only an empty cgroup can be removed.
    pub(super) cgroups: Option<Arc<Cgroups>>,
    program: &'static [u8],
    /// What it was started with.
    origin: (Setup, Vec<OwnedFd>),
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
    /// One whose workers boot `config`. They share its files' offsets, so start one at a time.
    pub fn booting(
        program: &'static [u8],
        hypervisor: &Hypervisor,
        disks: &Disks,
        config: &BootConfig,
        jail: &Jail,
    ) -> Result<Arc<Self>> {
        let start = Start::Boot {
            cmdline: config.cmdline.clone(),
            cpus: config.cpus,
            memory: config.memory,
        };
        let files = [&config.kernel].into_iter().chain(&config.initrd);
        Self::start(
            program,
            hypervisor,
            disks,
            start,
            files,
            config.memory,
            jail,
        )
    }

    /// One whose workers restore the snapshot made of `files`.
    pub fn restoring(
        program: &'static [u8],
        hypervisor: &Hypervisor,
        disks: &Disks,
        files: &[File],
        memory: u64,
        hints: Hints,
        jail: &Jail,
    ) -> Result<Arc<Self>> {
        Self::start(
            program,
            hypervisor,
            disks,
            Start::Restore(hints),
            files.iter(),
            memory,
            jail,
        )
    }

    /// One with no guest of its own, whose workers all inherit one with this much memory.
    pub fn for_heirs(
        program: &'static [u8],
        hypervisor: &Hypervisor,
        disks: &Disks,
        memory: u64,
        jail: &Jail,
    ) -> Result<Arc<Self>> {
        let no_kernel = BootConfig::new(memory_file(&[])?).memory(memory);
        Self::booting(program, hypervisor, disks, &no_kernel, jail)
    }

    fn start<'a>(
        program: &'static [u8],
        hypervisor: &'a Hypervisor,
        disks: &'a Disks,
        start: Start,
        files: impl Iterator<Item = &'a File>,
        memory: u64,
        jail: &Jail,
    ) -> Result<Arc<Self>> {
        jail.check()?;
        let cgroups = jail
            .cgroup
            .as_deref()
            .map(|it| Cgroups::open(it, jail, disks, memory));
        let cgroups = cgroups.transpose()?;
        let setup = Setup {
            cpu: hypervisor.cpu().clone(),
            start,
            control_port: CONTROL_PORT,
            network_port: NETWORK_PORT,
            disk_rate: DiskRate {
                bytes: jail.disk_bytes_per_second,
                requests: jail.disk_requests_per_second,
            },
            has_cgroups: cgroups.is_some(),
        };
        let files = [&disks.root, &disks.blank]
            .into_iter()
            .chain(files)
            .map(File::as_fd);
        let files = [hypervisor.as_fd()].into_iter().chain(files);
        let files = files.map(|file| file.try_clone_to_owned());
        let files = files.collect::<io::Result<Vec<_>>>().during(START)?;
        let (process, jail_gaps) = Process::start(program, &setup, &files).during(START)?;
        jail.accept(&jail_gaps)?;
        Ok(Arc::new(Self {
            process: Mutex::new(process.into()),
            cgroups,
            program,
            origin: (setup, files),
            jail: jail.clone(),
            layer_folder: disks.layer_folder.clone(),
            jail_gaps,
            hypervisor: hypervisor.clone(),
        }))
    }

    pub(super) fn order(&self, order: &Order, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let process = lock(&self.process).clone();
        match process.order(order, files) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
                ) =>
            {
                self.successor_of(&process)?.order(order, files)
            }
            result => result,
        }
    }

    /// Starts one, unless another thread has.
    fn successor_of(&self, dead: &Arc<Process>) -> io::Result<Arc<Process>> {
        let mut current = lock(&self.process);
        if Arc::ptr_eq(&current, dead) {
            let (process, gaps) = Process::start(self.program, &self.origin.0, &self.origin.1)?;
            if let Some(gap) = gaps.iter().find(|gap| !self.jail_gaps.contains(gap)) {
                let problem = format!("it died, and a new one would go without {gap}");
                return Err(io::Error::other(problem));
            }
            *current = process.into();
        }
        Ok(current.clone())
    }

    /// An empty file with no name, on the host's disk.
    pub fn scratch_file(&self) -> Result<File> {
        let folder = &self.layer_folder;
        tempfile::tempfile_in(folder).during(format_args!("make a writable disk in {folder:?}"))
    }
}
