//! Credit, fairness and the cost of small messages on vsock.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use serde_json::json;
use spacelet_devices::PollableDevice;

use crate::guest::socket::*;
use crate::guest::vsock::*;
use crate::host::{DeviceThread, TIMEOUT, edited, is_ready, random_bytes, run_until_idle};

#[test]
fn a_request_and_its_reply_cost_one_packet_each_and_no_thread_hop() {
    let mut guest = Guest::new();
    let (id, mut host) = guest.connect();
    guest.log.clear();
    // In all, several windows' worth.
    for _ in 0..500 {
        host.write_all(&[1; 1000]).unwrap();
        guest.driver.device.process().unwrap();
        assert!(guest.handle_interrupt());
        assert_eq!(guest.read(id), [1; 1000]);
        assert_eq!(guest.write(id, &[2; 1000]), 1000);
        assert_eq!(host.read(&mut [0; 2000]).unwrap(), 1000);
        assert!(!is_ready(&*guest.driver.device));
        assert_eq!(guest.driver.line.take(), 1, "for the transmitted buffers");
        guest.driver.queues[TRANSMIT].collect();
    }
    assert_eq!(guest.log, [(id, DATA); 500]);
}

#[test]
fn answers_a_credit_request() {
    let mut guest = Guest::new();
    let (id, _host) = guest.connect();
    guest.write(id, b"12345");
    guest.send(id, CREDIT_REQUEST, &[]);
    guest.run_until_idle();
    assert_eq!(guest.log, [(id, RESPONSE), (id, CREDIT_UPDATE)]);
    assert_eq!(guest.socket(id).host_forwarded, 5);
}

#[test]
fn sleeps_without_buffers_or_credit_and_wakes_for_them() {
    let mut guest = Guest::with_layout(&[HEADER_LEN + 1]);
    let (id, mut host) = guest.connect_with(1 << 20);
    let layout = std::mem::take(&mut guest.receive_layout);
    host.write_all(&[1; 2000]).unwrap();
    drop(host);
    guest.run_until_idle();
    assert_eq!(guest.socket(id).unread.len(), 256, "one for each buffer");
    guest.receive_layout = layout;
    guest.refill();
    guest.run_until_idle();
    assert_eq!(guest.read(id).len(), 1024, "the most packets left unread");
    guest.run_until_idle();
    assert_eq!(guest.read(id).len(), 976);
}

#[test]
fn ignores_credit_for_bytes_that_it_never_sent() {
    let mut guest = Guest::new();
    let (id, mut host) = guest.connect();
    guest.socket(id).read = 1000;
    guest.send(id, CREDIT_UPDATE, &[]);
    host.write_all(b"x").unwrap();
    guest.run_until_idle();
    assert!(guest.socket(id).unread.is_empty());
}

#[test]
fn a_guest_that_ignores_its_credit_is_reset_with_the_buffering_bounded() {
    let mut guest = Guest::new();
    let (id, host) = guest.connect();
    (0..20).for_each(|_| guest.send(id, DATA, &[1; MAX_PAYLOAD]));
    let (bytes, ended) = guest.drain(&host);
    assert!(ended && guest.socket(id).reset);
    assert_eq!(bytes.len(), 128 << 10);
}

#[test]
fn busy_streams_share_the_buffers() {
    let mut guest = Guest::with_layout(&[HEADER_LEN + 100]);
    let mut streams = [(); 4].map(|()| guest.connect());
    guest.receive_layout.clear();
    for (_, host) in &mut streams {
        host.write_all(&[0; 100_000]).unwrap();
    }
    guest.run_until_idle();
    for (id, _) in streams {
        let packets = guest.socket(id).unread.len();
        assert!(packets.abs_diff(256 / 4) <= 16, "{packets}");
    }
}

#[test]
fn twenty_megabytes_in_small_writes_reach_a_slow_reader() {
    let mut guest = Guest::new();
    let (id, mut host) = guest.connect();
    let data = random_bytes(0, 20_000_000);
    let mut received = Vec::new();
    for (count, piece) in data.chunks(200).enumerate() {
        // The guest reads only when the host is stuck, or after far more than a window's packets.
        while host.write(piece).is_err() {
            received.extend(guest.read_packets(id, 50));
            guest.run_until_idle();
        }
        guest.run_until_idle();
        if count % 2000 == 0 {
            received.extend(guest.read(id));
        }
    }
    while !guest.socket(id).unread.is_empty() {
        received.extend(guest.read(id));
        guest.run_until_idle();
    }
    assert!(received == data);
}

/// One stream of the model test: each side sends `data` to the other.
struct Transfer {
    id: Id,
    host: UnixStream,
    data: Vec<u8>,
    guest_wrote: usize,
    host_wrote: usize,
    guest_received: Vec<u8>,
    host_received: Vec<u8>,
}

