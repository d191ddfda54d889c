//! A guest that has taken over its kernel misuses the devices and the protocol, in a real jail.

use std::time::Duration;
use std::{fs, thread};

use spacelet_machine::arch::probe;
use spacelet_vmm::StopReason::Misbehaved;
use spacelet_vmm::{ColdTemplate, Error, Result, Sandbox, StopReason, Template};
use tempfile::NamedTempFile;

use super::bare::*;
use crate::support::*;

const BOOTED: &[u8] = &[0, spacelet_protocol::VERSION as u8];
const DONE: &[u8] = &[1];
const READ: u32 = 0;
const WRITE_OUT: u32 = 1;
const OK: u8 = 0;
const IO_ERROR: u8 = 1;
const UNSUPPORTED: u8 = 2;
const VSOCK_RESET: u8 = 3;

/// One zygote for all the guests, and a neighbouring sandbox that must outlast them.
struct Fixture {
    kernel: NamedTempFile,
    template: ColdTemplate,
    neighbour: Sandbox,
}

impl Fixture {
    fn open() -> Self {
        let kernel = NamedTempFile::new().unwrap();
        let builder = Template::builder("base").kernel(kernel.path());
        let template = builder.open_cold().unwrap();
        Self {
            kernel,
            template,
            neighbour: sandbox(),
        }
    }

    fn boot(&mut self, resets: bool, build: impl FnOnce(&mut Guest)) -> Result<Sandbox> {
        let mut guest = Guest::new();
        build(&mut guest);
        fs::write(self.kernel.path(), probe::elf(&guest.finish(resets))).unwrap();
        self.template.start()
    }

    /// The guest is ended, with these words in the reason.
    #[track_caller]
    fn assert_ended(&mut self, words: &str, build: impl FnOnce(&mut Guest)) {
        assert_stopped(Misbehaved, self.boot(false, build), words);
    }

    /// The guest gets the answers that it expects, and then reboots.
    #[track_caller]
    fn assert_survives(&mut self, build: impl FnOnce(&mut Guest)) {
        let ended = self.boot(true, build);
        assert!(
            matches!(
                ended,
                Err(Error::Stopped {
                    reason: StopReason::Rebooted,
                    ..
                })
            ),
            "{ended:?}"
        );
    }

    /// A guest that sends guest-init's first two responses, and goes on with `build`.
    fn impostor(&mut self, build: impl FnOnce(&mut Socket)) -> Sandbox {
        let booted = self.boot(false, |guest| {
            let mut socket = Socket::connect(guest);
            socket.say(BOOTED);
            socket.say(DONE);
            build(&mut socket);
        });
        booted.unwrap()
    }

    fn assert_neighbour_works(self) {
        assert_eq!(stdout(&self.neighbour, bash("echo fine")), "fine\n");
    }
}

fn disk(guest: &mut Guest, device: u32) -> Queue {
    guest.start::<1>(device, |_| {})[0]
}

fn block_header(guest: &mut Guest, kind: u32, sector: u64) -> u32 {
    guest.place(&(u128::from(sector) << 64 | u128::from(kind)).to_le_bytes())
}

/// Makes a request with 512 bytes of data, and returns where those are.
fn request(guest: &mut Guest, queue: &mut Queue, (kind, sector): (u32, u64), expected: u8) -> u32 {
    let header = block_header(guest, kind, sector);
    let data = guest.reserve(512);
    let status = guest.place(&[9]);
    let flags = if kind == WRITE_OUT { 0 } else { WRITE };
    guest.offer(
        queue,
        &[(header, 16, 0), (data, 512, flags), (status, 1, WRITE)],
    );
    guest.until_used(queue, |_| {});
    guest.expect(status, expected);
    data
}

