//! The threads of a running VM. A thread works only while it holds a token, such as its vCPU.
//! A pause takes every token back, which proves that nothing is running.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use kvm_ioctls::VcpuFd;
use spacelet_error::{During, Result, StopReason, lock};

use super::kick::{self, Kicker};
use super::observer::ThreadRole;
use super::poller::serve_devices;
use super::shared::SharedState;
use crate::stop::Stop;

const DEVICE_THREADS: [(&str, ThreadRole); 2] =
    [("vsock", ThreadRole::Vsock), ("disks", ThreadRole::Disks)];

#[derive(Default)]
pub(super) struct Threads {
    vcpus: Vec<PausableThread<VcpuFd>>,
    devices: Vec<PausableThread<()>>,
}

/// A thread that works while it holds a `T`. It is kept across pauses: before Linux 6.13, a vCPU that
/// changes threads waits for an RCU grace period, and a new thread needs a new seccomp filter.
struct PausableThread<T> {
    resume_sender: Sender<T>,
    pause_receiver: Receiver<T>,
    is_running: bool,
    handle: JoinHandle<()>,
}

impl<T: Send + 'static> PausableThread<T> {
    /// `work` takes each `T` from the receiver, and sends it back at the next pause.
    fn spawn(
        name: String,
        shared: &Arc<SharedState>,
        work: impl FnOnce(&SharedState, &Receiver<T>, &Sender<T>) -> Result<(), Stop> + Send + 'static,
    ) -> Result<Self> {
        let (resume_sender, resumes) = mpsc::channel();
        let (pauses, pause_receiver) = mpsc::channel();
        let shared = shared.clone();
        let work =
            move || work(&shared, &resumes, &pauses).unwrap_or_else(|cause| shared.stop(cause));
        Ok(Self {
            resume_sender,
            pause_receiver,
            is_running: false,
            handle: kick::spawn(name, work).during("start a thread")?,
        })
    }

    fn resume(&mut self, token: T) {
        // If the thread has panicked, the guest is stopped at the next pause.
        let _ = self.resume_sender.send(token);
        self.is_running = true;
    }

    fn wait_for_pause(&mut self, shared: &SharedState) -> Option<T> {
        if !std::mem::take(&mut self.is_running) {
            return None;
        }
        // The thread may be parked by the disk throttle.
        self.handle.thread().unpark();
        let panicked = |_| shared.stop(StopReason::HostFailure("a thread panicked".into()));
        self.pause_receiver.recv().map_err(panicked).ok()
    }

    fn join(self) {
        drop(self.resume_sender);
        let _ = self.handle.join();
    }
}

impl Threads {
    pub(super) fn spawn_vcpu_threads(
        &mut self,
        shared: &Arc<SharedState>,
        count: usize,
    ) -> Result<()> {
        let (pending, all_started) = mpsc::channel();
        for id in self.vcpus.len()..count {
            let pending = pending.clone();
            let work = move |shared: &_, resumes: &_, pauses: &_| {
                serve_vcpu(pending, shared, resumes, pauses)
            };
            self.vcpus
                .push(PausableThread::spawn(format!("vcpu{id}"), shared, work)?);
        }
        drop(pending);
        // No vCPU may run before the observer has seen every thread. A single thread
        // needs no wait, since it calls the observer before it runs its own vCPU.
        if count > 1 {
            let _ = all_started.recv();
        }
        Ok(())
    }

    /// Sets every thread working. After an error some may be running, until [`pause`](Self::pause).
    pub(super) fn start(&mut self, shared: &Arc<SharedState>, vcpus: Vec<VcpuFd>) -> Result<()> {
        self.spawn_vcpu_threads(shared, vcpus.len())?;
        // Held throughout, so that a pause request comes before all threads resume or after.
        let mut kickers = lock(&shared.kickers);
        if lock(&shared.stop).is_some() {
            return Ok(());
        }
        if shared.pause_requested.swap(false, Ordering::SeqCst) {
            shared.pause_event.read().during("reset an eventfd")?;
        }
        for (thread, vcpu) in self.vcpus.iter_mut().zip(vcpus) {
            kickers.push(Kicker::new(&thread.handle));
            thread.resume(vcpu);
        }
        shared.wait_for_first_exit();
        for (index, (name, role)) in DEVICE_THREADS.into_iter().enumerate() {
            if index == self.devices.len() {
                let work = move |shared: &_, resumes: &_, pauses: &_| {
                    serve_devices(role, shared, resumes, pauses)
                };
                self.devices
                    .push(PausableThread::spawn(name.into(), shared, work)?);
            }
            self.devices[index].resume(());
        }
        Ok(())
    }

    pub(super) fn are_running(&self) -> bool {
        self.vcpus.iter().any(|thread| thread.is_running)
    }

    /// Returns the vCPUs, each between two instructions.
    pub(super) fn pause(&mut self, shared: &SharedState) -> Vec<VcpuFd> {
        shared.request_pause();
        let vcpus = Vec::from_iter(
            self.vcpus
                .iter_mut()
                .filter_map(|thread| thread.wait_for_pause(shared)),
        );
        for thread in &mut self.devices {
            thread.wait_for_pause(shared);
        }
        vcpus
    }

    /// Ends every thread.
    pub(super) fn join(&mut self, shared: &SharedState) {
        self.pause(shared);
        self.vcpus.drain(..).for_each(PausableThread::join);
        self.devices.drain(..).for_each(PausableThread::join);
    }
}

fn serve_vcpu(
    pending: Sender<()>,
    shared: &SharedState,
    resumes: &Receiver<VcpuFd>,
    pauses: &Sender<VcpuFd>,
) -> Result<(), Stop> {
    shared.observer.before_first_work(ThreadRole::Vcpu)?;
    drop(pending);
    for (round, vcpu) in resumes.iter().enumerate() {
        if round > 0 {
            kick::clear();
        }
        let _ = pauses.send(run_vcpu(vcpu, shared));
    }
    Ok(())
}

fn run_vcpu(mut vcpu: VcpuFd, shared: &SharedState) -> VcpuFd {
    let mut run = || {
        while shared.should_run() {
            enter_guest(&mut vcpu, shared)?;
        }
        // After a port or MMIO exit the instruction is unfinished, and may take further exits.
        vcpu.set_kvm_immediate_exit(1);
        while enter_guest(&mut vcpu, shared)? {}
        vcpu.set_kvm_immediate_exit(0);
        Ok(())
    };
    run().unwrap_or_else(|cause: Stop| shared.stop(cause));
    vcpu
}

/// Enters the guest once. Returns true if the guest caused an exit, false if a kick interrupted it.
fn enter_guest(vcpu: &mut VcpuFd, shared: &SharedState) -> Result<bool, Stop> {
    match vcpu.run() {
        Ok(exit) => {
            shared.bus.handle_exit(exit)?;
            if !shared.saw_first_exit.load(Ordering::Relaxed)
                && !shared.saw_first_exit.swap(true, Ordering::Relaxed)
            {
                shared.observer.after_first_exit(vcpu, &shared.bus.ram);
                shared.starter.unpark();
            }
            Ok(true)
        }
        Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => Ok(false),
        Err(error) => Err(StopReason::HostFailure(format!("KVM_RUN failed: {error}")).into()),
    }
}
