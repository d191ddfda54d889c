//! Long-running processes: their input, output, signals and terminals.

use std::io::ErrorKind;
use std::time::Duration;

use spacelet_vmm::{Command, Error, Events, ProcessEvent, Sandbox, Status, StopReason};

use super::{assert_invalid, assert_refused, shell, test_bytes};
use crate::support::{block_on, python, sandbox, stdout, text};

/// Reads standard output until `word` has come.
#[track_caller]
fn read_until(events: &mut Events<ProcessEvent>, word: &str) -> String {
    let mut seen = String::new();
    while !seen.contains(word) {
        match events.receive().unwrap() {
            Some(ProcessEvent::Stdout(bytes)) => seen += text(&bytes),
            other => panic!("{other:?} came after {seen:?}, in place of {word:?}"),
        }
    }
    seen
}

fn count_sleep_processes(sandbox: &Sandbox) -> String {
    shell(
        sandbox,
        "grep -lx sleep /proc/[0-9]*/comm 2>/dev/null | wc -l",
    )
}

#[test]
fn processes_run_side_by_side_as_they_were_set_up() {
    let sandbox = sandbox();
    let cat = Command::new("cat")
        .args(["-"])
        .env("A", "b")
        .label("echo")
        .folder("/tmp/.");
    let (cat, mut echoes) = sandbox.spawn(&cat.open_input()).unwrap();
    let [listed] = &sandbox.processes().unwrap()[..] else {
        panic!("not one process");
    };
    assert_eq!((listed.id, listed.pid), (cat.id(), cat.pid()));
    assert_eq!(
        (&*listed.user, listed.label.as_deref()),
        ("user", Some("echo"))
    );
    assert_eq!(
        (listed.program.to_str(), listed.folder.to_str()),
        (Some("cat"), Some("/tmp"))
    );
    assert_eq!(
        (&listed.args, &listed.env),
        (&vec!["-".into()], &vec![("A".into(), "b".into())])
    );

    let report = Command::shell(
        "echo $(id -un) $(id -Gn) $HOME $PWD $A $(date +%C); cat; echo no >&2; exit 3",
    );
    let output = sandbox.execute(&report).unwrap();
    assert_eq!(text(&output.stdout), "user user /home/user /home/user 20\n");
    assert_eq!(
        (output.status, text(&output.stderr)),
        (Status::Exited(3), "no\n")
    );
    let output = sandbox
        .execute(&report.user("root").folder("../etc").env("A", "é"))
        .unwrap();
    assert_eq!(text(&output.stdout), "root root /root /root/../etc é 20\n");
    assert_eq!(
        stdout(&sandbox, python("import time; print(time.time() > 1.7e9)")),
        "True\n"
    );

    cat.write(b"one\n").unwrap();
    assert_eq!(read_until(&mut echoes, "\n"), "one\n");
    assert_eq!(cat.status().unwrap(), None);
    assert_refused(cat.resize(1, 1), ErrorKind::InvalidInput, "without one");
    assert_refused(cat.signal(999), ErrorKind::InvalidInput, "signal 999");
    let bytes = test_bytes(1_500_000);
    let output = std::thread::scope(|scope| {
        scope.spawn(|| cat.write(&bytes).and_then(|()| cat.close_input()).unwrap());
        echoes.output().unwrap()
    });
    assert!(output.stdout == bytes && !output.truncated);
    assert_eq!(cat.wait().unwrap(), Status::Exited(0));
    assert_refused(cat.write(b"x"), ErrorKind::BrokenPipe, "has ended");
    assert_eq!(sandbox.processes().unwrap(), []);

    let spawn = |command: Command| sandbox.spawn(&command);
    let valid = Command::new("true");
    assert_refused(
        spawn(Command::new("nope")),
        ErrorKind::NotFound,
        "start nope",
    );
    assert_refused(
        spawn(valid.clone().user("nope")),
        ErrorKind::InvalidInput,
        "no such user",
    );
    assert_refused(
        spawn(valid.clone().folder("nope")),
        ErrorKind::NotFound,
        "/home/user/nope",
    );
    assert_refused(
        spawn(valid.clone().folder("/root")),
        ErrorKind::PermissionDenied,
        "/root",
    );
    assert_invalid(spawn(valid.clone().args(["\0"])), "NUL");
    assert_invalid(spawn(valid.clone().env("A=", "")), "no `=`");
    assert_invalid(
        spawn(valid.clone().args(vec!["x".repeat(100_000); 6])),
        "512 KiB",
    );
    assert_refused(sandbox.process(999), ErrorKind::NotFound, "process 999");
    assert_refused(sandbox.context(cat.id()), ErrorKind::NotFound, "context");
    let without_timeout = sandbox.execute(&valid.timeout(Duration::MAX)).unwrap();
    assert_eq!(without_timeout.status, Status::Exited(0));
}

