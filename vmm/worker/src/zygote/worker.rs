//! Starts a worker: a fork of the zygote that runs one guest.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use kvm_ioctls::VcpuFd;
use rustix::process::{PidfdFlags, Signal, getpid, pidfd_open, set_parent_process_death_signal};
use spacelet_devices::Block;
use spacelet_error::{During, Result, StopReason, lock};
use spacelet_machine::memory::{Ram, RestoredMemory, WorkingSet};
use spacelet_machine::vm::{Observer, ThreadRole};
use spacelet_machine::{Attachments, Vm};

use super::config::{Guest, WorkerConfig};
use super::layers::Layers;
use super::listener::VsockListener;
use super::seccomp::Filters;
use super::{commands, report};
use crate::ipc::{MessageSocket, write_value};
use crate::messages::{Event, PhaseEnds, Preparation, SpawnRequest, monotonic_nanos};
use crate::sys;

pub(super) fn main(config: &WorkerConfig, filters: &'static Filters, request: SpawnRequest) -> ! {
    let socket = Arc::new(MessageSocket(request.socket.into()));
    let panic_socket = socket.clone();
    std::panic::set_hook(Box::new(move |panic| {
        report::failure(&panic_socket, panic);
        sys::exit();
    }));
    let run = || {
        let phases = PhaseTimer::default();
        send_pidfd(&socket).during("reach the supervisor")?;
        check_confined(filters.confine_new_worker())?;
        phases.end_phase();

        let layers = request
            .layers
            .map(|files| Layers::load(files, |snapshot| config.guest.base_memory(snapshot)))
            .transpose()?;
        let guest = layers
            .as_ref()
            .and_then(|layers| layers.guest.as_ref())
            .unwrap_or(&config.guest);
        let (working_set, memory) =
            prepare_memory(config, guest, request.preparation, request.zero_fill)
                .during("prepare the guest's memory")?;
        let listener = Arc::new(VsockListener {
            control: Mutex::new(Some(OwnedFd::from(request.control).into())),
            outbound: MessageSocket(request.outbound.into()),
        });
        let mut attachments = Attachments::new()
            .disk(config.root_disk.clone())
            .writable_disk(
                config.blank_disk.clone(),
                request.top_layer,
                config.disk_size,
            )
            .disk_rate(config.disk_rate)
            .listener(listener.clone());
        // It comes last, so that the writable disk has the same place in every snapshot.
        if let Some(top) = &config.top_disk {
            attachments = attachments.disk(top.clone());
        }
        let observer = Box::new(WorkerObserver {
            socket: socket.clone(),
            phases: phases.clone(),
            working_set,
            final_map: request.final_map,
            filters,
        });
        let hypervisor = &config.hypervisor;
        // The kernel tears the VM down at exit, which is faster, and needs no call that seccomp forbids.
        let vm = ManuallyDrop::new(match guest {
            Guest::Boot(boot) => Vm::boot_paused(hypervisor, boot, attachments, observer)?,
            Guest::Restore(snapshot, ram) => {
                Vm::restore_paused(hypervisor, snapshot, ram.clone(), attachments, observer)?
            }
        });
        // This also closes the files of the earlier sandbox that the VM doesn't hold.
        if let Some(layers) = layers {
            vm.replace_disk_layers(layers.disk)?;
        }
        sys::close_borrowed(&hypervisor.as_fd());
        phases.end_phase();

        vm.spawn_vcpu_threads()?;
        check_confined(filters.confine_main_thread())?;
        phases.end_phase();

        // Only after seccomp, since a copy's virtqueues hold whatever its parent left there.
        vm.process_vsock();
        vm.resume()?;
        commands::serve(config, &vm, memory, &listener, &socket)
    };
    if let Err(error) = run() {
        report::failure(&socket, &error);
    }
    sys::exit()
}

/// Gives the supervisor and the kernel the means to kill this process, whatever it later does.
fn send_pidfd(socket: &MessageSocket) -> io::Result<()> {
    // For hosts that refuse a PID namespace.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let pidfd = File::from(pidfd_open(getpid(), PidfdFlags::empty())?);
    socket.send(&Event::Started { pidfd })
}

fn check_confined(result: seccompiler::Result<()>) -> Result<()> {
    result
        .map_err(io::Error::other)
        .during("confine the worker")
}

/// The working set that this returns is what is left to map at the guest's first exit.
fn prepare_memory(
    config: &WorkerConfig,
    guest: &Guest,
    preparation: Preparation,
    zero_fill: File,
) -> io::Result<(WorkingSet, RestoredMemory)> {
    let Guest::Restore(snapshot, ram) = guest else {
        return Ok(Default::default());
    };
    let set_at = |index: u8| {
        config
            .working_sets
            .get(usize::from(index))
            .cloned()
            .unwrap_or_default()
    };
    let set = match preparation {
        Preparation::Nothing => WorkingSet::default(),
        Preparation::Prefault(index) => set_at(index),
        Preparation::Isolate(index) => {
            set_at(index).isolate(ram);
            return Ok(Default::default());
        }
    };
    let memory = RestoredMemory::prepare(ram, &snapshot.state().zero_runs, &set, zero_fill)?;
    Ok((set, memory))
}

/// Records when each phase of the start ended.
#[derive(Clone, Default)]
struct PhaseTimer(Arc<Mutex<Vec<u64>>>);

impl PhaseTimer {
    fn end_phase(&self) {
        lock(&self.0).push(monotonic_nanos());
    }
}

/// Confines the VM's threads, maps the working set, and reports the VM's events.
struct WorkerObserver {
    socket: Arc<MessageSocket>,
    phases: PhaseTimer,
    working_set: WorkingSet,
    /// Takes the map of the disk's top layer when the guest ends.
    final_map: File,
    filters: &'static Filters,
}

impl Observer for WorkerObserver {
    fn before_first_work(&self, role: ThreadRole) -> Result<()> {
        check_confined(self.filters.confine_thread(role))
    }

    fn after_first_exit(&self, vcpu: &VcpuFd, ram: &Ram) {
        self.phases.end_phase();
        self.working_set.copy_written(ram);
        self.phases.end_phase();
        self.working_set.map_touched(vcpu);
        self.phases.end_phase();
        if let Ok(phase_ends) = PhaseEnds::try_from(lock(&self.phases.0).as_slice()) {
            let _ = self.socket.send(&Event::<File>::FirstExit { phase_ends });
        }
    }

    fn stopped(&self, reason: &StopReason, console: &dyn Fn() -> String, disk: Option<&Block>) {
        if let Some(disk) = disk {
            // If the map is incomplete, the supervisor reports that the disk can't be saved.
            let _ = write_value(&disk.make_read_only(), &self.final_map);
        }
        report::stopped(&self.socket, reason.clone(), console());
        sys::exit();
    }
}
