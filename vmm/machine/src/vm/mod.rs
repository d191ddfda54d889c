//! One virtual machine, on threads of the calling process.

mod attachments;
mod bus;
pub mod capture;
mod console;
mod kick;
mod kvm_check;
mod observer;
mod poller;
mod rewind;
mod shared;
mod threads;
mod throttle;

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use spacelet_devices::PollableDevice;
use spacelet_error::{During, Error, Result, StopReason, lock};

pub use self::attachments::Attachments;
use self::bus::Bus;
pub use self::observer::{Observer, ThreadRole};
use self::shared::SharedState;
use self::threads::Threads;
pub use self::throttle::DiskRate;
use crate::arch::{self, GuestCpu, Platform, VcpuState};
use crate::config::{BootConfig, check_shape};
use crate::hypervisor::{self, Hypervisor};
use crate::memory::{self, PageMap, Ram, RestoredMemory, WorkingSet};
use crate::snapshot::{self, DiskState, Snapshot, SnapshotFiles, State};

/// A virtual machine with a serial console, a vsock (the guest is CID 3) and disks.
///
/// It runs in the calling process, with no jail: for untrusted code use `Sandbox`. Any thread may
/// call any method. Dropping it kills the guest.
pub struct Vm {
    execution: Mutex<Execution>,
    shared: Arc<SharedState>,
    hypervisor: Hypervisor,
    /// The CPU that the guest was told it has.
    cpu: GuestCpu,
}

/// The vCPUs are in `paused`, or else on their threads.
struct Execution {
    paused: Vec<VcpuFd>,
    threads: Threads,
}

impl Vm {
    /// Boots a kernel.
    pub fn boot(
        hypervisor: &Hypervisor,
        config: &BootConfig,
        attachments: Attachments,
    ) -> Result<Self> {
        let vm = Self::boot_paused(hypervisor, config, attachments, Box::new(()))?;
        vm.resume().map(|()| vm)
    }

    /// Starts a copy of the machine in `snapshot`. Its vsock streams are reset.
    ///
    /// Copies share their random state and the time of day, until the guest renews them.
    pub fn restore(
        hypervisor: &Hypervisor,
        snapshot: &Snapshot,
        attachments: Attachments,
    ) -> Result<Self> {
        snapshot.check_cpu(hypervisor)?;
        let vm = Self::restore_paused(
            hypervisor,
            snapshot,
            snapshot.map()?,
            attachments,
            Box::new(()),
        )?;
        vm.process_vsock();
        vm.resume().map(|()| vm)
    }

    /// As [`boot`](Self::boot), but the guest waits for [`resume`](Self::resume).
    pub fn boot_paused(
        hypervisor: &Hypervisor,
        config: &BootConfig,
        attachments: Attachments,
        observer: Box<dyn Observer>,
    ) -> Result<Self> {
        check_shape(config.cpus, config.memory)?;
        let cpu = &hypervisor.cpu().offered;
        let ram = Ram::zeroed(config.memory)?;
        let (platform, vcpus) = create_vm_and_vcpus(hypervisor, &ram, cpu, config.cpus)?;
        let bus = Bus::new(platform, ram, attachments, None)?;
        arch::set_boot_registers(
            &vcpus,
            arch::load_linux(bus.ram.regions(), config, bus.virtio_count())?,
        )?;
        Self::new(hypervisor, bus, observer, vcpus, cpu)
    }

    /// As [`restore`](Self::restore), but the guest waits for [`resume`](Self::resume). `memory` is an
    /// untouched [mapping](Snapshot::map) of `snapshot`, and the caller has [checked](Snapshot::check_cpu) the CPU.
    pub fn restore_paused(
        hypervisor: &Hypervisor,
        snapshot: &Snapshot,
        memory: Ram,
        attachments: Attachments,
        observer: Box<dyn Observer>,
    ) -> Result<Self> {
        let state = snapshot.state();
        let (platform, vcpus) =
            create_vm_and_vcpus(hypervisor, &memory, &state.cpu, state.vcpus.len() as u8)?;
        for (vcpu, saved) in vcpus.iter().zip(&state.vcpus) {
            saved.restore(vcpu, hypervisor.cpu())?;
        }
        platform.restore(&state.platform)?;
        let bus = Bus::new(platform, memory, attachments, Some(snapshot))?;
        Self::new(hypervisor, bus, observer, vcpus, &state.cpu)
    }

