//! The limits that the host enforces, whatever the guest's kernel does.

use std::fs;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use spacelet_vmm::{Error, Jail, Sandbox, StopReason, Template};

use crate::processes::{Running, wait_until};
use crate::subprocess;
use crate::support::*;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

fn template_with_jail(edit: impl FnOnce(&mut Jail)) -> spacelet_vmm::Result<Template> {
    template();
    let mut jail = Jail::default();
    edit(&mut jail);
    Template::builder("base")
        .huge_pages(false)
        .jail(jail)
        .open()
}

/// A new cgroup, as systemd delegates one. Tests may change only the emulated host's cgroups.
fn delegate(name: &str) -> PathBuf {
    assert!(subprocess::is_emulated());
    fs::write(
        Path::new(CGROUP_ROOT).join("cgroup.subtree_control"),
        "+cpu +memory +pids",
    )
    .unwrap();
    let folder = Path::new(CGROUP_ROOT).join(name);
    fs::create_dir(&folder).unwrap();
    rustix::fs::setxattr(
        &folder,
        "user.delegate",
        b"1",
        rustix::fs::XattrFlags::empty(),
    )
    .unwrap();
    folder
}

fn sandboxes_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.to_str().unwrap().contains("/sandbox-"))
        .collect()
}

fn setting(cgroup: &Path, name: &str) -> String {
    fs::read_to_string(cgroup.join(name)).unwrap().trim().into()
}

fn counter(cgroup: &Path, file: &str, name: &str) -> u64 {
    let lines = setting(cgroup, file);
    let value = lines
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.unwrap().parse().unwrap()
}

#[test]
fn each_worker_has_a_cgroup_that_holds_it_and_goes_with_it() {
    if !subprocess::is_emulated() {
        return subprocess::assert_passes(subprocess::this_test_emulated());
    }
    let folder = delegate("library");
    let template = template_with_jail(|jail| {
        jail.cgroup = Some(folder.clone());
        jail.cpu_percent = NonZeroU32::new(30);
    })
    .unwrap();
    let sandbox = template.start().unwrap();
    assert_eq!(stdout(&sandbox, bash("echo up")), "up\n");
    let [cgroup] = sandboxes_in(&folder).try_into().unwrap();
    assert_eq!(setting(&cgroup, "cgroup.procs").lines().count(), 1);
    let settings =
        ["cpu.weight", "cpu.max", "pids.max", "memory.max"].map(|name| setting(&cgroup, name));
    assert_eq!(
        settings,
        ["1", "30000 100000", "16", &(776 << 20).to_string()]
    );
    wait_until("it is throttled", || {
        stdout(&sandbox, bash("for n in {1..2000}; do :; done"));
        counter(&cgroup, "cpu.stat", "nr_throttled") > 0
    });

    let child = sandbox.fork(1).unwrap().remove(0);
    assert_eq!(setting(&cgroup, "memory.max"), (1296 << 20).to_string());
    assert_eq!(sandboxes_in(&folder).len(), 2);
    // A worker that outgrows its limit, as a compromised worker might.
    fs::write(cgroup.join("memory.max"), "64K").unwrap();
    let ended = sandbox.run(&bash("true"));
    assert!(
        matches!(
            ended,
            Err(Error::Stopped {
                reason: StopReason::HostFailure(_),
                ..
            })
        ),
        "{ended:?}"
    );
    assert!(counter(&cgroup, "memory.events", "oom_kill") > 0);
    assert_eq!(stdout(&child, bash("echo fine")), "fine\n");
    drop((template, sandbox, child));
    assert_eq!(sandboxes_in(&folder), Vec::<PathBuf>::new());
}

#[test]
fn the_command_finds_the_cgroup_that_is_delegated_to_it() {
    if !subprocess::is_emulated() {
        return subprocess::assert_passes(subprocess::this_test_emulated());
    }
    let folder = delegate("command");
    let in_cgroup = |arguments: &[&str]| {
        let spacelet = spacelet();
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"echo 0 >"$0/cgroup.procs" && exec "$@""#])
            .arg(&folder);
        command
            .arg(spacelet.get_program())
            .args(spacelet.get_args())
            .args(arguments);
        command
    };
    let report = in_cgroup(&["doctor"]).output().unwrap().stdout;
    assert!(
        text(&report).contains(&format!("ok    cgroup         {folder:?}")),
        "{}",
        text(&report)
    );
    let mut run = Running::start(&mut in_cgroup(&[
        "run",
        "--lang",
        "bash",
        "-c",
        "echo up; read",
    ]));
    run.expect_line("up");
    assert_eq!(sandboxes_in(&folder).len(), 1);
    drop(run.0.stdin.take());
    assert_eq!(run.finish(), (Some(1), String::new()));
}

