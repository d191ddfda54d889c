//! How vsock streams open and close, and what happens to packets that break the rules.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;

use rustix::process::{Resource, getrlimit, setrlimit};
use spacelet_devices::DeviceError;
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_CONFIG, VIRTIO_MMIO_DEVICE_ID, VIRTIO_MMIO_STATUS};

use crate::guest::queue::Part;
use crate::guest::socket::*;
use crate::guest::vsock::*;
use crate::host::{Host, is_ready, random_bytes, socket_pair};

#[test]
fn identifies_itself_and_the_guest() {
    let guest = Guest::new();
    let registers = [
        VIRTIO_MMIO_DEVICE_ID,
        VIRTIO_MMIO_CONFIG,
        VIRTIO_MMIO_CONFIG + 4,
    ];
    assert_eq!(registers.map(|at| guest.driver.get(at)), [19, 3, 0]);
}

#[test]
fn either_side_connects_and_both_talk() {
    let mut guest = Guest::new();
    for (id, mut host) in [guest.connect(), guest.connect_from_host(LISTENING)] {
        host.write_all(b"ping").unwrap();
        guest.run_until_idle();
        assert_eq!(guest.read(id), b"ping");
        guest.write(id, b"pong");
        assert_eq!(guest.drain(&host), (b"pong".to_vec(), false));
    }
}

#[test]
fn either_side_refuses() {
    let mut guest = Guest::new();
    let id = guest.dial(Host::REFUSED, DEFAULT_WINDOW);
    let (_, host) = guest.connect_from_host(LISTENING + 1);
    assert!(guest.socket(id).reset);
    assert_eq!(guest.drain(&host), (vec![], true));
}

#[test]
fn the_guest_half_closes_after_all_of_its_data() {
    let mut guest = Guest::new();
    let (id, mut host) = guest.connect();
    let data = random_bytes(0, 100_000);
    assert_eq!(guest.write(id, &data), data.len());
    guest.shut_down(id, NO_SEND);
    assert!(guest.drain(&host) == (data, true));
    host.write_all(b"reply").unwrap();
    drop(host);
    guest.run_until_idle();
    assert_eq!(guest.read(id), b"reply");
    assert_eq!(guest.socket(id).host_shut, NO_SEND | NO_RECEIVE);
}

#[test]
fn the_host_half_closes_after_all_of_its_data() {
    let mut guest = Guest::new();
    let (id, mut host) = guest.connect_with(1024);
    host.write_all(&[1; 1500]).unwrap();
    host.shutdown(Shutdown::Write).unwrap();
    for (len, shut) in [(1024, 0), (476, 0), (0, NO_SEND)] {
        guest.run_until_idle();
        assert_eq!(guest.socket(id).host_shut, shut);
        assert_eq!(guest.read(id).len(), len);
    }
    guest.write(id, b"reply");
    assert_eq!(guest.drain(&host), (b"reply".to_vec(), false));
    drop(host);
    guest.run_until_idle();
    assert_eq!(guest.socket(id).host_shut, NO_SEND | NO_RECEIVE);
}

