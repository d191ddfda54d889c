//! The state that a VM's threads share: its devices, and whether it should halt.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::Duration;

use spacelet_error::{During, Result, StopReason, lock};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::bus::Bus;
use super::kick::Kicker;
use super::observer::Observer;

const FIRST_EXIT_PATIENCE: Duration = Duration::from_millis(1);

/// What a VM's threads share.
pub(super) struct Shared {
    pub(super) bus: Bus,
    pub(super) observer: Box<dyn Observer>,
    pub(super) has_exited: AtomicBool,
    /// The thread that made the VM, which may be waiting for that.
    pub(super) starter: Thread,
    pub(super) halting: AtomicBool,
    /// Readable while `halting`, to wake the device threads.
    pub(super) halt_event: EventFd,
    pub(super) kickers: Mutex<Vec<Kicker>>,
    pub(super) stop: Mutex<Option<StopReason>>,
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
            let console = || self.bus.console.text();
            self.observer
                .stopped(stop.insert(reason), &console, self.bus.writable_disk());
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
    pub(super) fn halt(&self) {
        let mut kickers = lock(&self.kickers);
        self.halting.store(true, Ordering::SeqCst);
        // It fails only if the counter is full, and then it is readable already.
        let _ = self.halt_event.write(1);
        kickers.drain(..).for_each(Kicker::kick);
    }

    /// Starting more threads meanwhile would hold up the vCPU's page faults.
    pub(super) fn await_first_exit(&self) {
        if !self.has_exited.load(Ordering::Relaxed) {
            thread::park_timeout(FIRST_EXIT_PATIENCE);
        }
    }

    pub(super) fn goes_on(&self) -> bool {
        !self.halting.load(Ordering::SeqCst)
    }
}
