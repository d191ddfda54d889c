//! A captured connection behaves as TCP does.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;

use super::internet::{Internet, SITE, Site};
use crate::support::*;

/// Speaks first, then reads to the end.
fn greet(mut stream: TcpStream) -> io::Result<String> {
    stream.write_all(b"ready\n")?;
    io::read_to_string(stream)
}

/// Runs `code` with `stream` connected to the site's port 7000, in a sandbox that ends with it.
fn with_stream(internet: &Internet, code: &str) -> String {
    let start = "import socket\nstream = socket.create_connection(('site.test', 7000))";
    let sandbox = internet.sandbox(SITE.allowed_on("7000"));
    stdout(&sandbox, python(&format!("{start}\n{code}")))
}

#[test]
fn a_server_can_speak_first_over_ipv4_and_ipv6() {
    let ipv6_only = Site {
        name: "six.test",
        address: "2001:db8::1",
    };
    let code = r#"
        for host; do
            exec 3<>"/dev/tcp/$host/7000"
            read -r greeting <&3
            echo "$greeting $host" >&3
        done"#;
    for site in [SITE, ipv6_only] {
        let internet = Internet::new();
        let server = internet.serve(site, 7000, greet);
        let sandbox = internet.sandbox(site.allowed_on("7000"));
        stdout(&sandbox, bash(code).args([site.name, site.address]));
        let mut received = [server.result().unwrap(), server.result().unwrap()];
        received.sort();
        let hosts = [site.address, site.name];
        assert_eq!(received, hosts.map(|host| format!("ready {host}\n")));
        assert_eq!(internet.log().queries, [site.name]);
    }
}

#[test]
fn the_guest_can_half_close_and_still_read() {
    let internet = Internet::new();
    let server = internet.serve(SITE, 7000, |mut stream| {
        let question = io::read_to_string(&stream)?;
        stream.write_all(b"answer").map(|()| question)
    });
    let code = "
stream.sendall(b'question')
stream.shutdown(socket.SHUT_WR)
print(stream.makefile().read())";
    assert_eq!(with_stream(&internet, code), "answer\n");
    assert_eq!(server.result().unwrap(), "question");
}

#[test]
fn a_server_can_half_close_and_still_read() {
    let internet = Internet::new();
    let server = internet.serve(SITE, 7000, |mut stream| {
        stream.write_all(b"question")?;
        stream.shutdown(Shutdown::Write)?;
        io::read_to_string(stream)
    });
    with_stream(
        &internet,
        "stream.sendall(stream.makefile('rb').read().upper())",
    );
    assert_eq!(server.result().unwrap(), "QUESTION");
}

#[test]
fn a_reset_is_not_taken_for_the_end_of_the_data() {
    let internet = Internet::new();
    let server = internet.serve(SITE, 7000, |mut stream| {
        stream.write_all(b"1")?;
        stream.read_exact(&mut [0])?;
        Ok(set_socket_linger(&stream, Some(Duration::ZERO))?)
    });
    let code = "
stream.sendall(stream.recv(1))
try:
    print(stream.recv(1))
except ConnectionResetError:
    print('reset')";
    assert_eq!(with_stream(&internet, code), "reset\n");
    server.result().unwrap();
}

#[test]
fn what_is_sent_just_before_the_sandbox_ends_arrives() {
    let internet = Internet::new();
    let server = internet.serve(SITE, 7000, io::read_to_string);
    with_stream(
        &internet,
        "import os; stream.sendall(b'.' * 300_000); os._exit(0)",
    );
    assert_eq!(server.result().unwrap().len(), 300_000);
}

#[test]
fn localhost_stays_inside_even_on_the_port_of_an_outside_server() {
    let internet = Internet::new();
    let server = internet.serve(SITE, 8080, greet);
    let code = "
import socket
inside = socket.create_server(('', 8080), family=socket.AF_INET6, dualstack_ipv6=True)
for host in 'localhost', '127.0.0.1', '::1', socket.gethostname():
    with socket.create_connection((host, 8080)) as stream:
        inside.accept()[0].sendall(b'inside')
        assert stream.recv(6) == b'inside'
with socket.create_connection(('site.test', 8080)) as stream:
    stream.sendall(stream.makefile('rb').readline())
try:
    socket.create_connection(('localhost', 8081))
except ConnectionRefusedError:
    print('refused')";
    let sandbox = internet.sandbox(SITE.allowed_on("8080"));
    assert_eq!(stdout(&sandbox, python(code)), "refused\n");
    assert_eq!(server.result().unwrap(), "ready\n");
    let log = internet.log();
    assert_eq!(log.dials, ["192.0.2.1:8080"]);
    assert!(log.events.iter().all(|event| event.connection == 1));
}

#[test]
fn udp_fails_rather_than_hangs() {
    let internet = Internet::new();
    // No timeout is set, so only an error ends the wait.
    let code = "
import socket
for host in 'site.test', '192.0.2.1', '2001:db8::1':
    family, kind, _, _, address = socket.getaddrinfo(host, 443, type=socket.SOCK_DGRAM)[0]
    try:
        datagrams = socket.socket(family, kind)
        datagrams.connect(address)
        datagrams.send(b'anyone?')
        print(datagrams.recv(100))
    except OSError:
        print('failed')";
    let sandbox = internet.sandbox(SITE.allowed_on("*"));
    assert_eq!(stdout(&sandbox, python(code)), "failed\n".repeat(3));
    let log = internet.log();
    assert_eq!((log.queries.len(), log.dials.len()), (0, 0));
}