impl Transfer {
    /// A stream whose counters all wrap during the transfer.
    fn with_counters_near_wrap(guest: &mut Guest, rng: &mut fastrand::Rng) -> Self {
        let window = [1024, 5000, 64 << 10, DEFAULT_WINDOW, u32::MAX][rng.usize(..5)];
        let (id, _) = guest.connect_with(window);
        let data = random_bytes(rng.u64(..), (window as usize * 40).min(1 << 20));
        let start = u32::MAX - rng.u32(..data.len() as u32);
        let mut state = guest.driver.device.save();
        for counter in ["sent", "guest_read", "forwarded", "announced"] {
            state = edited(&state, &format!("/streams/0/{counter}"), json!(start));
        }
        let socket = guest.socket(id);
        socket.sent = start;
        socket.host_forwarded = start;
        socket.read = start;
        socket.announced = start;
        let host = guest.host.prepare();
        guest.restore(&state).unwrap();
        Self {
            id,
            host,
            data,
            guest_wrote: 0,
            host_wrote: 0,
            guest_received: Vec::new(),
            host_received: Vec::new(),
        }
    }

    fn step(&mut self, guest: &mut Guest, rng: &mut fastrand::Rng) {
        let len = [rng.usize(1..300), rng.usize(1..100_000)][rng.usize(..2)];
        let next = |at: usize| &self.data[at..self.data.len().min(at + len)];
        match rng.usize(..7) {
            0 => self.guest_wrote += guest.write(self.id, next(self.guest_wrote)),
            1 => self.host_wrote += self.host.write(next(self.host_wrote)).unwrap_or(0),
            2 => self
                .guest_received
                .extend(guest.read_packets(self.id, rng.usize(1..40))),
            3 => drop(
                (&self.host)
                    .take(len as u64)
                    .read_to_end(&mut self.host_received),
            ),
            4 => run_until_idle(&*guest.driver.device),
            5 => drop(guest.handle_interrupt()),
            _ if rng.usize(..20) == 0 => self.move_to_a_new_device(guest),
            _ => {}
        }
    }

    /// Saves and restores the device. The host deals with the bytes left in the old sockets: it
    /// reads the guest's bytes, and sends again its own bytes that the device had not read.
    fn move_to_a_new_device(&mut self, guest: &mut Guest) {
        let state = guest.driver.device.save();
        let _ = self.host.read_to_end(&mut self.host_received);
        let sent = serde_json::to_value(&state).unwrap()["streams"][0]["sent"].as_u64();
        let unread = (sent.unwrap() as u32).wrapping_sub(guest.socket(self.id).read);
        self.host_wrote = self.guest_received.len() + unread as usize;
        self.host = guest.host.prepare();
        guest.restore(&state).unwrap();
    }

    fn is_done(&self) -> bool {
        self.guest_received.len().min(self.host_received.len()) >= self.data.len()
    }
}

#[test]
fn any_order_of_events_moves_all_data_across_restores_and_the_wrap_at_4_gib() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut guest = Guest::new();
        let mut transfer = Transfer::with_counters_near_wrap(&mut guest, &mut rng);
        let done = (0..100_000).any(|_| {
            transfer.step(&mut guest, &mut rng);
            transfer.is_done()
        });
        assert!(done, "seed {seed} stalls");
        let intact =
            transfer.guest_received == transfer.data && transfer.host_received == transfer.data;
        assert!(intact && !guest.socket(transfer.id).reset, "seed {seed}");
    }
}

fn echo(mut host: &UnixStream) {
    host.set_nonblocking(false).unwrap();
    host.set_read_timeout(Some(TIMEOUT)).unwrap();
    host.set_write_timeout(Some(TIMEOUT)).unwrap();
    std::io::copy(&mut { host }, &mut host).unwrap();
    host.shutdown(Shutdown::Write).unwrap();
}

#[test]
fn streams_echo_with_guest_device_and_host_on_threads_of_their_own() {
    let mut guest = Guest::new();
    let streams = [4096, 64 << 10, DEFAULT_WINDOW, 4 << 20].map(|size| guest.connect_with(size));
    let data = random_bytes(0, 4 << 20);
    let _thread = DeviceThread::start(guest.driver.device.clone());
    let mut progress = streams.each_ref().map(|(id, _)| (*id, 0, Vec::new()));
    std::thread::scope(|scope| {
        for (_, host) in &streams {
            scope.spawn(|| echo(host));
        }
        loop {
            for (id, wrote, echoed) in &mut progress {
                echoed.extend(guest.read(*id));
                let count = guest.write(*id, &data[*wrote..]);
                *wrote += count;
                if count > 0 && *wrote == data.len() {
                    guest.shut_down(*id, NO_SEND);
                }
            }
            if guest
                .sockets
                .values()
                .all(|socket| socket.host_shut & NO_SEND != 0)
            {
                break;
            }
            guest.driver.line.wait();
            guest.handle_interrupt();
        }
    });
    assert!(progress.iter().all(|(_, _, echoed)| *echoed == data));
}