#[test]
fn a_misused_queue_ends_only_its_own_sandbox() {
    let mut fixture = Fixture::open();
    let corruptions: [fn(&mut Queue); 4] = [
        |queue| queue.size = 0,
        |queue| queue.size = 100,
        |queue| queue.size = 1 << 15,
        |queue| queue.used = 0x3000_0000,
    ];
    for corrupt in corruptions {
        fixture.assert_ended("queue of the guest is invalid", |guest| {
            _ = guest.start::<1>(OWN_DISK, corrupt)
        });
    }
    fixture.assert_ended("while the device is active", |guest| {
        disk(guest, OWN_DISK);
        guest.store(OWN_DISK + QUEUE_SIZE, 8);
    });
    fixture.assert_ended("queue of the guest is invalid", |guest| {
        let mut queue = disk(guest, OWN_DISK);
        guest.announce(&mut queue, 257);
    });
    const RAM: u64 = 32 << 20;
    let over_4_gib =
        Vec::from_iter((1..=20).map(|next| (RAM, 256 << 20, NEXT * u16::from(next < 20), next)));
    let chains: [(&str, &[Descriptor]); 7] = [
        ("loops", &[(RAM, 16, NEXT, 1), (RAM, 16, NEXT, 0)]),
        ("4 GiB", &over_4_gib),
        ("is broken", &[(RAM, 16, NEXT, 300)]),
        ("outside its memory", &[(u64::MAX - 8, 16, 0, 0)]),
        // A table of 268 million descriptors, for a device that would make room for them.
        ("is broken", &[(RAM, 0xffff_fff0, INDIRECT, 0)]),
        (
            "without a whole header",
            &[(RAM, 15, NEXT, 1), (RAM, 1, WRITE, 0)],
        ),
        ("no room for a status", &[(RAM, 16, 0, 0)]),
    ];
    for (words, chain) in chains {
        fixture.assert_ended(words, |guest| {
            let mut queue = disk(guest, OWN_DISK);
            guest.offer_raw(&mut queue, chain);
        });
    }
    fixture.assert_neighbour_works();
}

#[test]
fn odd_block_requests_get_their_status() {
    let mut fixture = Fixture::open();
    fixture.assert_survives(|guest| {
        let mut root = disk(guest, ROOT_DISK);
        // With EVENT_IDX, a request for an interrupt that never comes due must not stop the queue.
        guest.store(root.available + 4 + 2 * 256, 0x8000);
        request(guest, &mut root, (WRITE_OUT, 0), IO_ERROR);
        request(guest, &mut root, (READ, u64::MAX), IO_ERROR);
        request(guest, &mut root, (4, 0), OK);
        request(guest, &mut root, (99, 0), UNSUPPORTED);
        let id = request(guest, &mut root, (8, 0), OK);
        guest.expect(id, b'd');

        // The header comes a byte at a time, and the status shares the data's buffer.
        let header = block_header(guest, READ, 0);
        let data = guest.reserve(513);
        guest.store(data + 512, 9);
        let mut buffers = Vec::from_iter((0..16).map(|offset| (header + offset, 1, 0)));
        buffers.push((data, 513, WRITE));
        guest.offer(&mut root, &buffers);
        guest.until_used(&root, |_| {});
        guest.expect(data, b'h');
        guest.expect(data + 512, OK);

        // The header keeps changing while the device reads it.
        guest.offer(&mut root, &[(header, 16, 0), (data, 513, WRITE)]);
        guest.until_used(&root, |guest| {
            for (kind, sector) in [(WRITE_OUT, u32::MAX), (READ, 0)] {
                guest.store(header, kind);
                guest.store(header + 12, sector);
            }
        });
        let first = request(guest, &mut root, (READ, 0), OK);
        guest.expect(first, b'h');

        let mut own = disk(guest, OWN_DISK);
        request(guest, &mut own, (WRITE_OUT, (4 << 30) / 512), IO_ERROR);
    });
    fixture.assert_neighbour_works();
}

