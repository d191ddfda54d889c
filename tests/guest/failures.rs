//! A guest or a worker that dies ends its own sandbox, with the reason, and no other.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch, apply_filter,
};
use spacelet_vmm::{Command, Error, Hypervisor, Program, StopReason};

use crate::processes::{Running, descendants, status_field, wait_until};
use crate::support::*;

/// Runs `program`, which must end its sandbox, beside a neighbour that must survive.
fn run_fatal(program: Program) -> (StopReason, String) {
    let victim = sandbox();
    let neighbour = sandbox();
    let Err(Error::Stopped {
        reason, console, ..
    }) = victim.run(&program)
    else {
        panic!("the sandbox survived");
    };
    let later = victim.run(&bash("true"));
    assert!(
        matches!(&later, Err(Error::Stopped { reason: same, .. }) if *same == reason),
        "{later:?}"
    );
    assert_eq!(stdout(&neighbour, bash("echo fine")), "fine\n");
    (reason, console)
}

#[test]
fn a_panic_comes_with_the_console_as_plain_text() {
    let (reason, console) = run_fatal(bash(
        r#"sudo bash -c 'printf "<0>\e[2Jmark\n" >/dev/kmsg; echo c >/proc/sysrq-trigger'"#,
    ));
    assert_eq!(reason, StopReason::Panicked);
    assert!(
        console.contains("Kernel panic - not syncing: sysrq triggered crash"),
        "{console}"
    );
    assert!(
        console.contains("[2Jmark") && !console.contains('\x1b'),
        "{console}"
    );
}

#[test]
fn a_triple_fault_is_named() {
    let code = "sudo sh -c 'echo triple >/sys/kernel/reboot/type; echo b >/proc/sysrq-trigger'";
    assert_eq!(run_fatal(bash(code)).0, StopReason::TripleFault);
}

#[test]
fn a_reboot_is_never_taken_for_success() {
    assert_eq!(
        run_fatal(bash("sudo sh -c 'echo b >/proc/sysrq-trigger'")).0,
        StopReason::Rebooted
    );
}

#[test]
fn a_hung_guest_is_ended_by_the_host() {
    let code = "read; echo '<0>freezing' >/dev/kmsg; cd /sys/fs/cgroup; mkdir ice
        echo 1 >ice/cgroup.freeze; echo 1 >ice/cgroup.procs";
    let sandbox = sandbox();
    let freezer = Command::shell(code).user("root").open_input();
    let (freezer, _) = sandbox.spawn(&freezer).unwrap();
    let mut ended = None;
    std::thread::scope(|scope| {
        // Its answer may be frozen too.
        scope.spawn(|| freezer.write(b"\n"));
        wait_until("it is frozen", || {
            ended = sandbox
                .run(&bash("true").timeout(Duration::from_secs(1)))
                .err();
            ended.is_some()
        });
    });
    let Some(Error::Stopped {
        reason, console, ..
    }) = ended
    else {
        panic!("{ended:?}");
    };
    assert_eq!(reason, StopReason::Unresponsive);
    assert!(console.contains("freezing"), "{console}");
}

#[test]
fn a_killed_worker_is_an_error_and_workers_are_jailed() {
    let mut command = spacelet();
    let mut run = Running::start(command.args([
        "run",
        "--lang",
        "bash",
        "-c",
        "echo >file; sync; echo up; sleep 1000",
    ]));
    run.expect_line("up");
    let [_zygote_parent, zygote, worker] = descendants(run.pid())[..] else {
        panic!("expected three helper processes");
    };
    for (process, filters) in [(zygote, "2"), (worker, "3")] {
        let own_filters: u32 = status_field(run.pid(), "Seccomp_filters")
            .unwrap()
            .parse()
            .unwrap();
        let all_filters: u32 = status_field(process, "Seccomp_filters")
            .unwrap()
            .parse()
            .unwrap();
        assert_eq!((all_filters - own_filters).to_string(), filters);
        assert_eq!(status_field(process, "NoNewPrivs").unwrap(), "1");
        assert_eq!(status_field(process, "CapPrm").unwrap(), "0000000000000000");
    }
    let threads = std::fs::read_dir(format!("/proc/{}/task", worker.as_raw_nonzero())).unwrap();
    let threads =
        threads.filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?));
    let threads_by_name =
        BTreeMap::from_iter(threads.map(|thread| (status_field(thread, "Name").unwrap(), thread)));
    let count = |pid| {
        status_field(pid, "Seccomp_filters")
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    // A vCPU's thread starts from the zygote's filters, and the disks' from the main thread's.
    assert_eq!(
        ["vcpu0", "disks"].map(|name| count(threads_by_name[name]) - count(zygote)),
        [1, 2]
    );
    assert!(status_field(zygote, "NSpid").unwrap().ends_with("\t1"));
    assert_eq!(status_field(zygote, "Threads").unwrap(), "1");

    kill_process(worker, Signal::KILL).unwrap();
    let (status, stderr) = run.finish();
    let stderr = stderr.split_once(';').unwrap().0;
    assert_eq!(
        (status, stderr),
        (
            Some(125),
            "spacelet: the virtual machine failed: its worker process died"
        )
    );
}

/// `KvmUnusable` would have the command fall back to the emulated host.
#[test]
fn a_trial_guest_that_runs_out_of_host_memory_does_not_make_kvm_unusable() {
    const KVM_RUN: u64 = 0xae80;
    let is_run = SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, KVM_RUN);
    let rule = SeccompRule::new(vec![is_run.unwrap()]).unwrap();
    let rules = BTreeMap::from([(libc::SYS_ioctl, vec![rule])]);
    let fail = SeccompAction::Errno(libc::ENOMEM as u32);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, fail, TargetArch::x86_64);
    let filter = BpfProgram::try_from(filter.unwrap()).unwrap();
    let check = thread::spawn(move || {
        apply_filter(&filter).unwrap();
        Hypervisor::open().unwrap().check()
    });
    let error = check.join().unwrap().unwrap_err();
    assert!(!matches!(error, Error::KvmUnusable { .. }), "{error}");
    assert!(
        error.to_string().contains("Cannot allocate memory"),
        "{error}"
    );
}
