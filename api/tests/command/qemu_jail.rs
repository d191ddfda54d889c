//! The jail of the emulated host's QEMU.

use std::ffi::c_long;
use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};
use std::{env, thread};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch, apply_filter};

use crate::processes::{Running, status_field};
use crate::support::{BINARY, qemu_of, spacelet, spacelet_run, text};

const NAMESPACES: c_long = libc::SYS_unshare;
const LANDLOCK: c_long = libc::SYS_landlock_create_ruleset;

/// Takes QEMU's place, and says in one line which of the test's own things it can reach.
const FAKE_QEMU: &str = r#"#!/bin/bash
exec 2>&-
reached=
for word; do
  [[ $word == *,path=* && -e ${word#*,path=}/marker ]] || continue
  folder=${word#*,path=}
  read -r name <"$folder/marker" && reached+=" read-$name"
  echo >"$folder/new" && reached+=" write-$name"
done
read -r <'FOLDER/other/marker' && reached+=' read-other'
echo >'FOLDER/other/new' && reached+=' write-other'
: </dev/tcp/127.0.0.1/PORT && reached+=' connect'
kill -0 $PPID && reached+=' signal'
echo "reached:$reached"
"#;

/// Starts `command` as on a host that lacks these system calls.
fn start_without(calls: &[c_long], command: &mut Command) -> Running {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let missing = SeccompAction::Errno(libc::ENOSYS as u32);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, missing, TargetArch::x86_64);
    let filter = BpfProgram::try_from(filter.unwrap()).unwrap();
    let start = || {
        apply_filter(&filter).unwrap();
        Running::start(command)
    };
    thread::scope(|scope| scope.spawn(start).join().unwrap())
}

fn run_fake_qemu(missing: &[c_long], strictness: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    for name in ["input", "output", "other", "bin"] {
        fs::create_dir(folder.path().join(name)).unwrap();
        fs::write(folder.path().join(name).join("marker"), format!("{name}\n")).unwrap();
    }
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let script = FAKE_QEMU
        .replace("PORT", &listener.local_addr().unwrap().port().to_string())
        .replace("FOLDER", folder.path().to_str().unwrap());
    // A shell writes the file. If this process did, a child that another test forks meanwhile could
    // hold it open for writing, and running it would fail with ETXTBSY.
    let write = r#"printf %s "$0" >bin/qemu-system-x86_64; chmod +x bin/qemu-system-x86_64"#;
    let mut writer = Command::new("sh");
    writer.args(["-ec", write, &script]).current_dir(&folder);
    assert!(writer.status().unwrap().success());

    let path = format!(
        "{}/bin:{}",
        folder.path().display(),
        env::var("PATH").unwrap()
    );
    let mut command = spacelet_run(&["--file", "input", "--output", "output", "-c", ""]);
    command.current_dir(&folder).env("PATH", path);
    start_without(missing, command.env("SPACELET_JAIL", strictness)).output()
}

#[test]
fn qemu_reaches_only_the_named_folders_and_each_missing_layer_is_named() {
    let named = "reached: read-input read-output write-output\n";
    let unconfined =
        "reached: read-input write-input read-output write-output read-other write-other\n";
    for (missing, expected) in [
        (&[][..], named),
        (&[NAMESPACES], named),
        (&[LANDLOCK], named),
        (&[NAMESPACES, LANDLOCK], unconfined),
    ] {
        let stderr = text(&run_fake_qemu(missing, "auto").stderr);
        assert!(stderr.ends_with(expected), "{stderr}");
        for (call, words) in [
            (NAMESPACES, "without namespaces"),
            (LANDLOCK, "without Landlock"),
        ] {
            assert_eq!(stderr.contains(words), missing.contains(&call), "{stderr}");
        }
    }
}

#[test]
fn a_strict_jail_is_whole_or_an_error() {
    let output = run_fake_qemu(&[LANDLOCK], "strict");
    let stderr = text(&output.stderr);
    assert_eq!(output.status.code(), Some(125));
    assert!(
        stderr.contains("strict, but this host would have QEMU go without Landlock"),
        "{stderr}"
    );
}

/// Moves a file between folders, sets its mode and links it, which each need a Landlock right of their own.
const FILE_OPERATIONS: &str =
    "mkdir a b; echo hello >a/file; mv a/file b; chmod 640 b/file; ln b/file a";

fn assert_file_operations_worked(folder: &Path) {
    let file = folder.join("a/file");
    assert_eq!(fs::read(&file).unwrap(), b"hello\n");
    assert_eq!(
        fs::metadata(file).unwrap().permissions().mode() & 0o777,
        0o640
    );
}

#[test]
fn a_user_without_privileges_gets_the_whole_jail() {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o700)).unwrap();
    let script = format!("{FILE_OPERATIONS}; id -u; read -r line");
    let mut command = Command::new("unshare");
    command.args(["--map-user=1234", "--map-group=1234", BINARY]);
    command.args(["with-kvm", "--", "sh", "-ec", &script]);
    command.env("SPACELET_EMULATE", "always");
    command.env("SPACELET_JAIL", "strict").current_dir(&folder);
    let mut run = Running::start(&mut command);
    run.expect_line("1234");

    let qemu = qemu_of(&run);
    let process = |pid: rustix::process::Pid| format!("/proc/{}", pid.as_raw_nonzero());
    for kind in ["user", "mnt", "net", "ipc", "uts"] {
        let namespace = |pid| fs::read_link(format!("{}/ns/{kind}", process(pid))).unwrap();
        assert_ne!(namespace(qemu), namespace(run.pid()));
    }
    let filters = |pid| {
        status_field(pid, "Seccomp_filters")
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    // Spacelet's filter, and QEMU's own.
    assert_eq!(filters(qemu), filters(run.pid()) + 2);
    assert_eq!(status_field(qemu, "CapPrm").unwrap(), "0000000000000000");
    for hidden in ["dev", "proc", "sys"] {
        let entries = fs::read_dir(format!("{}/root/shares/0/{hidden}", process(qemu)));
        assert_eq!(entries.unwrap().count(), 0);
    }

    std::io::Write::write_all(run.0.stdin.as_mut().unwrap(), b"\n").unwrap();
    assert_eq!(run.status(), Some(0));
    assert_file_operations_worked(folder.path());
}

#[test]
fn the_machine_works_on_a_host_without_namespaces() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = spacelet(&["with-kvm", "--", "sh", "-ec", FILE_OPERATIONS]);
    let output = start_without(&[NAMESPACES], command.current_dir(&folder)).output();
    assert!(output.status.success(), "{}", text(&output.stderr));
    assert_file_operations_worked(folder.path());
}
