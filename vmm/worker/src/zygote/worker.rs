//! A worker: a fork of the zygote that runs one guest and reports to the supervisor.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use kvm_ioctls::VcpuFd;
use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, PidfdFlags, Signal, getpid, pidfd_open, set_dumpable_behavior,
    set_parent_process_death_signal,
};
use spacelet_devices::Block;
use spacelet_error::{During, Error, Result, StopReason, lock};
use spacelet_machine::memory::page_map::PageMap;
use spacelet_machine::memory::{Growth, Ram, WorkingSet};
use spacelet_machine::snapshot::SnapshotFiles;
use spacelet_machine::vm::capture::CaptureFiles;
use spacelet_machine::vm::{Observer, Role};
use spacelet_machine::{Attachments, Vm};

use super::inheritance::Inheritance;
use super::ports::Ports;
use super::seccomp::Filters;
use super::seed::{Guest, Seed};
use super::sys;
use crate::link::{Link, next_file, write_enclosure};
use crate::messages::{Command, Event, PHASES, Preparation, monotonic_nanos};

/// Where the guest's writes go, and what an earlier sandbox hands down.
pub(super) struct OwnFiles {
    pub(super) layer: File,
    pub(super) growth: File,
    /// Takes the map of the disk's top layer when the guest ends.
    pub(super) final_map: File,
    pub(super) inherited: Vec<OwnedFd>,
}