#[test]
fn a_caller_that_comes_back_finds_the_output_and_the_status() {
    let sandbox = sandbox();
    let script = Command::shell("echo one; read; echo two; echo three >&2; exit 7").open_input();
    let (process, mut events) = sandbox.spawn(&script).unwrap();
    read_until(&mut events, "one\n");
    let id = process.id();
    let position = events.position();
    drop(events);
    process.write(b"\n").unwrap();

    let process = sandbox.process(id).unwrap();
    assert_eq!(process.wait().unwrap(), Status::Exited(7));
    let rest = process
        .events(position)
        .unwrap()
        .collect::<Result<Vec<_>, _>>();
    let expected = [
        ProcessEvent::Stdout(b"two\n".into()),
        ProcessEvent::Stderr(b"three\n".into()),
        ProcessEvent::Ended(Status::Exited(7)),
    ];
    assert_eq!(rest.unwrap(), expected);
    assert_eq!(
        process.events(0).unwrap().output().unwrap().stdout,
        b"one\ntwo\n"
    );
    assert_refused(process.events(99), ErrorKind::InvalidInput, "position 99");

    let flood = Command::shell("read; head -c 3000000 /dev/zero; echo end").open_input();
    let (flood, _) = sandbox.spawn(&flood).unwrap();
    flood.write(b"\n").unwrap();
    assert_eq!(flood.wait().unwrap(), Status::Exited(0));
    let mut events = flood.events(0).unwrap();
    assert_eq!(events.receive().unwrap(), Some(ProcessEvent::Missed));
    let kept = events.output().unwrap().stdout;
    assert!((900_000..1 << 20).contains(&kept.len()) && kept.ends_with(b"\0end\n"));
}

#[test]
fn a_kill_or_a_deadline_takes_the_whole_tree_even_behind_a_stalled_reader() {
    let sandbox = sandbox();
    let detach = "setsid sleep 1000 & until grep -qx sleep /proc/$!/comm; do :; done; echo up";
    let (noisy, mut stalled) = sandbox
        .spawn(&Command::shell(format!("{detach}; yes")))
        .unwrap();
    read_until(&mut stalled, "up");
    assert_eq!(count_sleep_processes(&sandbox), "1\n");
    noisy.kill().unwrap();
    assert_eq!(noisy.status().unwrap(), Some(Status::Signaled(9)));
    assert_eq!(count_sleep_processes(&sandbox), "0\n");
    assert_eq!(stalled.output().unwrap().status, Status::Signaled(9));
    noisy.kill().unwrap();

    let (daemon, events) = sandbox.spawn(&Command::shell(detach)).unwrap();
    assert_eq!(events.output().unwrap().status, Status::Exited(0));
    assert_eq!(count_sleep_processes(&sandbox), "1\n");
    daemon.kill().unwrap();
    assert_eq!(count_sleep_processes(&sandbox), "0\n");

    let late = Command::shell(format!("{detach}; yes")).timeout(Duration::from_secs(1));
    let (late, _stalled) = sandbox.spawn(&late).unwrap();
    assert_eq!(late.wait().unwrap(), Status::TimedOut);
    assert_eq!(count_sleep_processes(&sandbox), "0\n");

    let memory_hog =
        "echo 4M >/sys/fs/cgroup$(cut -d: -f3 /proc/$$/cgroup)/memory.max; exec tail /dev/zero";
    let memory_hog = sandbox.execute(&Command::shell(memory_hog).user("root"));
    assert_eq!(memory_hog.unwrap().status, Status::OutOfMemory);

    // bash misses a signal that comes just before it blocks, so it never blocks for long.
    let graceful = "trap 'exit 5' TERM; echo up; while :; do read -t 1; done";
    let graceful = Command::shell(graceful).open_input();
    let (graceful, mut events) = sandbox.spawn(&graceful).unwrap();
    read_until(&mut events, "up");
    graceful.signal(15).unwrap();
    assert_eq!(graceful.wait().unwrap(), Status::Exited(5));
}

#[test]
fn a_terminal_has_a_size_and_takes_control_keys() {
    let sandbox = sandbox();
    let script = "stty size </dev/tty; read; stty size; cat; echo $TERM >&2; exec sleep 1000";
    let (process, mut events) = sandbox
        .spawn(&Command::shell(script).terminal(80, 24))
        .unwrap();
    assert_eq!(read_until(&mut events, "\n"), "24 80\r\n");
    process.resize(100, 30).unwrap();
    process.write(b"typed\r").unwrap();
    assert_eq!(read_until(&mut events, "100\r\n"), "typed\r\n30 100\r\n");
    process.close_input().unwrap();
    assert_eq!(read_until(&mut events, "\n"), "xterm-256color\r\n");
    process.write(b"\x03").unwrap();
    assert_eq!(events.output().unwrap().status, Status::Signaled(2));

    let output = sandbox.execute(&Command::new("seq").args(["20000"]).terminal(80, 24));
    let expected = String::from_iter((1..=20_000).map(|n| format!("{n}\r\n")));
    assert!(output.unwrap().stdout == expected.as_bytes());
}

#[test]
fn async_calls_overlap_on_one_thread_and_fail_once_the_sandbox_is_dropped() {
    block_on(async {
        let sandbox = sandbox().into_async();
        let reader = Command::shell("until [ -e go ]; do sleep 0.1; done; cat go");
        let reader = tokio::spawn(sandbox.execute(&reader));
        let (idle, mut events) = sandbox
            .spawn(&Command::new("cat").open_input())
            .await
            .unwrap();
        sandbox.files().write("go", "now").await.unwrap();
        assert_eq!(reader.await.unwrap().unwrap().stdout, b"now");

        drop(sandbox);
        for error in [
            events.receive().await.unwrap_err(),
            idle.wait().await.unwrap_err(),
        ] {
            assert!(
                matches!(
                    error,
                    Error::Stopped {
                        reason: StopReason::Killed,
                        ..
                    }
                ),
                "{error}"
            );
        }
    });
}