#[test]
fn a_cgroup_that_cannot_be_used_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let error = template_with_jail(|jail| jail.cgroup = Some(folder.path().into())).unwrap_err();
    assert!(
        error.to_string().contains("controllers in the cgroup"),
        "{error}"
    );
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    let error = template_with_jail(|jail| jail.cpu_percent = NonZeroU32::new(50)).unwrap_err();
    assert_eq!(
        error.to_string(),
        "a limit on CPU time needs a delegated cgroup"
    );
}

#[test]
fn a_refused_layer_is_named_and_strictness_makes_it_fatal() {
    let data = tempfile::tempdir().unwrap();
    let without_namespaces = |strictness: &str, arguments: &[&str]| {
        let spacelet = spacelet();
        let mut command = Command::new("unshare");
        // The limit is that of the new namespace alone.
        let script = r#"echo 0 >/proc/sys/user/max_user_namespaces && exec "$@""#;
        command
            .args(["--map-root-user", "sh", "-c", script, "sh"])
            .env("SPACELET_JAIL", strictness)
            // This bad key ends a server that has passed the check of its jail.
            .env("SPACELET_API_KEY", "a")
            .env("SPACELET_DATA", data.path());
        let ended = command
            .arg(spacelet.get_program())
            .args(spacelet.get_args())
            .args(arguments)
            .output()
            .unwrap();
        (
            ended.status.code().unwrap(),
            text(&[ended.stdout, ended.stderr].concat()).to_owned(),
        )
    };
    let run = ["run", "--lang", "bash", "-c", "echo ran"];
    for (strictness, arguments, status, start) in [
        (
            "auto",
            &run[..],
            0,
            "ran\nspacelet: warning: the sandbox's jail goes without",
        ),
        (
            "strict",
            &run,
            125,
            "spacelet: the jail is strict, but this host would have it go without",
        ),
        (
            "strict",
            &["doctor"],
            1,
            "FAIL  jail           workers go without",
        ),
    ] {
        let (code, output) = without_namespaces(strictness, arguments);
        assert!(
            code == status && output.contains(&format!("{start} user namespace: ")),
            "{code} {output}"
        );
    }

    let serve = |options: &[&str]| {
        without_namespaces("auto", &[&["serve", "--listen"], options].concat()).1
    };
    let output = serve(&["0.0.0.0:0"]);
    assert!(output.contains("can't give the whole jail"), "{output}");
    for options in [
        &["127.0.0.1:0"][..],
        &["0.0.0.0:0", "--allow-incomplete-jail"],
    ] {
        let output = serve(options);
        assert!(output.contains("16 or more"), "{output}");
    }
}

#[test]
fn a_slowed_disk_keeps_to_its_rate_and_holds_up_neither_calls_nor_a_fork() {
    const RATE: u64 = 1 << 20;
    let template =
        template_with_jail(|jail| jail.disk_bytes_per_second = NonZeroU64::new(RATE)).unwrap();
    let sandbox = template.start().unwrap();
    let flood = "exec dd if=/dev/zero of=big bs=256K oflag=direct status=none";
    sandbox.spawn(&spacelet_vmm::Command::shell(flood)).unwrap();
    let written = |sandbox: &Sandbox| sandbox.usage().unwrap().disk;
    wait_until("it writes", || written(&sandbox) > RATE);
    let since = Instant::now();
    let written_before = written(&sandbox);
    wait_until("it has written more", || {
        written(&sandbox) > written_before + 5 * RATE
    });
    // A slow machine can't fail this. The other 2 s allow for the burst and the request in flight.
    assert!(since.elapsed() > Duration::from_secs(3));
    assert_eq!(sandbox.processes().unwrap().len(), 1);
    assert_eq!(sandbox.fork(1).unwrap()[0].processes().unwrap().len(), 1);
}
