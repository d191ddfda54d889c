//! Machines of other sizes, and what happens when their memory or disk runs out.

use std::io::{self, ErrorKind, Read};
use std::sync::LazyLock;

use spacelet_vmm::{Error, Sandbox, Status, Template};

use crate::support::*;

/// Two vCPUs, and a disk that is larger than the memory.
pub fn small_template() -> &'static Template {
    static SMALL: LazyLock<Template> = LazyLock::new(|| {
        Template::builder("base")
            .cpus(2)
            .memory(128 << 20)
            .disk(160 << 20)
            .open()
            .unwrap()
    });
    &SMALL
}

pub fn small() -> Sandbox {
    small_template().start().unwrap()
}

#[test]
fn running_out_of_memory_is_named_and_survived() {
    let sandbox = small();
    let output = sandbox
        .run(&python(
            "kept = []\nwhile True: kept.append(b'x' * 1_000_000)",
        ))
        .unwrap();
    assert_eq!(
        (output.outcome.status, output.outcome.memory_ran_out),
        (Status::OutOfMemory, true)
    );
    let output = sandbox.run(&bash("kill -9 $$")).unwrap();
    assert_eq!(
        (output.outcome.status, output.outcome.memory_ran_out),
        (Status::Signaled(9), false)
    );
}

#[test]
fn the_disk_holds_more_than_memory_and_filling_it_is_named_and_survived() {
    let sandbox = small();
    let output = sandbox
        .run(&bash(
            "dd if=/dev/zero of=big bs=4M status=none; stat -c %s big",
        ))
        .unwrap();
    assert!(text(&output.stderr).contains("No space left on device") && output.outcome.disk_full);
    let written: u64 = text(&output.stdout).trim().parse().unwrap();
    assert!((129 << 20..160 << 20).contains(&written), "{written}");

    stdout(&sandbox, bash("truncate -s -2M big"));
    let error = sandbox
        .write_file("too-big", io::repeat(1).take(4 << 20))
        .unwrap_err();
    assert!(
        matches!(
            error,
            Error::Guest {
                kind: ErrorKind::StorageFull,
                ..
            }
        ),
        "{error}"
    );
    assert_eq!(
        stdout(
            &sandbox,
            bash("ls -A | grep -v '^\\.\\(bash\\|profile\\|local\\)'")
        ),
        "big\n"
    );
}

#[test]
fn an_upload_larger_than_the_disk_is_refused_at_once() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(50 << 30).unwrap();
    let error = small().upload(file.path(), "huge").unwrap_err().to_string();
    assert!(
        error.contains("is larger than the sandbox's disk of 160 MiB"),
        "{error}"
    );
}

#[test]
fn each_restored_vcpu_runs_and_has_its_timer() {
    let code = "
import os, time
for cpu in range(os.cpu_count()):
    os.sched_setaffinity(0, {cpu})
    time.sleep(0.05)
    print(open('/proc/self/stat').read().split()[38])";
    assert_eq!(stdout(&small(), python(code)), "0\n1\n");
}
