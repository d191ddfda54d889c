//! The threads of a running VM. Pausing ends those of the devices, and gets the vCPUs back from
//! theirs: holding those proves that nothing is running.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use kvm_ioctls::VcpuFd;
use spacelet_devices::Polled;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::bus::{Bus, misbehaved};
use super::kick::{self, Kicker};
use super::memory::Ram;
use crate::StopReason;
use crate::error::{During, Result};
use crate::util::lock;

const FIRST_EXIT_PATIENCE: Duration = Duration::from_millis(1);

/// Hears of a VM's milestones, on the thread that reached them.
pub(crate) trait Observer: Send + Sync {
    /// The guest has caused its first exit, which has been served.
    fn first_exit(&self, _vcpu: &VcpuFd, _ram: &Ram) {}
    fn stopped(&self, _reason: &StopReason, _console: &dyn Fn() -> String) {}
}

impl Observer for () {}

/// What a VM's threads share.
pub(super) struct Shared {
    pub(super) bus: Bus,
    observer: Box<dyn Observer>,
    has_exited: AtomicBool,
    /// The thread that made the VM, which may be waiting for that.
    starter: Thread,
    halting: AtomicBool,
    /// Readable while `halting`, to wake the device threads.
    halt_event: EventFd,
    kickers: Mutex<Vec<Kicker>>,
    stop: Mutex<Option<StopReason>>,
    stop_changed: Condvar,
}

impl Shared {
    pub(super) fn new(bus: Bus, observer: Box<dyn Observer>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            bus,
            observer,
            has_exited: AtomicBool::new(false),
            starter: thread::current(),
            halting: AtomicBool::new(false),
            halt_event: EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).during("create an eventfd")?,
            kickers: Mutex::default(),
            stop: Mutex::default(),
            stop_changed: Condvar::new(),
        }))
    }

    /// Ends the guest for good. The first reason stands.
    pub(super) fn stop(&self, reason: StopReason) {
        let mut stop = lock(&self.stop);
        if stop.is_none() {
            self.observer
                .stopped(stop.insert(reason), &|| self.bus.console.text());
            self.stop_changed.notify_all();
        }
        drop(stop);
        self.halt();
    }

    pub(super) fn wait_for_stop(&self, timeout: Duration) -> Option<StopReason> {
        let waited = self
            .stop_changed
            .wait_timeout_while(lock(&self.stop), timeout, |stop| stop.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.clone()
    }

    /// Tells every thread to end.
    fn halt(&self) {
        let mut kickers = lock(&self.kickers);
        self.halting.store(true, Ordering::SeqCst);
        // It fails only if the counter is full, and then it is readable already.
        let _ = self.halt_event.write(1);
        kickers.drain(..).for_each(Kicker::kick);
    }

    /// Starting more threads meanwhile would hold up the vCPU's page faults.
    fn await_first_exit(&self) {
        if !self.has_exited.load(Ordering::Relaxed) {
            thread::park_timeout(FIRST_EXIT_PATIENCE);
        }
    }

    fn goes_on(&self) -> bool {
        !self.halting.load(Ordering::SeqCst)
    }
}

#[derive(Default)]
pub(super) struct Threads {
    vcpus: Vec<VcpuThread>,
    /// How many of those have their vCPU.
    running: usize,
    devices: Vec<JoinHandle<()>>,
}

/// It outlasts pauses. Before Linux 6.13, a vCPU that changes threads waits for an RCU grace period.
struct VcpuThread {
    hand_over: Sender<VcpuFd>,
    take_back: Receiver<VcpuFd>,
    thread: JoinHandle<()>,
}

impl VcpuThread {
    fn spawn(id: usize, shared: Arc<Shared>) -> Result<Self> {
        let ((hand_over, given), (give_back, take_back)) = (mpsc::channel(), mpsc::channel());
        let work = move || {
            for (round, vcpu) in given.iter().enumerate() {
                if round > 0 {
                    kick::clear();
                }
                let _ = give_back.send(run_vcpu(vcpu, &shared));
            }
        };
        Ok(Self {
            hand_over,
            take_back,
            thread: kick::spawn(format!("vcpu{id}"), work).during("start a vCPU thread")?,
        })
    }
}

