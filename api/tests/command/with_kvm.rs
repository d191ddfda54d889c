//! `spacelet with-kvm` on the emulated host.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::process::{Signal, geteuid, kill_process, kill_process_group};

use crate::processes::{Running, is_gone, status_field, wait_until};
use crate::support::{pattern, qemu_of, read_in_background, spacelet, text};

fn script(text: &str) -> Command {
    spacelet(&["with-kvm", "--", "sh", "-ec", text])
}

/// Starts a shell script and waits until it runs.
fn start_script(text: &str) -> Running {
    let mut run = Running::start(&mut script(&format!("echo up; {text}")));
    run.expect_line("up");
    run
}

fn last_line(bytes: &[u8]) -> String {
    text(bytes).lines().last().unwrap_or_default().to_owned()
}

fn seconds_now() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs()
}

fn folder_with_odd_name(parent: &Path) -> PathBuf {
    let folder = parent.join(OsStr::from_bytes(b"a b,c=d,,\"\xff\n"));
    fs::create_dir(&folder).unwrap();
    folder
}

#[test]
fn the_machine_has_kvm_our_files_and_exact_streams() {
    let outer = tempfile::tempdir().unwrap();
    let folder = folder_with_odd_name(outer.path());
    fs::write(outer.path().join("beside"), "readable").unwrap();
    let mut command = script(
        r#"exec 3>&2 2>log; set -x
        true <>/dev/kvm
        grep -qx Y /sys/module/kvm_amd/parameters/npt
        unshare --user --map-root-user --net --mount true
        mkdir /sys/fs/cgroup/ours /dev/shm/ours
        true <>/dev/ptmx
        test "$(ls /sys/class/net) $(cat /sys/class/net/lo/flags)" = "lo 0x9"
        test "$SPACELET_CLOCK $TMPDIR" = "emulated $SPACELET_SCRATCH"
        test "$(stat -f -c %T "$TMPDIR")" = ext2/ext3
        test "$(df --output=avail -BG "$TMPDIR" | tr -dc 0-9)" -gt 100
        test "$(cat ../beside)" = readable
        if touch ../beside; then exit 1; fi
        printf %s "$ODD" >written
        truncate -s 8G sparse; echo end >>sparse
        (echo early; sleep 1000) >unclosed &
        until test -s unclosed; do sleep 0.1; done
        id -u >numbers; date +%s >>numbers
        tee "$TMPDIR/in" >/dev/stdout; cat "$TMPDIR/in" >&3; exit 42"#,
    );
    let odd = OsStr::from_bytes(b"one \xfe\ntwo");
    let before = seconds_now();
    let mut run = Running::start(command.current_dir(&folder).env("ODD", odd));
    let input = pattern(5_000_011);
    let mut stdin = run.0.stdin.take().unwrap();
    let sent = input.clone();
    thread::spawn(move || stdin.write_all(&sent));
    let output = run.output();

    let log = fs::read(folder.join("log")).unwrap_or_else(|_| output.stderr.clone());
    assert_eq!(output.status.code(), Some(42), "{}", text(&log));
    assert!(output.stdout == input);
    // The command's own notices come first.
    assert!(output.stderr.strip_suffix(&input[..]).unwrap().len() < 4096);
    let numbers: Vec<u64> = text(&fs::read(folder.join("numbers")).unwrap())
        .lines()
        .map(|n| n.parse().unwrap())
        .collect();
    assert_eq!(numbers[0], u64::from(geteuid().as_raw()));
    assert!((before..=seconds_now()).contains(&numbers[1]));
    assert_eq!(fs::read(folder.join("written")).unwrap(), odd.as_bytes());
    assert_eq!(fs::read(folder.join("unclosed")).unwrap(), b"early\n");
    let sparse = fs::metadata(folder.join("sparse")).unwrap();
    assert_eq!(
        (sparse.len(), sparse.uid()),
        ((8 << 30) + 4, geteuid().as_raw())
    );
    assert!(sparse.blocks() < 4096);
}

