//! The `spacelet` command, where KVM is usable.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::files::tree;
use crate::processes::{Running, descendants, status_field, wait_until};
use crate::support::*;

fn run_bash(options: &[&str], code: &str) -> Command {
    let mut command = spacelet();
    command
        .arg("run")
        .args(options)
        .args(["--lang", "bash", "-c", code]);
    command
}

/// The status, standard output and standard error.
fn outcome(command: &mut Command) -> (Option<i32>, String, String) {
    let output = command.output().unwrap();
    (
        output.status.code(),
        text(&output.stdout).into(),
        text(&output.stderr).into(),
    )
}

fn json_of(command: &mut Command) -> (Option<i32>, Value) {
    let (status, stdout, stderr) = outcome(command);
    (status, serde_json::from_str(&stdout).expect(&stderr))
}

fn report_on_20_mb(script: &str) {
    let folder = tempfile::tempdir().unwrap();
    let mut csv = "region,cents,note\n".to_owned();
    let mut totals = BTreeMap::new();
    let mut rows = 0u64;
    let note = "paid in full ".repeat(14);
    while csv.len() < 20_000_000 {
        let region = ["north", "süd", "east"][rows as usize % 3];
        let cents = rows * 7919 % 10_000;
        writeln!(csv, "{region},{cents},{note}").unwrap();
        *totals.entry(region).or_insert(0) += cents;
        rows += 1;
    }
    fs::write(folder.path().join("sales.csv"), csv).unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("programs")
        .join(script);
    let mut command = spacelet();
    command
        .current_dir(&folder)
        .args(["run", "--file", "sales.csv", "--output", "out"])
        .arg(script);
    assert_eq!(
        outcome(&mut command),
        (Some(0), format!("{rows} rows\n"), String::new())
    );
    let out = folder.path().join("out");
    assert_eq!(
        tree(&out),
        ["totals", "totals/by_region.json"].map(PathBuf::from)
    );
    let result: Value =
        serde_json::from_reader(File::open(out.join("totals/by_region.json")).unwrap()).unwrap();
    assert_eq!(result, json!(totals));
}

#[test]
fn python_reports_on_a_20_mb_csv() {
    report_on_20_mb("report.py");
}

#[test]
fn javascript_reports_on_a_20_mb_csv() {
    report_on_20_mb("report.mjs");
}

#[test]
fn a_script_gets_its_siblings_arguments_and_variables() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("app")).unwrap();
    fs::write(folder.path().join("app/helper.py"), "STATUS = 3").unwrap();
    let code = "import os, sys, helper\nprint(sys.argv, os.environ['K'])\nsys.exit(helper.STATUS)";
    fs::write(folder.path().join("app/main.py"), code).unwrap();
    let mut command = spacelet();
    command.current_dir(&folder).args([
        "run",
        "--file",
        "app",
        "--env",
        "K=a=b",
        "app/main.py",
        "--json",
        "-c",
        "",
    ]);
    assert_eq!(
        outcome(&mut command),
        (
            Some(3),
            "['app/main.py', '--json', '-c', ''] a=b\n".into(),
            String::new()
        )
    );
}

#[test]
fn json_has_the_status_the_output_and_the_clocks() {
    let (status, result) = json_of(&mut run_bash(
        &["--json"],
        r"printf 'é\e'; printf '\xff' >&2; kill $$",
    ));
    assert_eq!(status, Some(143));
    let expected = json!({
        "status": "signaled", "exit_code": 143, "stdout": "é\x1b", "stderr": "\u{fffd}", "stderr_base64": "/w==",
        "truncated": false, "memory_ran_out": false, "disk_full": false, "denied": [], "timings": result["timings"],
        "usage": result["usage"], "files": [], "skipped_files": [],
    });
    assert_eq!(result, expected);
    let clocks = ["restore_ms", "first_reply_ms", "first_result_ms"]
        .map(|name| result["timings"][name].as_f64().unwrap());
    assert!(clocks[0] > 0.0 && clocks.is_sorted(), "{clocks:?}");
}

#[test]
fn a_timeout_is_124_and_what_was_written_still_comes_back() {
    let out = tempfile::tempdir().unwrap();
    let options = ["--timeout", "8s", "--output", out.path().to_str().unwrap()];
    let note = "spacelet: timed out after 8s; raise --timeout\n";
    assert_eq!(
        outcome(&mut run_bash(&options, ">partial; sleep 1000")),
        (Some(124), String::new(), note.into())
    );
    assert_eq!(tree(out.path()), [PathBuf::from("partial")]);
}

