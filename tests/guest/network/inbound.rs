//! The host can connect to a port on which the guest listens.

use std::io::{self, Write};
use std::net::Shutdown;

use spacelet_vmm::proxy::Policy;
use spacelet_vmm::{Error, Status};

use super::internet::Internet;
use crate::running::FnWriter;
use crate::support::*;

#[test]
fn the_host_reaches_a_listener_whatever_the_policy() {
    let internet = Internet::new();
    let sandbox = internet.sandbox(Policy::default());
    let code = "
import os, socket
for host, family in ('0.0.0.0', socket.AF_INET), ('127.0.0.1', socket.AF_INET), ('::1', socket.AF_INET6):
    with socket.create_server((host, 8000), family=family) as listener:
        os.write(1, host.encode())
        stream, _ = listener.accept()
    stream.sendall(stream.makefile('rb').read().upper())
    stream.close()";
    let mut answers = Vec::new();
    let mut ask = FnWriter(|host: &[u8]| {
        let mut stream = sandbox.connect(8000).map_err(io::Error::other)?;
        stream.write_all(&[b"to ", host].concat())?;
        stream.shutdown(Shutdown::Write)?;
        io::read_to_string(stream).map(|answer| answers.push(answer))
    });
    let outcome = sandbox.stream(&python(code), None, &mut ask, &mut io::stderr());
    assert_eq!(outcome.unwrap().status, Status::Exited(0));
    assert_eq!(answers, ["TO 0.0.0.0", "TO 127.0.0.1", "TO ::1"]);
    assert_eq!(internet.log().events.len(), 0);
}

#[test]
fn a_port_without_a_listener_is_refused() {
    let internet = Internet::new();
    let result = internet.sandbox(Policy::default()).connect(8000);
    let refused = io::ErrorKind::ConnectionRefused;
    assert!(
        matches!(result, Err(Error::Guest { kind, .. }) if kind == refused),
        "{result:?}"
    );
}