    fn new(
        hypervisor: &Hypervisor,
        bus: Bus,
        observer: Box<dyn Observer>,
        paused: Vec<VcpuFd>,
        cpu: &GuestCpu,
    ) -> Result<Self> {
        Ok(Self {
            shared: SharedState::new(bus, observer)?,
            execution: Mutex::new(Execution {
                paused,
                threads: Threads::default(),
            }),
            hypervisor: hypervisor.clone(),
            cpu: cpu.clone(),
        })
    }

    /// Runs the vsock device once. Call it before a restored guest's first run, so that the guest
    /// finds what the host has sent in its receive queue.
    pub fn process_vsock(&self) {
        if let Err(fault) = self.shared.bus.vsock.process() {
            self.shared.stop(fault);
        }
    }

    /// Starts the vCPUs' threads, which wait for [`resume`](Self::resume).
    pub fn spawn_vcpu_threads(&self) -> Result<()> {
        let Execution { paused, threads } = &mut *lock(&self.execution);
        threads.spawn_vcpu_threads(&self.shared, paused.len())
    }

    /// Stops the vCPUs and devices until [`resume`](Self::resume). The guest's clock runs on.
    pub fn pause(&self) -> Result<()> {
        self.pause_locked(&mut lock(&self.execution))
    }

    fn pause_locked(&self, execution: &mut Execution) -> Result<()> {
        execution
            .paused
            .extend(execution.threads.pause(&self.shared));
        self.check_alive()
    }

    /// Lets a paused guest run again.
    pub fn resume(&self) -> Result<()> {
        let mut execution = lock(&self.execution);
        self.check_alive()?;
        if execution.threads.are_running() {
            return Ok(());
        }
        let vcpus = std::mem::take(&mut execution.paused);
        vcpus.iter().for_each(Platform::notify_guest_of_pause);
        execution
            .threads
            .start(&self.shared, vcpus)
            .inspect_err(|error| self.shared.stop(StopReason::HostFailure(error.to_string())))
    }

    /// Copies and maps the pages of `set` ahead of the guest, which is paused meanwhile.
    pub fn prefault(&self, set: &WorkingSet, memory: &mut RestoredMemory) -> Result<()> {
        let mut execution = lock(&self.execution);
        let was_running = execution.threads.are_running();
        self.pause_locked(&mut execution)?;
        memory
            .prefault(set, &self.shared.bus.ram, &execution.paused[0])
            .during("copy the guest's working set")?;
        drop(execution);
        if was_running { self.resume() } else { Ok(()) }
    }