pub(super) fn main(
    seed: &Seed,
    filters: &'static Filters,
    link: Link,
    ports: Ports,
    own: OwnFiles,
    preparation: Preparation,
) -> ! {
    let link = Arc::new(link);
    let for_panics = link.clone();
    std::panic::set_hook(Box::new(move |panic| {
        report_failure(&for_panics, panic);
        sys::exit();
    }));
    let started = start(seed, filters, &link, ports, own, preparation);
    if let Err(error) = started.and_then(|(vm, growth)| obey(seed, &vm, growth, &link)) {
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

fn start(
    seed: &Seed,
    filters: &'static Filters,
    link: &Arc<Link>,
    ports: Ports,
    own: OwnFiles,
    preparation: Preparation,
) -> Result<(ManuallyDrop<Vm>, Growth)> {
    let phases = Phases::default();
    introduce(link).during("reach the supervisor")?;
    confined(filters.confine_newborn())?;
    phases.end_one();
    let inheritance = matches!(preparation, Preparation::Inherit(_))
        .then(|| Inheritance::receive(seed, own.inherited.into_iter().map(File::from)))
        .transpose()?;
    let guest = (inheritance.as_ref().and_then(|it| it.guest.as_ref())).unwrap_or(&seed.guest);
    let (working_set, growth) = prepare_memory(seed, guest, preparation, own.growth)
        .during("prepare the guest's memory")?;

    let attachments = Attachments::new()
        .disk(seed.root_disk.clone())
        .writable_disk(seed.blank_disk.clone(), own.layer, seed.disk_size)
        .disk_rate(seed.disk_rate)
        .listener(Arc::new(ports));
    let reporter = Box::new(Reporter {
        link: link.clone(),
        phases: phases.clone(),
        working_set,
        final_map: own.final_map,
        filters,
    });
    let vm = match guest {
        Guest::Boot(config) => Vm::boot_paused(&seed.hypervisor, config, attachments, reporter),
        Guest::Restore(snapshot, ram) => Vm::restore_paused(
            &seed.hypervisor,
            snapshot,
            ram.clone(),
            attachments,
            reporter,
        ),
    }?;
    // The kernel tears it down at exit, which is quicker, and needs no call that a filter forbids.
    let vm = ManuallyDrop::new(vm);
    inheritance.map_or(Ok(()), |it| vm.restack(it.disk))?;
    sys::close_for_good(&seed.hypervisor.as_fd());
    phases.end_one();
    vm.ready_vcpus()?;
    confined(filters.confine_control())?;
    phases.end_one();
    // Only now, since a copy's rings hold whatever its parent left there.
    vm.serve_vsock();
    vm.resume().map(|()| (vm, growth))
}

fn confined(result: seccompiler::Result<()>) -> Result<()> {
    result
        .map_err(io::Error::other)
        .during("confine the worker")
}

/// The working set is what is left to map at the first exit.
fn prepare_memory(
    seed: &Seed,
    guest: &Guest,
    preparation: Preparation,
    growth: File,
) -> io::Result<(WorkingSet, Growth)> {
    let Guest::Restore(snapshot, ram) = guest else {
        return Ok(Default::default());
    };
    let set = |number: u8| seed.working_sets.get(usize::from(number));
    let set = match preparation {
        Preparation::Nothing => WorkingSet::default(),
        Preparation::Prefault(number) | Preparation::Inherit(number) => {
            set(number).cloned().unwrap_or_default()
        }
        Preparation::Isolate(number) => {
            set(number).inspect(|set| set.isolate(ram));
            return Ok(Default::default());
        }
    };
    set.copy_dense(ram)?;
    let growth = Growth::start(ram, &snapshot.state().blank, &set.dense, growth)?;
    Ok((set, growth))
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

fn obey(seed: &Seed, vm: &Vm, mut growth: Growth, link: &Link) -> Result<()> {
    let mut prepared = None;
    while let Some((command, files)) = link.receive().during("hear from the supervisor")? {
        let mut files = files.into_iter().map(File::from);
        let answer = match command {
            Command::Save => {
                let snapshot = snapshot_files(&mut files)?;
                vm.save_into(&snapshot, files.next().map(PageMap).as_ref())?;
                Event::Done
            }
            Command::Expose(exposed) => {
                set_dumpable_behavior(match exposed {
                    true => DumpableBehavior::Dumpable,
                    false => DumpableBehavior::NotDumpable,
                })
                .during("show the supervisor the page map")?;
                Event::Done
            }
            Command::Survey => {
                vm.pause()?;
                let map = PageMap(next_file(&mut files)?);
                Event::Surveyed(vm.working_set(&map).during("read the page map")?)
            }
            Command::PrepareCapture => {
                let (files, changes_file) = capture_files(&mut files)?;
                prepared = Some((vm.prepare_capture(files, &growth), changes_file));
                Event::Done
            }
            Command::Capture => {
                let (capture, changes_file) =
                    prepared.take().ok_or(Errno::INVAL).during("capture")?;
                vm.capture(capture, &mut growth, |changes| {
                    write_enclosure(changes, &changes_file)
                })
                .map_or_else(failure, |()| Ok(Event::Done))?
            }
            Command::Continue => {
                vm.resume()?;
                continue;
            }
            Command::Restack => {
                vm.restack(Inheritance::receive(seed, files)?.disk)?;
                Event::Done
            }
            Command::Stop => {
                vm.kill();
                continue;
            }
            Command::Connect(port) => {
                files.try_for_each(|it| vm.connect_stream(port, OwnedFd::from(it).into()))?;
                continue;
            }
        };
        link.send(&answer, &[]).during("reach the supervisor")?;
    }
    Ok(())
}

/// Also returns the file for the capture's `Changes`.
fn capture_files(files: &mut impl Iterator<Item = File>) -> Result<(CaptureFiles, File)> {
    let page_map = PageMap(next_file(files)?);
    let top = next_file(files)?;
    let state = next_file(files)?;
    let memory = next_file(files)?;
    let changes = next_file(files)?;
    let next_top = next_file(files)?;
    Ok((
        CaptureFiles {
            page_map,
            top,
            state,
            memory,
            next_top,
        },
        changes,
    ))
}

/// A lack of room, say, need not end the guest.
fn failure(error: Error) -> Result<Event> {
    match error {
        Error::Io { cause, .. } => Ok(Event::Failed(cause.raw_os_error().unwrap_or(libc::EIO))),
        fatal => Err(fatal),
    }
}

fn snapshot_files(files: &mut impl Iterator<Item = File>) -> Result<SnapshotFiles> {
    Ok(SnapshotFiles {
        state: next_file(files)?,
        memory: next_file(files)?,
        layers: vec![next_file(files)?],
    })
}

/// When each of the [`PHASES`] so far ended.
#[derive(Clone, Default)]
struct Phases(Arc<Mutex<Vec<u64>>>);

impl Phases {
    fn end_one(&self) {
        lock(&self.0).push(monotonic_nanos());
    }
}

struct Reporter {
    link: Arc<Link>,
    phases: Phases,
    working_set: WorkingSet,
    final_map: File,
    filters: &'static Filters,
}

impl Observer for Reporter {
    fn first_work(&self, role: Role) -> Result<(), StopReason> {
        confined(self.filters.confine(role)).map_err(|it| StopReason::HostFailure(it.to_string()))
    }

    fn first_exit(&self, vcpu: &VcpuFd, ram: &Ram) {
        self.phases.end_one();
        self.working_set.copy_written(ram);
        self.phases.end_one();
        self.working_set.map_touched(vcpu);
        self.phases.end_one();
        if let Ok(ends) = <[u64; PHASES.len()]>::try_from(lock(&self.phases.0).as_slice()) {
            let _ = self.link.send(&Event::FirstExit(ends), &[]);
        }
    }

    fn stopped(&self, reason: &StopReason, console: &dyn Fn() -> String, disk: Option<&Block>) {
        if let Some(disk) = disk {
            // Without a whole map, the supervisor reports that the disk can't be saved.
            let _ = write_enclosure(&disk.end_writes(), &self.final_map);
        }
        report_stop(&self.link, reason.clone(), console());
        sys::exit();
    }
}
