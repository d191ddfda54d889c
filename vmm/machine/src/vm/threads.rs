//! The threads of a running VM. Pausing gets back from each what it needs to work, such as its vCPU:
//! holding those proves that nothing is running.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use kvm_ioctls::VcpuFd;
use spacelet_error::{During, Result, StopReason, lock};

use super::kick::{self, Kicker};
use super::observer::Role;
use super::polling::Poller;
use super::shared::Shared;

const DEVICE_THREADS: [(&str, Role); 2] = [("vsock", Role::Vsock), ("disks", Role::Disks)];

#[derive(Default)]
pub(super) struct Threads {
    vcpus: Vec<Runner<VcpuFd>>,
    devices: Vec<Runner<()>>,
}

/// A thread that works while it holds a `T`. It outlasts pauses: before Linux 6.13, a vCPU that
/// changes threads waits for an RCU grace period, and a worker's new thread needs a new filter.
struct Runner<T> {
    hand_over: Sender<T>,
    take_back: Receiver<T>,
    is_running: bool,
    thread: JoinHandle<()>,
}

impl<T: Send + 'static> Runner<T> {
    /// `work` takes each `T` from the receiver, and sends it back at the next halt.
    fn spawn(
        name: String,
        shared: &Arc<Shared>,
        work: impl FnOnce(&Shared, &Receiver<T>, &Sender<T>) -> Result<(), StopReason> + Send + 'static,
    ) -> Result<Self> {
        let ((hand_over, given), (give_back, take_back)) = (mpsc::channel(), mpsc::channel());
        let shared = shared.clone();
        let work = move || work(&shared, &given, &give_back).unwrap_or_else(|why| shared.stop(why));
        Ok(Self {
            hand_over,
            take_back,
            is_running: false,
            thread: kick::spawn(name, work).during("start a thread")?,
        })
    }

    fn give(&mut self, token: T) {
        // If its thread has panicked, the guest is stopped at the next pause.
        let _ = self.hand_over.send(token);
        self.is_running = true;
    }

    fn take(&mut self, shared: &Shared) -> Option<T> {
        if !std::mem::take(&mut self.is_running) {
            return None;
        }
        // It may be resting for a throttle.
        self.thread.thread().unpark();
        let panicked = |_| shared.stop(StopReason::HostFailure("a thread panicked".into()));
        self.take_back.recv().map_err(panicked).ok()
    }

    fn join(self) {
        drop(self.hand_over);
        let _ = self.thread.join();
    }
}

impl Threads {
    pub(super) fn ready_vcpus(&mut self, shared: &Arc<Shared>, count: usize) -> Result<()> {
        let (pending, all_started) = mpsc::channel();
        for id in self.vcpus.len()..count {
            let pending = pending.clone();
            let work =
                move |shared: &_, given: &_, back: &_| serve_vcpu(pending, shared, given, back);
            self.vcpus
                .push(Runner::spawn(format!("vcpu{id}"), shared, work)?);
        }
        drop(pending);
        // No vCPU may run before the observer has seen every thread. A single one waits for itself.
        if count > 1 {
            let _ = all_started.recv();
        }
        Ok(())
    }

    /// Starts them all. After an error some may be running, until [`halt`](Self::halt).
    pub(super) fn start(&mut self, shared: &Arc<Shared>, vcpus: Vec<VcpuFd>) -> Result<()> {
        self.ready_vcpus(shared, vcpus.len())?;
        // Held throughout, so that a halt comes either before all threads or after them all.
        let mut kickers = lock(&shared.kickers);
        if lock(&shared.stop).is_some() {
            return Ok(());
        }
        if shared.halting.swap(false, Ordering::SeqCst) {
            shared.halt_event.read().during("reset an eventfd")?;
        }
        for (runner, vcpu) in self.vcpus.iter_mut().zip(vcpus) {
            kickers.push(Kicker::new(&runner.thread));
            runner.give(vcpu);
        }
        shared.await_first_exit();
        for (index, (name, role)) in DEVICE_THREADS.into_iter().enumerate() {
            if index == self.devices.len() {
                let work =
                    move |shared: &_, given: &_, back: &_| serve_devices(role, shared, given, back);
                self.devices.push(Runner::spawn(name.into(), shared, work)?);
            }
            self.devices[index].give(());
        }
        Ok(())
    }

    pub(super) fn are_running(&self) -> bool {
        self.vcpus.iter().any(|runner| runner.is_running)
    }

    /// Returns the vCPUs, each between two instructions.
    pub(super) fn halt(&mut self, shared: &Shared) -> Vec<VcpuFd> {
        shared.halt();
        let vcpus = Vec::from_iter(self.vcpus.iter_mut().filter_map(|it| it.take(shared)));
        for runner in &mut self.devices {
            runner.take(shared);
        }
        vcpus
    }

    /// Ends them all, for good.
    pub(super) fn join(&mut self, shared: &Shared) {
        self.halt(shared);
        self.vcpus.drain(..).for_each(Runner::join);
        self.devices.drain(..).for_each(Runner::join);
    }
}

fn serve_devices(
    role: Role,
    shared: &Shared,
    given: &Receiver<()>,
    back: &Sender<()>,
) -> Result<(), StopReason> {
    let mut poller = Poller::new(role, shared)?;
    for () in given {
        poller.run()?;
        let _ = back.send(());
    }
    Ok(())
}

fn serve_vcpu(
    pending: Sender<()>,
    shared: &Shared,
    given: &Receiver<VcpuFd>,
    back: &Sender<VcpuFd>,
) -> Result<(), StopReason> {
    shared.observer.first_work(Role::Vcpu)?;
    drop(pending);
    for (round, vcpu) in given.iter().enumerate() {
        if round > 0 {
            kick::clear();
        }
        let _ = back.send(run_vcpu(vcpu, shared));
    }
    Ok(())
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
                shared.observer.first_exit(vcpu, &shared.bus.ram);
                shared.starter.unpark();
            }
            Ok(true)
        }
        Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => Ok(false),
        Err(error) => Err(StopReason::HostFailure(format!("KVM_RUN failed: {error}"))),
    }
}