impl Threads {
    /// Starts them all. After an error some may be running, until [`halt`](Self::halt).
    pub(super) fn start(&mut self, shared: &Arc<Shared>, vcpus: Vec<VcpuFd>) -> Result<()> {
        // Held throughout, so that a halt comes either before all threads or after them all.
        let mut kickers = lock(&shared.kickers);
        if lock(&shared.stop).is_some() {
            return Ok(());
        }
        if shared.halting.swap(false, Ordering::SeqCst) {
            shared.halt_event.read().during("reset an eventfd")?;
        }
        for (id, vcpu) in vcpus.into_iter().enumerate() {
            if id == self.vcpus.len() {
                self.vcpus.push(VcpuThread::spawn(id, shared.clone())?);
            }
            kickers.push(Kicker::new(&self.vcpus[id].thread));
            // If its thread has panicked, the guest is stopped at the next pause.
            let _ = self.vcpus[id].hand_over.send(vcpu);
            self.running += 1;
        }
        shared.await_first_exit();
        // Disks have a thread of their own, so that a slow one can't hold up the vsock.
        self.start_devices("vsock", shared, |bus| vec![&bus.vsock])?;
        self.start_devices("disks", shared, |bus| {
            bus.disks
                .iter()
                .map(|disk| &disk.device as &dyn Polled)
                .collect()
        })
    }

    fn start_devices(
        &mut self,
        name: &str,
        shared: &Arc<Shared>,
        pick: fn(&Bus) -> Vec<&dyn Polled>,
    ) -> Result<()> {
        let shared = shared.clone();
        let work = move || {
            if let Err(error) = run_devices(pick(&shared.bus), &shared) {
                shared.stop(cannot_poll(error));
            }
        };
        self.devices
            .push(kick::spawn(name.into(), work).during("start a device thread")?);
        Ok(())
    }

    pub(super) fn are_running(&self) -> bool {
        self.running > 0
    }

    /// Returns the vCPUs, each between two instructions.
    pub(super) fn halt(&mut self, shared: &Shared) -> Vec<VcpuFd> {
        shared.halt();
        let panicked = || shared.stop(StopReason::HostFailure("a thread panicked".into()));
        let vcpus = self.vcpus[..std::mem::take(&mut self.running)].iter();
        let vcpus = vcpus.filter_map(|it| it.take_back.recv().map_err(|_| panicked()).ok());
        let vcpus = vcpus.collect();
        for thread in self.devices.drain(..) {
            thread.join().unwrap_or_else(|_| panicked());
        }
        vcpus
    }

    /// Ends them all, for good.
    pub(super) fn join(&mut self, shared: &Shared) {
        self.halt(shared);
        for vcpu in self.vcpus.drain(..) {
            drop(vcpu.hand_over);
            let _ = vcpu.thread.join();
        }
    }
}

fn run_vcpu(mut vcpu: VcpuFd, shared: &Shared) -> VcpuFd {
    let mut run = || {
        while shared.goes_on() {
            step(&mut vcpu, shared)?;
        }
        // After a port or MMIO exit the instruction is unfinished, and may take further exits.
        vcpu.set_kvm_immediate_exit(1);
        while step(&mut vcpu, shared)? {}
        vcpu.set_kvm_immediate_exit(0);
        Ok(())
    };
    run().unwrap_or_else(|reason| shared.stop(reason));
    vcpu
}

/// Enters the guest once. True if it caused an exit, false if it was interrupted.
fn step(vcpu: &mut VcpuFd, shared: &Shared) -> Result<bool, StopReason> {
    match vcpu.run() {
        Ok(exit) => {
            shared.bus.handle(exit)?;
            if !shared.has_exited.load(Ordering::Relaxed)
                && !shared.has_exited.swap(true, Ordering::Relaxed)
            {
                shared.observer.first_exit(vcpu, shared.bus.platform.ram());
                shared.starter.unpark();
            }
            Ok(true)
        }
        Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => Ok(false),
        Err(error) => Err(StopReason::HostFailure(format!("KVM_RUN failed: {error}"))),
    }
}

fn run_devices(devices: Vec<&dyn Polled>, shared: &Shared) -> event_manager::Result<()> {
    let mut manager = EventManager::new_with_capacity(devices.len() + 1)?;
    manager.add_subscriber(Subscriber { devices, shared });
    while shared.goes_on() {
        manager.run()?;
    }
    Ok(())
}

fn cannot_poll(error: event_manager::Error) -> StopReason {
    StopReason::HostFailure(format!("cannot wait for devices: {error}"))
}

/// An event's data is an index into `devices`; one past them is the halt event.
struct Subscriber<'a> {
    devices: Vec<&'a dyn Polled>,
    shared: &'a Shared,
}

impl MutEventSubscriber for Subscriber<'_> {
    fn init(&mut self, operations: &mut EventOps) {
        let devices = self
            .devices
            .iter()
            .map(|device| device.ready_fd().as_raw_fd());
        for (index, fd) in (0..).zip(devices.chain([self.shared.halt_event.as_raw_fd()])) {
            if let Err(error) = operations.add(Events::with_data_raw(fd, index, EventSet::IN)) {
                self.shared.stop(cannot_poll(error));
            }
        }
    }

    fn process(&mut self, events: Events, _: &mut EventOps) {
        if let Some(Err(fault)) = self
            .devices
            .get(events.data() as usize)
            .map(|device| device.process())
        {
            self.shared.stop(misbehaved(fault));
        }
    }
}
