//! The event loop of a device thread.

use std::os::fd::AsRawFd;
use std::sync::mpsc::{Receiver, Sender};
use std::thread;
use std::time::Instant;

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use spacelet_devices::PollableDevice;
use spacelet_error::StopReason;

use super::observer::ThreadRole;
use super::shared::SharedState;
use super::throttle::Throttle;
use crate::stop::Stop;

/// Serves the devices of `role`, from each message on `resumes` until the next pause, which it
/// confirms on `pauses`.
pub(super) fn serve_devices(
    role: ThreadRole,
    shared: &SharedState,
    resumes: &Receiver<()>,
    pauses: &Sender<()>,
) -> Result<(), Stop> {
    let bus = &shared.bus;
    let (devices, mut throttle) = match role {
        ThreadRole::Disks => (
            Vec::from_iter(
                bus.disks
                    .iter()
                    .map(|disk| &disk.device as &dyn PollableDevice),
            ),
            Throttle::new(bus.disk_rate, Instant::now()),
        ),
        _ => (vec![&bus.vsock as _], None),
    };
    let mut manager = EventManager::new_with_capacity(devices.len() + 1).map_err(poll_failure)?;
    manager.add_subscriber(Subscriber {
        devices,
        shared,
        first_work: Some(role),
    });
    for () in resumes {
        while shared.should_run() {
            if let Some(delay) = throttle
                .as_ref()
                .and_then(|throttle| throttle.delay(Instant::now()))
            {
                thread::park_timeout(delay);
                continue;
            }
            manager.run().map_err(poll_failure)?;
            if let Some(throttle) = &mut throttle {
                for disk in &bus.disks {
                    throttle.charge(disk.device.take_io_counts(), Instant::now());
                }
            }
        }
        let _ = pauses.send(());
    }
    Ok(())
}

fn poll_failure(error: event_manager::Error) -> StopReason {
    StopReason::HostFailure(format!("cannot wait for devices: {error}"))
}

/// An event's data is an index into `devices`; the next index is the pause event.
struct Subscriber<'a> {
    devices: Vec<&'a dyn PollableDevice>,
    shared: &'a SharedState,
    /// Set until the thread's first work, which a short program may never cause.
    first_work: Option<ThreadRole>,
}

impl MutEventSubscriber for Subscriber<'_> {
    fn init(&mut self, operations: &mut EventOps) {
        let devices = self
            .devices
            .iter()
            .map(|device| device.ready_fd().as_raw_fd());
        for (index, fd) in (0..).zip(devices.chain([self.shared.pause_event.as_raw_fd()])) {
            if let Err(error) = operations.add(Events::with_data_raw(fd, index, EventSet::IN)) {
                self.shared.stop(poll_failure(error));
            }
        }
    }

    fn process(&mut self, events: Events, _: &mut EventOps) {
        let Some(device) = self.devices.get(events.data() as usize) else {
            return;
        };
        if let Some(role) = self.first_work.take()
            && let Err(error) = self.shared.observer.before_first_work(role)
        {
            self.shared.stop(error);
        } else if let Err(fault) = device.process() {
            self.shared.stop(fault);
        }
    }
}
