//! A fork inherits the network policy, and each sandbox's usage is its own.

use std::io::{Read, Write};

use super::internet::{Internet, SITE};
use crate::support::*;

const MIB: u64 = 1 << 20;

#[test]
fn a_fork_inherits_the_policy_and_is_measured_separately() {
    let internet = Internet::new();
    let server = internet.serve(SITE, 7000, |mut stream| {
        stream.write_all(&[1; 3000])?;
        stream.read_to_end(&mut Vec::new())
    });
    let parent = internet.sandbox(SITE.allowed_on("7000"));
    let [child] = <[_; 1]>::try_from(parent.fork(1).unwrap()).unwrap();
    let code = "
import _socket, os, time
stream = _socket.socket()
stream.connect(('192.0.2.1', 7000))
stream.recv(3000, _socket.MSG_WAITALL)
stream.sendall(bytes(500))
stream.close()
held = b'x' * (16 << 20)
file = os.open('file', os.O_CREAT | os.O_WRONLY)
os.write(file, held[:4 << 20])
os.fsync(file)
while time.process_time() < 0.5: pass";
    stdout(&child, python(code));
    assert_eq!(server.result().unwrap(), 500);
    assert_eq!(internet.log().events[0].sandbox, child.id());

    let idle = parent.usage().unwrap();
    let busy = child.usage().unwrap();
    assert_eq!(
        [idle.sent, idle.received, busy.sent, busy.received],
        [0, 0, 500, 3000]
    );
    assert!(
        idle.memory < 16 * MIB && (16 * MIB..64 * MIB).contains(&busy.memory),
        "{idle:?} {busy:?}"
    );
    assert!(
        idle.disk < 4 * MIB && (4 * MIB..8 * MIB).contains(&busy.disk),
        "{idle:?} {busy:?}"
    );
    assert!(busy.cpu_time > idle.cpu_time, "{idle:?} {busy:?}");
}
