//! Programs that strain the sandbox's input, output, processes and limits.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use spacelet_vmm::Status;

use crate::support::*;

/// A sink that calls a function with each chunk.
pub struct FnWriter<F>(pub F);

impl<F: FnMut(&[u8]) -> io::Result<()>> Write for FnWriter<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn each_language_runs_as_the_user_at_home() {
    assert_eq!(stdout(&sandbox(), python("print(6 * 7)")), "42\n");
    assert_eq!(stdout(&sandbox(), javascript("console.log(6 * 7)")), "42\n");
    assert_eq!(
        stdout(&sandbox(), bash("id -un; pwd; sudo id -un")),
        "user\n/home/user\nroot\n"
    );
}

#[test]
fn the_base_template_has_its_tools() {
    let code = "python3 -V | cut -c-11; type -P pip npm git curl | wc -l; test -s /etc/ssl/certs/ca-certificates.crt";
    assert_eq!(stdout(&sandbox(), bash(code)), "Python 3.13\n4\n");
}

#[test]
fn the_only_virtio_devices_are_a_vsock_and_disks() {
    let code = "cat /sys/bus/virtio/devices/*/device; ls /sys/bus/virtio/drivers /sys/class/net | grep -v '^/\\|^$'";
    let expected = "0x0013\n0x0002\n0x0002\nvirtio_blk\nvmw_vsock_virtio_transport\nlo\n";
    assert_eq!(stdout(&sandbox(), bash(code)), expected);
}

#[test]
fn endless_output_is_capped_and_flagged() {
    let sandbox = sandbox();
    let mut seen = 0;
    let mut signalled = false;
    // The program ends only when told to, which is once it is well past the limit.
    let program = bash("head -c 5M /dev/zero; echo past >&2; exec yes").output_limit(100_000);
    let mut count = FnWriter(|bytes: &[u8]| {
        seen += bytes.len();
        Ok(())
    });
    let mut stop = FnWriter(|_: &[u8]| {
        signalled = sandbox.signal(9).is_ok();
        Ok(())
    });
    let outcome = sandbox
        .stream(&program, None, &mut count, &mut stop)
        .unwrap();
    assert_eq!(
        (outcome.status, outcome.truncated),
        (Status::Signaled(9), true)
    );
    assert_eq!((seen, signalled), (100_000, true));
}

#[test]
fn output_exactly_at_the_limit_is_not_truncated() {
    let output = run(bash("printf 12345").output_limit(5));
    assert_eq!(
        (text(&output.stdout), output.outcome.truncated),
        ("12345", false)
    );
}

#[test]
fn large_output_on_both_streams_arrives_whole() {
    let output = run(python(
        "import sys; sys.stderr.write('e' * 300_000); sys.stdout.write('o' * 300_000)",
    ));
    assert!(output.stderr == [b'e'; 300_000] && output.stdout == [b'o'; 300_000]);
}

#[test]
fn every_byte_value_passes_in_and_out() {
    let input = Vec::from_iter((0..=255).cycle().take(1_000_003));
    assert!(run(bash("cat").input(input.clone())).stdout == input);
}

#[test]
fn a_character_split_across_writes_stays_whole() {
    let code =
        "import os, time\nfor byte in '€'.encode(): os.write(1, bytes([byte])); time.sleep(0.05)";
    assert_eq!(stdout(&sandbox(), python(code)), "€");
}

#[test]
fn a_background_child_holds_nothing_up_and_ends_with_the_run() {
    let sandbox = sandbox();
    assert_eq!(stdout(&sandbox, bash("sleep 1000 & echo done")), "done\n");
    assert_eq!(stdout(&sandbox, bash("pgrep -cx sleep || true")), "0\n");
}

#[test]
fn a_timeout_leaves_no_survivor() {
    let sandbox = sandbox();
    let program = bash("setsid sleep 1000 & trap '' TERM; echo started; sleep 1000");
    let output = sandbox
        .run(&program.timeout(Duration::from_secs(8)))
        .unwrap();
    assert_eq!(
        (output.outcome.status, text(&output.stdout)),
        (Status::TimedOut, "started\n")
    );
    assert_eq!(stdout(&sandbox, bash("pgrep -cx sleep || true")), "0\n");
}

#[test]
fn cpu_time_counts_work_and_not_waiting_and_is_each_programs_own() {
    let sandbox = sandbox();
    let limit = Duration::from_secs(2);
    let busy = bash("(while :; do :; done) & sleep 1000").cpu_timeout(limit);
    let outcome = sandbox.run(&busy).unwrap().outcome;
    assert_eq!(outcome.status, Status::CpuTimedOut);
    assert!(outcome.cpu_time >= limit, "{outcome:?}");
    let outcome = sandbox
        .run(&bash("sleep 3").cpu_timeout(limit))
        .unwrap()
        .outcome;
    assert_eq!(outcome.status, Status::Exited(0));
    assert!(!outcome.cpu_time.is_zero(), "{outcome:?}");
}

