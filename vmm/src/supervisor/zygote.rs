//! Starts a zygote, asks it for workers, and starts it again if it has died.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rustix::io::ioctl_fionbio;
use rustix::net::SocketFlags;
use spacelet_protocol::{CONTROL_PORT, NETWORK_PORT};

use super::cgroup::Cgroups;
use super::process::Process;
use super::{Jail, Medium, Worker, link_pair};
use crate::error::{During, Result};
use crate::util::lock;
use crate::vm::memory_file;
use crate::vm::throttle::DiskRate;
use crate::wire::{Hints, Link, Order, Preparation, Setup, Start};
use crate::{BootConfig, Hypervisor};

const START: &str = "start the zygote process";

/// What every sandbox of a template has for disks.
#[derive(Debug)]
pub(crate) struct Disks {
    pub(crate) root: File,
    /// An empty file system, on which each sandbox has its own layer.
    pub(crate) blank: File,
    /// Where those layers are kept, as files with no name.
    pub(crate) layer_folder: PathBuf,
}

/// Dropping it ends the zygote and all its workers, and waits for that.
#[derive(Debug)]
pub(crate) struct Zygote {
    process: Mutex<Arc<Process>>,
    /// After `process`, since only an empty cgroup can be removed.
    cgroups: Option<Arc<Cgroups>>,
    /// What it was started with.
    origin: (Setup, Vec<OwnedFd>),
    pub(crate) jail: Jail,
    pub(crate) layer_folder: PathBuf,
    /// The layers of the jail that this host refused, each with the reason.
    pub(crate) jail_gaps: Vec<String>,
    pub(crate) hypervisor: Hypervisor,
}

impl Zygote {
    /// One whose workers boot `config`. They share its files' offsets, so start one at a time.
    pub(crate) fn booting(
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
        Self::start(hypervisor, disks, start, files, config.memory, jail)
    }

    /// One whose workers restore the snapshot made of `files`.
    pub(crate) fn restoring(
        hypervisor: &Hypervisor,
        disks: &Disks,
        files: &[File],
        memory: u64,
        hints: Hints,
        jail: &Jail,
    ) -> Result<Arc<Self>> {
        Self::start(
            hypervisor,
            disks,
            Start::Restore(hints),
            files.iter(),
            memory,
            jail,
        )
    }

    /// One with no guest of its own, whose workers all inherit one with this much memory.
    pub(crate) fn for_heirs(
        hypervisor: &Hypervisor,
        disks: &Disks,
        memory: u64,
        jail: &Jail,
    ) -> Result<Arc<Self>> {
        let no_kernel = BootConfig::new(memory_file(&[])?).memory(memory);
        Self::booting(hypervisor, disks, &no_kernel, jail)
    }

    fn start<'a>(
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
        let (process, jail_gaps) = Process::start(&setup, &files).during(START)?;
        jail.accept(&jail_gaps)?;
        Ok(Arc::new(Self {
            process: Mutex::new(process.into()),
            cgroups,
            origin: (setup, files),
            jail: jail.clone(),
            layer_folder: disks.layer_folder.clone(),
            jail_gaps,
            hypervisor: hypervisor.clone(),
        }))
    }

    /// Asks for a worker, without waiting for it. `first_bytes` will be waiting for its guest on
    /// the control connection, which is returned too, as is the link for its outbound connections.
    pub(crate) fn spawn(
        self: &Arc<Self>,
        first_bytes: &[u8],
        preparation: Preparation,
    ) -> Result<(Worker, UnixStream, Link)> {
        self.spawn_with(first_bytes, preparation, &[])
    }

    /// As [`spawn`](Self::spawn), with the files that [`Preparation::Inherit`] calls for.
    pub(crate) fn spawn_with(
        self: &Arc<Self>,
        first_bytes: &[u8],
        preparation: Preparation,
        inherited: &[BorrowedFd<'_>],
    ) -> Result<(Worker, UnixStream, Link)> {
        let layer = self.scratch_file()?;
        let growth = Medium::Memory.create(self)?;
        let final_map = Medium::Memory.create(self)?;
        let cgroup = self.cgroups.as_ref().map(Cgroups::create).transpose()?;
        let (cgroup, cgroup_folder) = cgroup.unzip();
        let order = || -> io::Result<_> {
            let (link, their_link) = link_pair(SocketFlags::empty())?;
            // A worker that reads no commands must not be able to hold us up.
            ioctl_fionbio(&link.0, true)?;
            let (connections, their_connections) = link_pair(SocketFlags::NONBLOCK)?;
            let (mut control, their_control) = UnixStream::pair()?;
            control.write_all(first_bytes)?;
            let own = [
                their_link.0.as_fd(),
                their_control.as_fd(),
                layer.as_fd(),
                their_connections.0.as_fd(),
                growth.as_fd(),
                final_map.as_fd(),
            ];
            let cgroup = cgroup_folder.as_ref().map(File::as_fd);
            self.order(
                &Order::Spawn(preparation),
                &[&own, cgroup.as_slice(), inherited].concat(),
            )?;
            Ok((link, control, connections))
        };
        let (link, control, connections) =
            order().during("ask the zygote process for a sandbox")?;
        Ok((
            Worker::new(link, layer, growth, final_map, cgroup, self.clone()),
            control,
            connections,
        ))
    }

    fn order(&self, order: &Order, files: &[BorrowedFd<'_>]) -> io::Result<()> {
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
            let (process, gaps) = Process::start(&self.origin.0, &self.origin.1)?;
            if let Some(gap) = gaps.iter().find(|gap| !self.jail_gaps.contains(gap)) {
                let problem = format!("it died, and a new one would go without {gap}");
                return Err(io::Error::other(problem));
            }
            *current = process.into();
        }
        Ok(current.clone())
    }

    /// An empty file with no name, on the host's disk.
    pub(crate) fn scratch_file(&self) -> Result<File> {
        let folder = &self.layer_folder;
        tempfile::tempfile_in(folder).during(format_args!("make a writable disk in {folder:?}"))
    }
}
