//! A worker: a fork of the zygote that runs one guest and reports to the supervisor.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{PidfdFlags, Signal, getpid, pidfd_open, set_parent_process_death_signal};

use super::{Guest, Ports, Seed, seccomp, sys};
use crate::error::{During, Result};
use crate::snapshot::SnapshotFiles;
use crate::vm::Observer;
use crate::wire::{Command, Event, Link, monotonic_nanos};
use crate::{Attachments, StopReason, Vm};

pub(super) fn main(seed: &Seed, link: Link, ports: Ports, layer: File) -> ! {
    let link = Arc::new(link);
    let for_panics = link.clone();
    std::panic::set_hook(Box::new(move |panic| {
        report_failure(&for_panics, panic);
        sys::exit();
    }));
    if let Err(error) = start(seed, &link, ports, layer).and_then(|vm| obey(vm, &link)) {
        report_failure(&link, &error);
    }
    sys::exit()
}

pub(super) fn report_failure(link: &Link, error: &impl ToString) {
    report_stop(
        link,
        StopReason::HostFailure(error.to_string()),
        String::new(),
    );
}

fn report_stop(link: &Link, reason: StopReason, console: String) {
    // If this fails the supervisor has gone, and there is no one to tell.
    let _ = link.send(&Event::Stopped { reason, console }, &[]);
}

fn start(seed: &Seed, link: &Arc<Link>, ports: Ports, layer: File) -> Result<Vm> {
    introduce(link).during("reach the supervisor")?;
    let mut attachments = Attachments::new()
        .disk(seed.root_disk.clone())
        .writable_disk(seed.blank_disk.clone(), layer, seed.disk_size);
    attachments.listener = Arc::new(ports);
    let reporter = Box::new(Reporter(link.clone()));
    let vm = match &seed.guest {
        Guest::Boot(config) => Vm::boot_paused(&seed.hypervisor, config, attachments, reporter),
        Guest::Restore(snapshot, memory) => Vm::restore_paused(
            &seed.hypervisor,
            snapshot,
            memory.clone(),
            attachments,
            reporter,
        ),
    }?;
    seccomp::confine_worker()
        .map_err(io::Error::other)
        .during("confine the worker")?;
    vm.resume().map(|()| vm)
}

/// Gives the supervisor and the kernel the means to kill this process, whatever it later does.
fn introduce(link: &Link) -> io::Result<()> {
    // For hosts that refuse a PID namespace.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    link.send(
        &Event::Started,
        &[pidfd_open(getpid(), PidfdFlags::empty())?.as_fd()],
    )
}

/// Leaves the VM for the kernel to tear down at exit, which is quicker.
fn obey(vm: Vm, link: &Link) -> Result<()> {
    let vm = std::mem::ManuallyDrop::new(vm);
    while let Some((command, files)) = link.receive().during("hear from the supervisor")? {
        match command {
            Command::Save => {
                vm.save_into(&snapshot_files(files)?)?;
                link.send(&Event::Saved, &[])
                    .during("reach the supervisor")?;
            }
            Command::Stop => vm.kill(),
            Command::Connect(port) => {
                files
                    .into_iter()
                    .try_for_each(|stream| vm.connect_stream(port, stream.into()))?;
            }
        }
    }
    Ok(())
}

fn snapshot_files(files: Vec<OwnedFd>) -> Result<SnapshotFiles> {
    let files = <[OwnedFd; 3]>::try_from(files).map_err(|_| Errno::MFILE);
    let [state, memory, layer] = files
        .during("receive the snapshot's files")?
        .map(File::from);
    let layers = vec![layer];
    Ok(SnapshotFiles {
        state,
        memory,
        layers,
    })
}

struct Reporter(Arc<Link>);

impl Observer for Reporter {
    fn first_exit(&self) {
        let _ = self.0.send(&Event::FirstExit(monotonic_nanos()), &[]);
    }

    fn stopped(&self, reason: &StopReason, console: &dyn Fn() -> String) {
        report_stop(&self.0, reason.clone(), console());
        sys::exit();
    }
}