    /// Pauses the guest and writes a snapshot to the new folder `folder`, whole or not at all.
    /// The guest stays paused.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let writable_disks = self
            .shared
            .bus
            .disks
            .iter()
            .filter(|disk| disk.writable)
            .count();
        snapshot::publish(folder.as_ref(), writable_disks, |files| {
            self.save_into(files, PageMap::open_own().as_ref())
        })
    }

    /// As [`save`](Self::save), into files that are open already. Without `map`, all memory has to be read.
    pub fn save_into(&self, files: &SnapshotFiles, map: Option<&PageMap>) -> Result<()> {
        let mut execution = lock(&self.execution);
        self.pause_locked(&mut execution)?;
        let bus = &self.shared.bus;
        let mut state = self.state(&execution)?;
        let disks = bus.disks.iter().zip(&mut state.disks);
        for ((disk, saved), file) in disks.filter(|(disk, _)| disk.writable).zip(&files.layers) {
            saved.layer = Some(
                disk.device
                    .save_layer(file)
                    .during("save a disk's changes")?,
            );
        }
        state.zero_runs =
            memory::save(&bus.ram, map, &files.memory).during("save the guest's memory")?;
        state.write(&files.state)
    }

    /// The paused machine's state, without disk layers or runs of zeros.
    fn state(&self, execution: &Execution) -> Result<State> {
        let bus = &self.shared.bus;
        let vcpus = execution
            .paused
            .iter()
            .map(|vcpu| VcpuState::save(vcpu, self.hypervisor.cpu()));
        let disks = bus.disks.iter().map(|disk| DiskState {
            device: disk.device.save(),
            layer: None,
        });
        Ok(State {
            cpu: self.cpu.clone(),
            memory_size: bus.ram.size(),
            vcpus: vcpus.collect::<Result<_>>()?,
            platform: bus.platform.save()?,
            serial: bus.serial.save(),
            vsock: bus.vsock.save(),
            disks: disks.collect(),
            zero_runs: Vec::new(),
        })
    }

    /// Opens a vsock stream to `port` in the guest. If nothing listens there, it ends at once.
    pub fn connect(&self, port: u32) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair().during("create a socket pair")?;
        self.connect_stream(port, theirs).map(|()| ours)
    }

    /// As [`connect`](Self::connect), with the host's end of the stream given.
    pub fn connect_stream(&self, port: u32, stream: UnixStream) -> Result<()> {
        // Connecting may write to guest memory, so it must not overlap a save.
        let _execution = lock(&self.execution);
        if let Err(fault) = self.shared.bus.vsock.connect(port, stream) {
            self.shared.stop(fault);
        }
        self.check_alive()
    }

    /// Types `bytes` on the serial console, and returns how many fitted in its small buffer.
    pub fn send_console_input(&self, bytes: &[u8]) -> usize {
        let _execution = lock(&self.execution);
        self.shared.bus.serial.send_input(bytes)
    }

    /// The last 8 KiB of console output, with control characters escaped.
    pub fn console_tail(&self) -> String {
        self.shared.bus.console.text()
    }

    /// Ends the guest.
    pub fn kill(&self) {
        self.shared.stop(StopReason::Killed);
    }

    /// Waits for the guest to end.
    pub fn wait(&self) -> StopReason {
        loop {
            if let Some(reason) = self.wait_timeout(Duration::MAX) {
                return reason;
            }
        }
    }

    /// Waits for the guest to end, for at most `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<StopReason> {
        self.shared.wait_for_stop(timeout).map(|stop| stop.reason)
    }

    fn check_alive(&self) -> Result<()> {
        match self.wait_timeout(Duration::ZERO) {
            Some(reason) => Err(Error::stopped(reason, self.console_tail())),
            None => Ok(()),
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        lock(&self.execution).threads.join(&self.shared);
    }
}

impl std::fmt::Debug for Vm {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Vm")
            .field("memory_size", &self.shared.bus.ram.size())
            .finish_non_exhaustive()
    }
}

/// Memory is registered first: on some hosts a slot added after an in-kernel device waits milliseconds.
fn create_vm_and_vcpus(
    hypervisor: &Hypervisor,
    memory: &Ram,
    cpu: &GuestCpu,
    count: u8,
) -> Result<(Platform, Vec<VcpuFd>)> {
    let vm = hypervisor::create_vm(hypervisor.kvm())?;
    memory.register(&vm)?;
    let platform = Platform::new(vm, memory.regions().clone(), memory.reservation())?;
    let vcpus = (0..count).map(|id| {
        let vcpu = platform.vm.create_vcpu(id.into()).during("create a vCPU")?;
        hypervisor.cpu().configure_vcpu(cpu, &vcpu, id, count)?;
        kick::enable(&vcpu).during("set a vCPU's signal mask")?;
        Ok(vcpu)
    });
    let vcpus = vcpus.collect::<Result<_>>()?;
    Ok((platform, vcpus))
}
