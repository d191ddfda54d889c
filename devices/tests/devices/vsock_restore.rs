//! Vsock streams across a save and a restore.

use std::io::{Read, Write};

use serde_json::json;
use spacelet_devices::DeviceError;

use crate::guest::socket::*;
use crate::guest::vsock::*;
use crate::host::{Host, edited, is_ready, random_bytes};

#[test]
fn waiting_bytes_are_in_the_ring_after_one_process_call_with_no_handshake() {
    let mut guest = Guest::new();
    let (id, _old) = guest.connect();
    let state = guest.driver.device.save();
    guest.log.clear();
    let mut host = guest.host.prepare();
    let first_message = random_bytes(0, 50_000);
    host.write_all(&first_message).unwrap();
    guest.restore(&state).unwrap();
    assert!(!is_ready(&*guest.driver.device));
    assert_eq!(guest.driver.line.take(), 1);
    let used = guest.driver.queues[RECEIVE].collect();
    let packets = Vec::from_iter(
        used.iter()
            .map(|used| Packet::decode(&used.bytes[..used.written])),
    );
    assert!(
        packets
            .iter()
            .all(|packet| (packet.guest_port, packet.op) == (id.0, DATA))
    );
    assert!(Vec::from_iter(packets.into_iter().flat_map(|packet| packet.payload)) == first_message);
    assert!(guest.driver.queues[2].collect().is_empty(), "no event");
}

#[test]
fn a_backlog_and_a_packet_in_flight_reach_the_new_host_end() {
    let mut guest = Guest::new();
    let (id, mut old) = guest.connect();
    let data = random_bytes(0, 100_000);
    guest.write(id, &data[..99_000]);
    let in_flight = guest.socket(id).packet(DATA, &data[99_000..]);
    guest.offer(&in_flight);
    let state = guest.driver.device.save();
    let mut received = Vec::new();
    old.read_to_end(&mut received).unwrap_err();
    assert!(received.len() < 99_000);

    let host = guest.host.prepare();
    guest.restore(&state).unwrap();
    received.extend(guest.drain(&host).0);
    assert!(received == data);
}

#[test]
fn saving_changes_nothing() {
    let mut guest = Guest::new();
    let streams = [guest.connect(), guest.connect_from_host(LISTENING)];
    for (id, host) in streams {
        guest.write(id, &random_bytes(0, 100_000));
        guest.driver.device.save();
        assert!(guest.drain(&host) == (random_bytes(0, 100_000), false));
        assert!(!guest.socket(id).reset);
    }
}

#[test]
fn streams_with_no_new_host_end_are_reset_and_their_ports_not_reused() {
    let mut guest = Guest::new();
    let (by_guest, _first) = guest.connect();
    let (by_host, _second) = guest.connect_from_host(LISTENING);
    guest.restore(&guest.driver.device.save()).unwrap();
    let (fresh, _third) = guest.connect_from_host(LISTENING);
    assert!(guest.socket(by_guest).reset && guest.socket(by_host).reset);
    assert!(fresh.1 > by_host.1 && guest.socket(fresh).connected);
}

#[test]
fn answers_that_waited_for_buffers_are_given_after_a_restore() {
    let mut guest = Guest::with_layout(&[]);
    let accepted = guest.dial(HOST_PORT, DEFAULT_WINDOW);
    let refused = guest.dial(Host::REFUSED, DEFAULT_WINDOW);
    let _host = guest.host.prepare();
    guest.restore(&guest.driver.device.save()).unwrap();
    guest.receive_layout = vec![RECEIVE_BUFFER_LEN];
    guest.refill();
    guest.run_until_idle();
    assert_eq!(guest.log, [(refused, RESET), (accepted, RESPONSE)]);
}

#[test]
fn a_half_close_carries_over_to_the_new_host_end() {
    let mut guest = Guest::new();
    let (id, _old) = guest.connect();
    guest.shut_down(id, NO_SEND);
    let mut host = guest.host.prepare();
    guest.restore(&guest.driver.device.save()).unwrap();
    host.write_all(b"still").unwrap();
    assert_eq!(guest.drain(&host), (vec![], true));
    assert_eq!(guest.read(id), b"still");
}

#[test]
fn restore_checks_the_streams() {
    let mut guest = Guest::new();
    let (first, _host) = guest.connect();
    let _second = guest.connect();
    let state = guest.driver.device.save();
    let reset = json!({"host_cid": 2, "host_port": 1, "guest_port": 1, "kind": 1});
    for (field, value) in [
        ("/streams/1/guest_port", json!(first.0)),
        ("/streams/0/guest_shutdown", json!(4)),
        ("/streams/0/backlog", json!(vec![0; (128 << 10) + 1])),
        ("/streams/0/unread_packets", json!(vec![0; 1025])),
        ("/resets", json!(vec![reset; 2047])),
        ("/transport/queues/1/size", json!(0)),
    ] {
        let result = guest.restore(&edited(&state, field, value));
        assert!(matches!(result, Err(DeviceError::State(_))), "{field}");
    }
}