#[test]
fn a_misused_vsock_ends_a_stream_or_its_own_sandbox() {
    let mut fixture = Fixture::open();
    fixture.assert_ended("shorter than its header says", |guest| {
        Socket::connect(guest).send(
            Packet {
                length: u32::MAX,
                ..Packet::DATA
            },
            &[],
        );
    });
    fixture.assert_ended("too small for data", |guest| {
        let mut socket = Socket::connect(guest);
        socket
            .guest
            .offer(&mut socket.receive, &[(32 << 20, 44, WRITE)]);
        socket.send(
            Packet {
                to_port: 99,
                ..Packet::CONNECT
            },
            &[],
        );
    });
    fixture.assert_survives(|guest| {
        let mut socket = Socket::connect(guest);
        // Each of these is answered with a reset: stray data, a second control connection, and
        // ports that are in use.
        let outbound = Packet {
            to_port: 2,
            ..Packet::CONNECT
        };
        socket.send(outbound, &[]);
        socket.expect(2);
        for packet in [
            Packet {
                from_port: 8,
                ..Packet::DATA
            },
            Packet {
                from_port: 8,
                ..Packet::CONNECT
            },
            outbound,
        ] {
            socket.send(packet, &[]);
            socket.expect(VSOCK_RESET);
        }
        // So are data beyond the credit, and data after a half-close.
        socket.send(outbound, &[]);
        socket.expect(2);
        let data = Packet {
            to_port: 2,
            ..Packet::DATA
        };
        let length = 64 << 20;
        let header = socket.guest.place(&Packet { length, ..data }.header());
        socket.guest.offer(
            &mut socket.transmit,
            &[(header, 44, 0), (32 << 20, length, 0)],
        );
        socket.expect(VSOCK_RESET);
        socket.send(outbound, &[]);
        socket.expect(2);
        socket.send(
            Packet {
                to_port: 2,
                flags: 2,
                ..Packet::SHUTDOWN
            },
            &[],
        );
        socket.send(data, b"late");
        socket.expect(VSOCK_RESET);
    });

    // This guest claims credit that wraps, asks for more streams than there are, and takes no
    // packet.
    let flooder = fixture.impostor(|socket| {
        socket.send(
            Packet {
                operation: 6,
                window: u32::MAX,
                read: 5,
                ..Packet::CONNECT
            },
            &[],
        );
        for from_port in 100..2300 {
            socket.send(
                Packet {
                    from_port,
                    to_port: 2,
                    ..Packet::CONNECT
                },
                &[],
            );
        }
    });
    let mut spent = Duration::MAX;
    crate::processes::wait_until("its worker is idle", || {
        thread::sleep(Duration::from_millis(500));
        let now = flooder.usage().unwrap().cpu_time;
        std::mem::replace(&mut spent, now) == now
    });
    fixture.assert_neighbour_works();
}

#[test]
fn a_false_guest_init_ends_only_its_own_sandbox() {
    let mut fixture = Fixture::open();
    fixture.assert_ended("did not introduce itself", |guest| {
        Socket::connect(guest).say(&[0, 99])
    });
    type Violation = fn(&mut Socket);
    let violations: [(&str, Violation); 5] = [
        ("malformed", |socket| {
            socket.send(Packet::DATA, &u32::MAX.to_le_bytes())
        }),
        ("malformed", |socket| socket.say(&[99])),
        // Output that claims a length of 4 GiB.
        ("malformed", |socket| {
            socket.say(&[3, 0xff, 0xff, 0xff, 0xff, 0x0f])
        }),
        ("out of turn", |socket| socket.say(BOOTED)),
        ("closed its connection", |socket| {
            socket.send(
                Packet {
                    flags: 2,
                    ..Packet::SHUTDOWN
                },
                &[],
            )
        }),
    ];
    for (words, violation) in violations {
        assert_stopped(
            Misbehaved,
            fixture.impostor(violation).run(&bash("true")),
            words,
        );
    }
    let escaping = fixture.impostor(|socket| socket.say(b"\x02\x00\x05\x1b[2J\n"));
    let error = escaping.run(&bash("true")).unwrap_err();
    assert_eq!(error.to_string(), r"in the sandbox: \u{1b}[2J\n");
    fixture.assert_neighbour_works();
}