#[test]
fn a_dead_guest_is_125_with_its_console() {
    let (status, result) = json_of(&mut run_bash(
        &["--json"],
        "echo before; sudo sh -c 'echo c >/proc/sysrq-trigger'",
    ));
    assert_eq!(
        (status, &result["status"], &result["stdout"]),
        (Some(125), &json!("failed"), &json!("before\n"))
    );
    assert_eq!(result["error"], "the guest's kernel panicked");
    assert!(result["console"].as_str().unwrap().contains("Kernel panic"));
}

#[test]
fn host_memory_stays_flat_under_endless_output() {
    let mut run = Running::start(&mut run_bash(&[], "cat /dev/zero"));
    let mut stdout = run.0.stdout.take().unwrap();
    let mut kib_after = |bytes| {
        assert_eq!(
            io::copy(&mut stdout.by_ref().take(bytes), &mut io::sink()).unwrap(),
            bytes
        );
        let process_tree = descendants(run.pid()).into_iter().chain([run.pid()]);
        let kib = |pid| {
            status_field(pid, "RssAnon")
                .unwrap()
                .trim_end_matches(" kB")
                .parse::<u64>()
                .unwrap()
        };
        process_tree.map(kib).sum::<u64>()
    };
    let early = kib_after(4 << 20);
    let late = kib_after(48 << 20);
    assert!(late < early + 8 * 1024, "from {early} KiB to {late} KiB");
    drop(stdout);
    assert_eq!(run.finish(), (Some(141), String::new()));
}

#[test]
fn output_waits_for_the_reader_of_a_non_blocking_pipe() {
    let (mut reader, writer) = io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    let mut command = run_bash(&[], "head -c 300000 /dev/zero");
    command.stdout(writer.try_clone().unwrap());
    let mut run = Running(command.spawn().unwrap());
    drop(command);
    wait_until("the pipe is full", || {
        let mut writable = [PollFd::new(&writer, PollFlags::OUT)];
        poll(&mut writable, Some(&Timespec::default())).unwrap() == 0
    });
    drop(writer);
    assert_eq!(io::copy(&mut reader, &mut io::sink()).unwrap(), 300_000);
    assert!(run.0.wait().unwrap().success());
}

#[test]
fn boot_fails_if_its_console_cannot_be_written() {
    let mut command = spacelet();
    command.args(["boot", "--timeout", "5m"]);
    let (status, _, stderr) = outcome(command.stdout(File::create("/dev/full").unwrap()));
    assert_eq!(status, Some(125));
    assert!(stderr.contains("No space left"), "{stderr}");
}

#[test]
fn ctrl_c_reaches_the_program_and_its_results_still_come_back() {
    let code = "
import time
try:
    print('up', flush=True)
    while True: time.sleep(0.1)
except KeyboardInterrupt:
    for index in range(300): open(str(index), 'w').close()
    exit(7)";
    let out = tempfile::tempdir().unwrap();
    let mut run = Running::start(
        spacelet()
            .args(["run", "-c", code, "--output"])
            .arg(out.path()),
    );
    run.expect_line("up");
    kill_process(run.pid(), Signal::INT).unwrap();
    assert_eq!(run.finish(), (Some(7), String::new()));
    assert_eq!(tree(out.path()).len(), 300);
}

#[test]
fn a_client_that_stops_reading_can_cancel_and_nothing_is_left() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let mut run = Running::start(&mut run_bash(&[], "echo up; trap '' INT; yes"));
        run.expect_line("up");
        assert_eq!(run.end_with(signal), (None, String::new()));
    }
}

#[test]
fn boot_has_a_console_in_both_directions() {
    // The script ends with reboot(LINUX_REBOOT_CMD_RESTART).
    let script = "echo up; read line; echo got $line; read; perl -e 'syscall(169, 0xfee1dead, 0x28121969, 0x1234567)'";
    let cmdline = format!("quiet root=/dev/vda init=/bin/bash -- -c \"{script}\"");
    let mut run =
        Running::start(spacelet().args(["boot", "--template", "base", "--cmdline", &cmdline]));
    run.expect_line("up\r");
    io::Write::write_all(run.0.stdin.as_mut().unwrap(), b"this\n").unwrap();
    run.expect_line("this\r\ngot this\r");
    io::Write::write_all(run.0.stdin.as_mut().unwrap(), b"\n").unwrap();
    assert_eq!(run.finish(), (Some(0), String::new()));
}
