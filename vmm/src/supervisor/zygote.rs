//! Starts a zygote, and asks it for workers.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::ioctl_fionbio;
use rustix::net::{Shutdown, SocketFlags, shutdown};
use spacelet_guest_init::{CONTROL_PORT, NETWORK_PORT};

use super::{DIED, Medium, Worker, link_pair, wait_for};
use crate::error::{During, Result};
use crate::vm::memory_file;
use crate::wire::{Hints, Link, Order, Preparation, Ready, Setup, Start};
use crate::{BootConfig, Hypervisor};

static PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/spacelet-zygote"));
const START_PATIENCE: Duration = Duration::from_secs(60);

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
    link: Link,
    process: Child,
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
    ) -> Result<Arc<Self>> {
        let start = Start::Boot {
            cmdline: config.cmdline.clone(),
            cpus: config.cpus,
            memory: config.memory,
        };
        Self::start(
            hypervisor,
            disks,
            start,
            [&config.kernel].into_iter().chain(&config.initrd),
        )
    }

    /// One whose workers restore the snapshot made of `files`.
    pub(crate) fn restoring(
        hypervisor: &Hypervisor,
        disks: &Disks,
        files: &[File],
        hints: Hints,
    ) -> Result<Arc<Self>> {
        Self::start(hypervisor, disks, Start::Restore(hints), files.iter())
    }

    /// One with no guest of its own, whose workers all inherit one with this much memory.
    pub(crate) fn for_heirs(
        hypervisor: &Hypervisor,
        disks: &Disks,
        memory: u64,
    ) -> Result<Arc<Self>> {
        let no_kernel = BootConfig::new(memory_file(&[])?).memory(memory);
        Self::booting(hypervisor, disks, &no_kernel)
    }

    fn start<'a>(
        hypervisor: &'a Hypervisor,
        disks: &'a Disks,
        start: Start,
        files: impl Iterator<Item = &'a File>,
    ) -> Result<Arc<Self>> {
        const ACTION: &str = "start the zygote process";
        let (link, theirs) = link_pair(SocketFlags::empty()).during(ACTION)?;
        let mut zygote = Self {
            process: launch(theirs).during(ACTION)?,
            link,
            layer_folder: disks.layer_folder.clone(),
            jail_gaps: Vec::new(),
            hypervisor: hypervisor.clone(),
        };
        let setup = Setup {
            cpu: hypervisor.cpu().clone(),
            start,
            control_port: CONTROL_PORT,
            network_port: NETWORK_PORT,
        };
        let files = [&disks.root, &disks.blank]
            .into_iter()
            .chain(files)
            .map(File::as_fd);
        let files = Vec::from_iter([hypervisor.as_fd()].into_iter().chain(files));
        zygote.jail_gaps = zygote.set_up(&setup, &files).during(ACTION)?;
        Ok(Arc::new(zygote))
    }

    fn set_up(&self, setup: &Setup, files: &[BorrowedFd<'_>]) -> io::Result<Vec<String>> {
        self.link.send(setup, files)?;
        wait_for(&self.link.0, PollFlags::IN, Instant::now() + START_PATIENCE)?;
        match self.link.receive()? {
            Some((Ready(result), _)) => result.map_err(io::Error::other),
            None => Err(io::Error::other(format!("it {DIED}"))),
        }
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
            ];
            self.order(&Order::Spawn(preparation), &[&own, inherited].concat())?;
            Ok((link, control, connections))
        };
        let (link, control, connections) =
            order().during("ask the zygote process for a sandbox")?;
        Ok((
            Worker::new(link, layer, growth, self.clone()),
            control,
            connections,
        ))
    }

    /// Descriptors on their way count against a limit, so a burst of orders may have to wait.
    fn order(&self, order: &Order, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let deadline = Instant::now() + START_PATIENCE;
        loop {
            match self.link.send(order, files) {
                Err(error)
                    if error.raw_os_error() == Some(libc::ETOOMANYREFS)
                        && Instant::now() < deadline =>
                {
                    std::thread::sleep(Duration::from_millis(1));
                }
                result => return result,
            }
        }
    }

    /// An empty file with no name, on the host's disk.
    pub(crate) fn scratch_file(&self) -> Result<File> {
        let folder = &self.layer_folder;
        tempfile::tempfile_in(folder).during(format_args!("make a writable disk in {folder:?}"))
    }
}

impl Drop for Zygote {
    fn drop(&mut self) {
        // Not a mere close, since a fork of the embedder may hold the socket too.
        let _ = shutdown(&self.link.0, Shutdown::Both);
        let _ = self.process.wait();
    }
}

/// Runs the embedded program, with `link` as its standard input and nothing else of ours.
fn launch(link: Link) -> io::Result<Child> {
    const NAME: &str = "spacelet-zygote";
    // Kernels before 6.3 refuse the flag, and need none.
    let program = memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::EXEC)
        .or_else(|_| memfd_create(NAME, MemfdFlags::CLOEXEC))?;
    let mut program = File::from(program);
    program.write_all(PROGRAM)?;
    Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()))
        .arg0(NAME)
        .env_clear()
        .stdin(link.0)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        // Out of reach of the terminal's Ctrl-C, which is the supervisor's to handle.
        .process_group(0)
        .spawn()
}
