//! One folder that the host and several sandboxes use at once.

use std::fs::{File, TryLockError};

use spacelet_vmm::Status;

use super::*;
use crate::processes::wait_until;

#[test]
fn two_sandboxes_lose_no_update_under_a_lock_and_no_appended_line() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("count"), "000").unwrap();
    let code = "import fcntl, os
count = os.open('/work/count', os.O_RDWR)
log = os.open('/work/log', os.O_WRONLY | os.O_APPEND | os.O_CREAT)
open(f'/work/ready-{os.urandom(4).hex()}', 'w')
while len(os.listdir('/work')) < 4:
    pass
for _ in range(20):
    os.write(log, b'line\\n')
    fcntl.lockf(count, fcntl.LOCK_EX)
    os.pwrite(count, b'%03d' % (int(os.pread(count, 3, 0)) + 1), 0)
    fcntl.lockf(count, fcntl.LOCK_UN)";
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| stdout(&sandbox_with(writable(&folder)), python(code)));
        }
    });
    assert_eq!(read(folder.path().join("count")), "040");
    assert_eq!(read(folder.path().join("log")), "line\n".repeat(40));
}

#[test]
fn locks_hold_between_the_host_and_a_guest_and_end_with_the_sandbox() {
    let folder = TempDir::new().unwrap();
    let file = File::create(folder.path().join("lock")).unwrap();
    let sandbox = sandbox_with(writable(&folder));
    file.lock().unwrap();
    let interrupted = sandbox
        .run(&bash("flock --wait 1 /work/lock true"))
        .unwrap();
    assert_eq!(interrupted.outcome.status, Status::Exited(1));

    let waiting = Command::shell("flock /work/lock -c 'touch /work/held; sleep 1000'");
    sandbox.spawn(&waiting).unwrap();
    file.unlock().unwrap();
    wait_until("it has the lock", || folder.path().join("held").exists());
    assert!(matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
    drop(sandbox);
    wait_until("the lock is free", || file.try_lock().is_ok());
}