#[test]
fn input_left_open_or_unread_holds_nothing_up() {
    let sandbox = sandbox();
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(b"line\n").unwrap();
    let mut seen = Vec::new();
    let outcome = sandbox.stream(
        &python("print(input())"),
        Some(reader.as_fd()),
        &mut seen,
        &mut io::sink(),
    );
    assert_eq!(
        (outcome.unwrap().status, text(&seen)),
        (Status::Exited(0), "line\n")
    );
    assert_eq!(
        stdout(&sandbox, bash("echo ignored").input(vec![0; 5 << 20])),
        "ignored\n"
    );
    assert_eq!(stdout(&sandbox, bash("wc -c")), "0\n");
}

#[test]
fn reading_absent_input_is_an_eof_error() {
    let output = run(python("input()"));
    assert_eq!(output.outcome.status, Status::Exited(1));
    assert!(text(&output.stderr).ends_with("EOFError: EOF when reading a line\n"));
}

#[test]
fn process_pools_and_localhost_work() {
    let code = "
import multiprocessing, socket
with multiprocessing.Pool(2) as pool:
    print(pool.map(abs, [-1, -2]))
with socket.create_server(('localhost', 0)) as server:
    socket.create_connection(('localhost', server.getsockname()[1])).sendall(b'hello')
    print(server.accept()[0].recv(5))";
    assert_eq!(stdout(&sandbox(), python(code)), "[1, 2]\nb'hello'\n");
}

/// With no policy the proxy resolves and dials nothing, so none of this leaves the process.
#[test]
fn no_network_is_reachable_by_default_and_no_attempt_hangs() {
    let code = "
import errno
from socket import *
for host in ['192.0.2.1', '2001:db8::1']:
    print(errno.errorcode[socket(AF_INET6 if ':' in host else AF_INET, SOCK_DGRAM).connect_ex((host, 53))])
for host in ['192.0.2.1', '2001:db8::1', 'example.test']:
    try:
        connection = create_connection((host, 7))
        connection.sendall(b'\\0hello')
        connection.recv(1)
    except (ConnectionResetError, BrokenPipeError):
        print('reset')";
    let output = run(python(code));
    assert_eq!(
        text(&output.stdout),
        "ENETUNREACH\n".repeat(2) + &"reset\n".repeat(3),
        "{output:?}"
    );
    let denied = Vec::from_iter(
        output
            .outcome
            .denied
            .iter()
            .map(|denial| &denial.destination),
    );
    assert_eq!(denied, ["192.0.2.1:7", "[2001:db8::1]:7", "example.test:7"]);
}

#[test]
fn the_host_has_no_other_vsock_port_for_a_program() {
    let code = "
import errno
from socket import *
for port in [1, 3, 1024]:
    print(errno.errorcode[socket(AF_VSOCK).connect_ex((VMADDR_CID_HOST, port))])";
    assert_eq!(stdout(&sandbox(), python(code)), "ECONNRESET\n".repeat(3));
}

#[test]
fn a_stalled_reader_can_still_kill_the_sandbox() {
    let sandbox = sandbox();
    let (stalled, is_stalled) = mpsc::channel();
    let (release, released) = mpsc::channel::<()>();
    let result = thread::scope(|scope| {
        let sandbox = &sandbox;
        scope.spawn(move || {
            is_stalled.recv().unwrap();
            sandbox.kill();
            drop(release);
        });
        let mut stall = FnWriter(|_: &[u8]| {
            let _ = stalled.send(());
            let _ = released.recv();
            Ok(())
        });
        sandbox.stream(&bash("yes"), None, &mut stall, &mut io::sink())
    });
    assert_killed(result);
}

#[cfg(feature = "slow")]
#[test]
fn a_reader_that_stalls_far_past_the_deadline_loses_nothing() {
    for (code, status) in [
        ("print('x' * 150_000)", Status::Exited(0)),
        ("while True: print('x')", Status::TimedOut),
    ] {
        let sandbox = sandbox();
        let mut pause = Some(Duration::from_secs(22));
        let mut stall = FnWriter(|_: &[u8]| {
            thread::sleep(pause.take().unwrap_or_default());
            Ok(())
        });
        let program = python(code).timeout(Duration::from_secs(8));
        let outcome = sandbox
            .stream(&program, None, &mut stall, &mut io::sink())
            .unwrap();
        assert_eq!(
            (outcome.status, outcome.truncated, pause),
            (status, false, None)
        );
        assert_eq!(stdout(&sandbox, bash("echo alive")), "alive\n");
    }
}

#[test]
fn a_failing_sink_ends_the_program_but_not_the_sandbox() {
    let sandbox = sandbox();
    let mut failing = FnWriter(|_: &[u8]| Err(io::ErrorKind::BrokenPipe.into()));
    let error = sandbox
        .stream(&bash("yes"), None, &mut failing, &mut io::sink())
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "cannot write the program's output: broken pipe"
    );
    assert_eq!(stdout(&sandbox, bash("echo alive")), "alive\n");
}