#[test]
fn a_closed_reader_breaks_the_pipe_and_output_waits_for_a_late_one() {
    let mut run =
        start_script(r#"yes || echo "yes: $?" >&2; head -c 400000 /dev/zero >&2; kill -USR1 $$"#);
    let qemu = qemu_of(&run);
    drop(run.0.stdout.take());
    wait_until("QEMU ends", || is_gone(qemu));
    assert!(run.0.try_wait().unwrap().is_none());
    let output = run.output();
    assert!(
        output
            .stderr
            .ends_with(&[&b"yes: 141\n"[..], &[0; 400_000]].concat())
    );
    assert_eq!(output.status.code(), Some(128 + libc::SIGUSR1));
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = Running(
        script("echo lost")
            .stdin(Stdio::null())
            .stdout(full)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap(),
    )
    .output();
    assert_eq!(output.status.code(), Some(125));
    assert!(last_line(&output.stderr).contains("No space left"));
}

#[test]
fn ctrl_c_gets_past_stalled_streams() {
    let mut run = start_script(
        r#"trap 'trap - INT; echo caught >&2; exec yes' INT
        yes &
        until grep -q pipe_write /proc/$!/wchan && sleep 1 && grep -q pipe_write /proc/$!/wchan
        do :; done
        echo stalled >&2; wait"#,
    );
    let mut stdin = run.0.stdin.take().unwrap();
    thread::spawn(move || while stdin.write_all(&[0; 4096]).is_ok() {});
    let mut lines = BufReader::new(run.0.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    // A terminal signals the whole group.
    for expected in ["stalled", "caught"] {
        assert!(lines.any(|line| line == expected));
        kill_process_group(run.pid(), Signal::INT).unwrap();
    }
    assert_eq!(run.status(), Some(128 + libc::SIGINT));
}

#[test]
fn termination_stops_a_command_that_ignores_it() {
    let (status, _) = start_script("trap '' TERM; yes").end_with(Signal::TERM);
    assert_eq!(status, Some(128 + libc::SIGTERM));
}

#[test]
fn a_hangup_stops_the_boot() {
    let mut run = Running::start(&mut script("sleep 1000"));
    qemu_of(&run);
    wait_until("it handles the signal", || {
        let caught = status_field(run.pid(), "SigCgt").unwrap();
        u64::from_str_radix(&caught, 16).unwrap() & 1 << (libc::SIGHUP - 1) != 0
    });
    assert_eq!(run.end_with(Signal::HUP).0, Some(128 + libc::SIGHUP));
}

#[test]
fn a_dead_machine_is_an_error_with_its_cause() {
    let run = Running::start(&mut script("sleep 1000"));
    kill_process(qemu_of(&run), Signal::KILL).unwrap();
    let output = run.output();
    assert_eq!(output.status.code(), Some(125));
    let line = last_line(&output.stderr);
    assert!(
        line.contains("emulated host stopped") && line.contains("SIGKILL"),
        "{line}"
    );
}

#[test]
fn a_missing_program_is_named() {
    let output = Running::start(&mut spacelet(&["with-kvm", "no-such-program"])).output();
    assert_eq!(output.status.code(), Some(127));
    assert!(last_line(&output.stderr).contains("no-such-program"));
}

#[test]
fn the_counted_clock_runs_at_one_gigahertz_and_joined_output_keeps_its_order() {
    let (reader, writer) = std::io::pipe().unwrap();
    let lines = "echo $SPACELET_CLOCK; echo two >&2; awk '/MHz/ { print int($4 + 0.5) }' /proc/cpuinfo; echo four >&2";
    let mut command = spacelet(&["with-kvm", "--counted", "--", "sh", "-c", lines]);
    command
        .stdin(Stdio::null())
        .stdout(writer.try_clone().unwrap())
        .stderr(writer);
    let mut run = Running(command.spawn().unwrap());
    drop(command);
    let output = read_in_background(reader);
    assert_eq!(run.status(), Some(0));
    let output = text(&output.join().unwrap());
    assert!(output.ends_with("counted\ntwo\n1000\nfour\n"), "{output}");
}
