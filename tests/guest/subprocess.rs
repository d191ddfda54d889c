//! Runs a test again in a process of its own, where it may change limits, be killed, or measure
//! itself.

use std::process::Command;
use std::{env, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::spacelet;

const SUBPROCESS_VARIABLE: &str = "TEST_APART";

pub fn is_subprocess() -> bool {
    env::var_os(SUBPROCESS_VARIABLE).is_some()
}

pub fn is_emulated() -> bool {
    env::var_os("SPACELET_CLOCK").is_some()
}

/// A command that runs the calling test, in which [`is_subprocess`] is then true.
pub fn this_test() -> Command {
    this_test_under(Command::new("env"))
}

/// The calling test on an emulated host, which the test may reconfigure.
pub fn this_test_emulated() -> Command {
    let mut host = spacelet();
    host.env("SPACELET_EMULATE", "always")
        .args(["with-kvm", "--"]);
    this_test_under(host)
}

pub fn this_test_under(mut wrapper: Command) -> Command {
    let name = thread::current().name().unwrap().to_owned();
    wrapper
        .arg(env::current_exe().unwrap())
        .env(SUBPROCESS_VARIABLE, "1");
    wrapper.args(["--exact", &name, "--nocapture"]);
    wrapper
}

#[track_caller]
pub fn assert_passes(mut test: Command) {
    let result = test.output().unwrap();
    let output = String::from_utf8_lossy(&[result.stdout, result.stderr].concat()).into_owned();
    assert!(
        result.status.success() && output.contains("1 passed"),
        "{output}"
    );
}

pub fn set_rlimit(resource: Resource, value: u64) {
    let current = Some(value);
    setrlimit(
        resource,
        Rlimit {
            current,
            ..getrlimit(resource)
        },
    )
    .unwrap();
}

pub fn limit_descriptors(count: u64) {
    set_rlimit(Resource::Nofile, count);
}
