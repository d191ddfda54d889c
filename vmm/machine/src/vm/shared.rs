//! The state that a VM's threads share: its devices, and whether it should pause or has stopped.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::Duration;

use spacelet_error::{During, Result, lock};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::bus::Bus;
use super::kick::Kicker;
use super::observer::Observer;
use crate::stop::Stop;

const FIRST_EXIT_TIMEOUT: Duration = Duration::from_millis(1);

pub(super) struct SharedState {
    pub(super) bus: Bus,
    pub(super) observer: Box<dyn Observer>,
    pub(super) saw_first_exit: AtomicBool,
    /// The thread that created the VM, which may be waiting for the first exit.
    pub(super) starter: Thread,
    pub(super) pause_requested: AtomicBool,
    /// Readable while `pause_requested`, to wake the device threads.
    pub(super) pause_event: EventFd,
    pub(super) kickers: Mutex<Vec<Kicker>>,
    pub(super) stop: Mutex<Option<Stop>>,
    stop_changed: Condvar,
}

impl SharedState {
    pub(super) fn new(bus: Bus, observer: Box<dyn Observer>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            bus,
            observer,
            saw_first_exit: AtomicBool::new(false),
            starter: thread::current(),
            pause_requested: AtomicBool::new(false),
            pause_event: EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).during("create an eventfd")?,
            kickers: Mutex::default(),
            stop: Mutex::default(),
            stop_changed: Condvar::new(),
        }))
    }

    /// Ends the guest. Only the first cause is kept.
    pub(super) fn stop(&self, cause: impl Into<Stop>) {
        let mut stop = lock(&self.stop);
        if stop.is_none() {
            let console = || self.bus.console.text();
            self.observer.stopped(
                &stop.insert(cause.into()).reason,
                &console,
                self.bus.writable_disk(),
            );
            self.stop_changed.notify_all();
        }
        drop(stop);
        self.request_pause();
    }

    pub(super) fn wait_for_stop(&self, timeout: Duration) -> Option<Stop> {
        self.stop_changed
            .wait_timeout_while(lock(&self.stop), timeout, |stop| stop.is_none())
            .unwrap_or_else(PoisonError::into_inner)
            .0
            .clone()
    }

    /// Tells every thread to stop working.
    pub(super) fn request_pause(&self) {
        let mut kickers = lock(&self.kickers);
        self.pause_requested.store(true, Ordering::SeqCst);
        // This fails only if the counter is full, and then the eventfd is readable already.
        let _ = self.pause_event.write(1);
        kickers.drain(..).for_each(Kicker::kick);
    }

    /// Waits briefly for the guest's first exit. Starting threads before then would delay the
    /// vCPU's page faults.
    pub(super) fn wait_for_first_exit(&self) {
        if !self.saw_first_exit.load(Ordering::Relaxed) {
            thread::park_timeout(FIRST_EXIT_TIMEOUT);
        }
    }

    pub(super) fn should_run(&self) -> bool {
        !self.pause_requested.load(Ordering::SeqCst)
    }
}
