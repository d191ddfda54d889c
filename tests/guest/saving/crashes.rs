//! The disk of a guest that has ended.

use spacelet_vmm::{Error, SnapshotProblem, StopReason};

use super::store;
use crate::support::*;

/// Syncs only the files. Without a journal, the record of their blocks would not reach the disk.
const WRITE: &str = "
    mkdir -p kept
    for name in $NAMES; do yes $name | head -c 300000 >kept/$name; sync kept/$name kept; done";
const CHECK: &str = "
    head -c 20M /dev/urandom >later; sync; echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null
    for name in $(ls kept); do yes $name | head -c 300000 | cmp - kept/$name && echo $name; done
    sudo dmesg | grep -i 'ext4.*error'; true";

#[test]
fn a_panicked_guest_leaves_a_consistent_disk_with_what_it_synced() {
    let (_folder, store) = store();
    let sandbox = sandbox();
    stdout(&sandbox, bash(WRITE).env("NAMES", "a b"));
    let edit = "echo 127.0.0.9 mine.test | sudo tee -a /etc/hosts; sync /etc/hosts";
    stdout(&sandbox, bash(edit));
    // This freezes a layer of the disk.
    sandbox.to_template().unwrap();
    stdout(&sandbox, bash(WRITE).env("NAMES", "c d"));
    assert!(!sandbox.has_ended());
    let too_early = sandbox.save_disk(&store, "crashed");
    assert!(matches!(too_early, Err(Error::Invalid { .. })));

    let crash = sandbox.run(&bash("echo c | sudo tee /proc/sysrq-trigger; sleep 60"));
    assert!(matches!(crash, Err(Error::Stopped { reason, .. }) if reason == StopReason::Panicked));
    assert!(sandbox.has_ended());
    sandbox.save_disk(&store, "crashed").unwrap();
    drop(sandbox);

    let error = store.resume("crashed").unwrap_err();
    assert!(matches!(error, Error::Saved { problem, .. } if problem == SnapshotProblem::OnlyDisk));
    let recovered = store.recover("crashed").unwrap().start().unwrap();
    assert_eq!(stdout(&recovered, bash(CHECK)), "a\nb\nc\nd\n");
    assert_eq!(
        stdout(&recovered, bash("grep -c mine.test /etc/hosts")),
        "1\n"
    );
}
