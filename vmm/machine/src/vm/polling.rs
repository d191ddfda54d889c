//! What a device thread does: waits for its devices to have work, and has them do it.

use std::os::fd::AsRawFd;
use std::thread;
use std::time::Instant;

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use spacelet_devices::Polled;
use spacelet_error::StopReason;

use super::bus::stop_reason;
use super::observer::Role;
use super::shared::Shared;
use super::throttle::Throttle;

pub(super) struct Poller<'a> {
    manager: EventManager<Subscriber<'a>>,
    throttle: Option<Throttle>,
    shared: &'a Shared,
}

impl<'a> Poller<'a> {
    pub(super) fn new(role: Role, shared: &'a Shared) -> Result<Self, StopReason> {
        let bus = &shared.bus;
        let (devices, throttle) = match role {
            Role::Disks => (
                Vec::from_iter(bus.disks.iter().map(|it| &it.device as &dyn Polled)),
                Throttle::new(bus.disk_rate, Instant::now()),
            ),
            _ => (vec![&bus.vsock as _], None),
        };
        let mut manager =
            EventManager::new_with_capacity(devices.len() + 1).map_err(cannot_poll)?;
        manager.add_subscriber(Subscriber {
            devices,
            shared,
            unannounced: Some(role),
        });
        Ok(Self {
            manager,
            throttle,
            shared,
        })
    }

    /// Returns at the next halt.
    pub(super) fn run(&mut self) -> Result<(), StopReason> {
        while self.shared.goes_on() {
            let rest = self.throttle.as_ref().map(|it| it.rest(Instant::now()));
            if let Some(rest) = rest.filter(|rest| !rest.is_zero()) {
                thread::park_timeout(rest);
                continue;
            }
            self.manager.run().map_err(cannot_poll)?;
            if let Some(throttle) = &mut self.throttle {
                for disk in &self.shared.bus.disks {
                    throttle.charge(disk.device.take_served(), Instant::now());
                }
            }
        }
        Ok(())
    }
}

fn cannot_poll(error: event_manager::Error) -> StopReason {
    StopReason::HostFailure(format!("cannot wait for devices: {error}"))
}

/// An event's data is an index into `devices`; one past them is the halt event.
struct Subscriber<'a> {
    devices: Vec<&'a dyn Polled>,
    shared: &'a Shared,
    /// Until its first work, which a short program may never cause.
    unannounced: Option<Role>,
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
        let Some(device) = self.devices.get(events.data() as usize) else {
            return;
        };
        let observer = &self.shared.observer;
        let announced = self
            .unannounced
            .take()
            .map_or(Ok(()), |role| observer.first_work(role));
        if let Err(reason) = announced.and_then(|()| device.process().map_err(stop_reason)) {
            self.shared.stop(reason);
        }
    }
}
