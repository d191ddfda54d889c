//! The vsock device's queues and packets, with a host that does what it likes with its ends.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use spacelet_devices::{DeviceError, PollableDevice, Vsock};

use crate::Harness;
use crate::choices::{Choices, random_seeds};
use crate::guest::socket::*;
use crate::guest::vsock::{HOST_PORT, LISTENING, RECEIVE, TRANSMIT};
use crate::host::{Host, socket_pair, stored};
use crate::hostile::{HostileDriver, driver};

/// The vsock device's queues and packets.
pub const VSOCK: Harness = Harness {
    check,
    seeds: random_seeds,
    // Each stream's window, in the device and in copies of its state.
    heap: (4 << 20) + 5 * MAX_HOST_ENDS * (128 << 10),
};

const MAX_HOST_ENDS: usize = 8;
/// The port that the device gives the first stream that the host opens.
const FIRST_HOST_PORT: u32 = 1 << 30;

struct Machine {
    hostile: HostileDriver<Vsock>,
    host: Arc<Host>,
    ends: Vec<UnixStream>,
}

fn check(bytes: &[u8]) -> bool {
    let mut input = Choices(bytes);
    let host = Arc::<Host>::default();
    let driver = driver(|memory, line| Vsock::new(host.clone(), memory, line).unwrap());
    let mut machine = Machine {
        hostile: HostileDriver::new(driver, &mut input),
        host,
        ends: Vec::new(),
    };
    while !input.is_empty() {
        if machine.step(&mut input).is_err() {
            return false;
        }
    }
    machine.hostile.finished[RECEIVE] > 0
}

impl Machine {
    fn step(&mut self, input: &mut Choices<'_>) -> Result<(), DeviceError> {
        match input.below(32) {
            0..13 => {
                self.transmit(input);
                if !input.rarely() {
                    self.hostile.kick(TRANSMIT)?;
                }
            }
            13..19 => {
                let len = input.mostly(&[3776, HEADER_LEN as u64 + 1, 100, 20_000], 2);
                (0..input.pick(&[1, 2, 20])).for_each(|_| {
                    self.hostile
                        .offer(RECEIVE, &[], [0, len], &mut Choices(input.0));
                });
                self.hostile.kick(RECEIVE)?;
            }
            19..26 => {
                self.use_host_end(input);
                self.hostile.run_checked(|_| Ok(()))?;
            }
            26 | 27 => {
                let (ours, devices) = socket_pair();
                self.ends.push(ours);
                self.hostile
                    .run_checked(|driver| driver.device.connect(LISTENING, devices))?;
            }
            28 | 29 => self.hostile.corrupt_queue(input),
            30 => self.hostile.restart(input),
            _ => self.restore(input)?,
        }
        self.ends
            .extend(std::iter::from_fn(|| self.host.next_accepted()));
        self.ends
            .drain(..self.ends.len().saturating_sub(MAX_HOST_ENDS));
        Ok(())
    }

    fn transmit(&mut self, input: &mut Choices<'_>) {
        let (guest_port, host_port) = input.pick(&[
            (1024, HOST_PORT),
            (1024, HOST_PORT),
            (1025, HOST_PORT),
            (LISTENING, FIRST_HOST_PORT),
            (LISTENING, FIRST_HOST_PORT + 1),
            (1024, Host::REFUSED),
            (u32::MAX, u32::MAX),
        ]);
        let ops = [REQUEST, DATA, DATA, DATA, RESPONSE, SHUTDOWN, RESET];
        let ops = [&ops[..], &[CREDIT_UPDATE, CREDIT_REQUEST, 0]].concat();
        let packet = Packet {
            host_cid: input.mostly(&[2], 8),
            host_port,
            guest_port,
            kind: input.mostly(&[1], 2) as u16,
            op: input.pick(&ops),
            flags: input.mostly(&[1, 2, 3], 4) as u32,
            buf_alloc: input.mostly(&[256 << 10, 4096, 1, 0, u32::MAX.into()], 4) as u32,
            fwd_cnt: input.mostly(&[0, 0, 1, 100, u32::MAX.into()], 4) as u32,
            payload: Vec::new(),
        };
        let mut header = packet.encode();
        let len = input.mostly(&[0, 100, 9000, 65_536], 2);
        header[..8].copy_from_slice(&input.mostly(&[3], 8).to_le_bytes());
        header[24..28].copy_from_slice(&input.mostly(&[len], 4).to_le_bytes()[..4]);
        self.hostile.offer(TRANSMIT, &header, [len, 0], input);
    }

    /// Any of these may fail, since the device may have closed its end.
    fn use_host_end(&mut self, input: &mut Choices<'_>) {
        let index = input.below(self.ends.len().max(1));
        let Some(mut end) = self.ends.get(index) else {
            return;
        };
        let len = input.pick(&[1, 100, 5000, 60_000]);
        match input.below(8) {
            0..3 => drop(end.write(&vec![0xd7; len])),
            3..5 => drop(end.read(&mut vec![0; len])),
            5 => drop(end.shutdown(Shutdown::Write)),
            6 => drop(end.shutdown(Shutdown::Read)),
            _ => drop(self.ends.remove(index)),
        }
    }

    /// Whatever the guest has done, the device must accept its own state.
    fn restore(&mut self, input: &mut Choices<'_>) -> Result<(), DeviceError> {
        self.host = Arc::default();
        self.ends = Vec::from_iter((0..input.below(4)).map(|_| self.host.prepare()));
        self.hostile.run_checked(|driver| {
            let state = stored(&driver.device.save());
            let memory = driver.memory.clone();
            let line = driver.line.clone();
            let device = Vsock::restore(&state, self.host.clone(), memory, line);
            driver.device = Arc::new(device.unwrap());
            driver.device.process()
        })
    }
}