#[test]
fn a_side_that_stops_receiving_stops_the_others_writes_only() {
    let mut guest = Guest::new();
    let (id, mut host) = guest.connect();
    guest.shut_down(id, NO_RECEIVE);
    assert_eq!(host.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
    guest.write(id, b"still");
    assert_eq!(guest.drain(&host), (b"still".to_vec(), false));

    let (id, mut host) = guest.connect();
    host.shutdown(Shutdown::Read).unwrap();
    guest.write(id, b"x");
    host.write_all(b"still").unwrap();
    guest.run_until_idle();
    assert_eq!(guest.socket(id).host_shut, NO_RECEIVE);
    assert_eq!(guest.read(id), b"still");
}

#[test]
fn a_slow_host_gets_all_that_the_guest_wrote_before_it_closed() {
    for op in [SHUTDOWN, RESET] {
        let mut guest = Guest::new();
        let (id, host) = guest.connect();
        let data = random_bytes(0, 120_000);
        assert_eq!(guest.write(id, &data), data.len());
        let packet = guest.socket(id).packet(op, &[]);
        guest.transmit(&Packet { flags: 3, ..packet });
        guest.run_until_idle();
        assert_eq!(guest.socket(id).reset, op == SHUTDOWN);
        assert!(guest.drain(&host) == (data, true));
    }
}

#[test]
fn the_guest_gets_all_that_the_host_wrote_before_it_left_input_unread() {
    let mut guest = Guest::new();
    let (id, mut host) = guest.connect();
    guest.write(id, &[0; 100_000]);
    host.write_all(&random_bytes(0, 50_000)).unwrap();
    drop(host);
    guest.run_until_idle();
    assert_eq!(guest.socket(id).host_shut, NO_SEND | NO_RECEIVE);
    assert!(guest.read(id) == random_bytes(0, 50_000));
}

#[test]
fn an_unexpected_packet_resets_only_its_stream() {
    let mut guest = Guest::new();
    let (other_stream, host) = guest.connect();
    for op in [0, REQUEST, RESPONSE, 99, DATA] {
        let (id, host) = guest.connect();
        guest.shut_down(id, if op == DATA { NO_SEND } else { 0 });
        guest.send(id, op, b"x");
        assert_eq!(guest.drain(&host), (vec![], true));
        assert!(guest.socket(id).reset, "operation {op}");
    }
    guest.write(other_stream, b"fine");
    assert_eq!(guest.drain(&host).0, b"fine");
}

#[test]
fn unmatched_packets_are_reset_from_the_address_they_went_to_unless_they_are_resets() {
    let mut guest = Guest::new();
    for (host_cid, kind, op) in [
        (2, 1, DATA),
        (7, 1, REQUEST),
        (2, 2, REQUEST),
        (2, 1, RESET),
    ] {
        let packet = Socket::default().packet(op, &[]);
        guest.transmit(&Packet {
            host_cid,
            kind,
            ..packet
        });
    }
    guest.run_until_idle();
    let answers = Vec::from_iter(
        guest
            .unmatched
            .iter()
            .map(|packet| (packet.host_cid, packet.kind, packet.op)),
    );
    assert_eq!(answers, [(2, 1, RESET), (7, 1, RESET), (2, 2, RESET)]);
    assert!(guest.host.next_accepted().is_none());
}

#[test]
fn faults_on_malformed_buffers() {
    let whole = Socket::default().packet(DATA, b"data").encode();
    let mut overlong = whole.clone();
    overlong[24..28].fill(0xff);
    for bytes in [&whole[..43], &whole[..47], &overlong] {
        let mut driver = Guest::new().driver;
        driver.queues[TRANSMIT].offer(&[Part::Readable(bytes)], false);
        assert!(matches!(
            driver.try_kick(TRANSMIT),
            Err(DeviceError::Request(_))
        ));
    }
    let without_room = Guest::with_layout(&[HEADER_LEN]).driver;
    let result = without_room.device.connect(LISTENING, socket_pair().1);
    assert!(matches!(result, Err(DeviceError::Request(_))));
}

#[test]
fn assumes_no_descriptor_layout() {
    let mut guest = Guest::with_layout(&[10, 0, 50, 1000]);
    let (id, mut host) = guest.connect();
    let data = random_bytes(0, 60_000);
    let packet = guest.socket(id).packet(DATA, &data).encode();
    let padded = [&packet[..], b"not payload"].concat();
    let parts = [
        &padded[..1],
        &padded[1..50],
        &padded[50..40_000],
        &padded[40_000..],
    ];
    guest.driver.queues[TRANSMIT].offer(&parts.map(Part::Readable), false);
    guest.driver.try_kick(TRANSMIT).unwrap();
    host.write_all(&data).unwrap();
    assert!(guest.drain(&host).0 == data);
    assert!(guest.read(id) == data);
}

#[test]
fn holds_1024_streams_and_has_room_again_when_some_close() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    let mut guest = Guest::new();
    let mut streams = Vec::from_iter((0..1024).map(|_| guest.connect()));

    let extra = guest.dial(HOST_PORT, DEFAULT_WINDOW);
    let (_, refused) = guest.connect_from_host(LISTENING);
    assert!(guest.socket(extra).reset);
    assert_eq!(guest.drain(&refused), (vec![], true));

    for (id, host) in &mut streams {
        host.write_all(&id.0.to_le_bytes()).unwrap();
    }
    guest.run_until_idle();
    for (id, _) in &streams {
        assert_eq!(guest.read(*id), id.0.to_le_bytes());
    }
    let (closed_by_guest, _host) = streams.pop().unwrap();
    guest.shut_down(closed_by_guest, NO_SEND | NO_RECEIVE);
    streams.pop();
    guest.run_until_idle();
    streams.extend([guest.connect(), guest.connect()]);
}

#[test]
fn replies_that_wait_for_buffers_are_bounded() {
    let mut guest = Guest::with_layout(&[]);
    for _ in 0..5000 {
        guest.dial(Host::REFUSED, DEFAULT_WINDOW);
    }
    assert!(!is_ready(&*guest.driver.device));
    guest.receive_layout = vec![RECEIVE_BUFFER_LEN];
    guest.refill();
    guest.run_until_idle();
    assert_eq!(guest.log.len(), 1024);
    guest.connect();
}

#[test]
fn a_driver_reset_closes_streams_and_a_connect_waits_for_the_next_driver() {
    let mut guest = Guest::new();
    let (_, mut old) = guest.connect();
    guest.driver.set(VIRTIO_MMIO_STATUS, 0);
    assert_eq!(old.read(&mut [0]).unwrap(), 0);

    let (_, mut early) = guest.connect_from_host(LISTENING);
    early.write_all(b"early").unwrap();
    guest.run_until_idle();
    guest.driver.start();
    guest.refill();
    guest.run_until_idle();
    let (id, _) = *guest.log.last().unwrap();
    assert_eq!(guest.read(id), b"early");
}
