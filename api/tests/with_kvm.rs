//! `spacelet with-kvm` on the emulated host. Boots are slow, so each test checks all that one can.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::process::{Pid, Signal, geteuid, kill_process, kill_process_group};

/// Only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(900);

fn with_kvm(options: &[&str], command: &[&str]) -> Command {
    // The tests may have been started with signals ignored, as a background job is.
    let mut spacelet = Command::new("env");
    spacelet.args(["--default-signal", env!("CARGO_BIN_EXE_spacelet")]);
    spacelet
        .arg("with-kvm")
        .args(options)
        .arg("--")
        .args(command);
    spacelet.env("SPACELET_EMULATE", "always").process_group(0);
    spacelet
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    spacelet
}

fn script(text: &str) -> Command {
    with_kvm(&[], &["sh", "-ec", text])
}

fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let step = Duration::from_millis(20);
    for _ in 0..PATIENCE.div_duration_f32(step) as u32 {
        if condition() {
            return;
        }
        thread::sleep(step);
    }
    panic!("gave up waiting until {what}");
}

/// A `spacelet` process, killed if the test fails.
struct Run(Child);

impl Run {
    fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    /// Starts `text` and waits until it runs.
    fn running(text: &str) -> Self {
        let mut run = Self::start(&mut script(&format!("echo up; {text}")));
        let mut line = [0; 3];
        run.0
            .stdout
            .as_mut()
            .unwrap()
            .read_exact(&mut line)
            .unwrap();
        assert_eq!(&line, b"up\n");
        run
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    fn qemu(&self) -> Pid {
        let parent = format!("\nPPid:\t{}\n", self.0.id());
        let is_ours = |pid: &Pid| {
            let status = process_status(*pid);
            status.contains(&parent) && status.contains("qemu")
        };
        let names = fs::read_dir("/proc")
            .unwrap()
            .map(|entry| entry.unwrap().file_name());
        let mut pids = names.filter_map(|name| Pid::from_raw(name.to_str()?.parse().ok()?));
        pids.find(is_ours).unwrap()
    }

    /// Leaves input open and output unread.
    fn status(&mut self) -> Option<i32> {
        wait_until("spacelet ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }

    fn finish(mut self) -> Output {
        let stdout = self.0.stdout.take().map(read_in_background);
        let stderr = self.0.stderr.take().map(read_in_background);
        self.status();
        let [stdout, stderr] = [stdout, stderr].map(|reader| reader.map(|it| it.join().unwrap()));
        Output {
            status: self.0.wait().unwrap(),
            stdout: stdout.unwrap_or_default(),
            stderr: stderr.unwrap_or_default(),
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn read_in_background(mut pipe: impl Read + Send + 'static) -> thread::JoinHandle<Vec<u8>> {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        pipe.read_to_end(&mut bytes).unwrap();
        bytes
    })
}

fn process_status(pid: Pid) -> String {
    fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).unwrap_or_default()
}

fn is_gone(pid: Pid) -> bool {
    let status = process_status(pid);
    status.is_empty() || status.contains("(zombie)")
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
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

fn awkward_folder_in(parent: &Path) -> PathBuf {
    let folder = parent.join(OsStr::from_bytes(b"a b,c=d,,\"\xff\n"));
    fs::create_dir(&folder).unwrap();
    folder
}

#[test]
fn the_machine_has_kvm_and_our_files() {
    let outer = tempfile::tempdir().unwrap();
    let folder = awkward_folder_in(outer.path());
    fs::write(outer.path().join("beside"), "readable").unwrap();
    let mut command = script(
        r#"set -x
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
        id -u >/dev/stdout; date +%s"#,
    );
    let odd = OsStr::from_bytes(b"one \xfe\ntwo");
    let before = seconds_now();
    let output = Run::start(command.current_dir(&folder).env("ODD", odd)).finish();

    assert!(output.status.success(), "{}", text(&output.stderr));
    let numbers: Vec<u64> = text(&output.stdout)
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
fn streams_are_separate_and_exact() {
    let input: Vec<u8> = (0..5_000_011_u32).map(|n| (n ^ (n >> 11)) as u8).collect();
    let mut run = Run::start(&mut script(
        r#"tee "$TMPDIR/in"; cat "$TMPDIR/in" >&2; exit 42"#,
    ));
    let (mut stdin, sent) = (run.0.stdin.take().unwrap(), input.clone());
    thread::spawn(move || stdin.write_all(&sent).unwrap());
    let output = run.finish();
    assert_eq!(output.status.code(), Some(42));
    assert!(output.stdout == input);
    // Our own notices come first.
    let notices = output
        .stderr
        .strip_suffix(&input[..])
        .expect("all of standard error");
    assert!(notices.len() < 4096);
}

#[test]
fn output_waits_for_a_reader_that_comes_after_the_end() {
    let mut run = Run::running("head -c 400000 /dev/zero; kill -USR1 $$");
    let qemu = run.qemu();
    wait_until("QEMU ends", || is_gone(qemu));
    assert!(run.0.try_wait().unwrap().is_none());
    let output = run.finish();
    assert_eq!(output.stdout.len(), 400_000);
    assert_eq!(output.status.code(), Some(128 + libc::SIGUSR1));
}

#[test]
fn a_closed_reader_breaks_the_pipe() {
    let mut run = Run::running("exec yes");
    drop(run.0.stdout.take());
    assert_eq!(run.status(), Some(128 + libc::SIGPIPE));
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = Run::start(script("echo lost").stdout(full)).finish();
    assert_eq!(output.status.code(), Some(125));
    assert!(last_line(&output.stderr).contains("No space left"));
}

#[test]
fn ctrl_c_gets_past_stalled_streams() {
    let mut run = Run::running(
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
fn no_qemu_outlives_us() {
    for (signal, status) in [
        (Signal::TERM, Some(143)),
        (Signal::HUP, Some(129)),
        (Signal::KILL, None),
    ] {
        let mut run = Run::running("trap '' TERM HUP; yes");
        let qemu = run.qemu();
        kill_process(run.pid(), signal).unwrap();
        assert_eq!(run.status(), status);
        wait_until("QEMU ends", || is_gone(qemu));
    }
}

#[test]
fn a_dead_machine_is_an_error_with_its_cause() {
    let run = Run::running("sleep 1000");
    kill_process(run.qemu(), Signal::KILL).unwrap();
    let output = run.finish();
    assert_eq!(output.status.code(), Some(125));
    let line = last_line(&output.stderr);
    assert!(
        line.contains("emulated host stopped") && line.contains("SIGKILL"),
        "{line}"
    );
}

#[test]
fn a_missing_program_is_named() {
    let output = Run::start(&mut with_kvm(&[], &["no-such-program"])).finish();
    assert_eq!(output.status.code(), Some(127));
    assert!(last_line(&output.stderr).contains("no-such-program"));
}

#[test]
fn the_counted_clock_runs_at_one_gigahertz_and_joined_output_keeps_its_order() {
    let (reader, writer) = std::io::pipe().unwrap();
    let lines = "echo $SPACELET_CLOCK; echo two >&2; awk '/MHz/ { print int($4 + 0.5) }' /proc/cpuinfo; echo four >&2";
    let mut command = with_kvm(&["--counted"], &["sh", "-c", lines]);
    let mut run = Run::start(command.stdout(writer.try_clone().unwrap()).stderr(writer));
    drop(command);
    let output = read_in_background(reader);
    assert_eq!(run.status(), Some(0));
    let output = text(&output.join().unwrap());
    assert!(output.ends_with("counted\ntwo\n1000\nfour\n"), "{output}");
}
