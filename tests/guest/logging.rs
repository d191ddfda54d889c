//! What the libraries log about a sandbox.

use std::fs;
use std::sync::Arc;

use spacelet_vmm::Command;
use tracing_subscriber::filter::LevelFilter;

use crate::subprocess::{assert_passes, is_subprocess, this_test};
use crate::support::{bash, sandbox, stdout, template};

/// With no policy the proxy resolves and dials nothing, so the connection never leaves the process.
#[test]
fn events_of_the_library_the_worker_and_the_proxy_name_their_sandbox() {
    // The proxy logs on other threads, so the subscriber must be the whole process's.
    if !is_subprocess() {
        template();
        return assert_passes(this_test());
    }
    let log_file = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt()
        .with_max_level(LevelFilter::DEBUG)
        .with_writer(Arc::new(log_file.reopen().unwrap()))
        .init();

    let sandbox = sandbox();
    let code = "exec 3<>/dev/tcp/denied.test/7; echo hello >&3; read -r <&3; echo private-$NAME";
    let program = bash(code).env("NAME", "private-value");
    let output = sandbox.run(&program).unwrap();
    assert_eq!(output.outcome.denied.len(), 1, "{output:?}");
    sandbox
        .execute(&Command::shell("echo private-command"))
        .unwrap();
    let child = sandbox.fork(1).unwrap().remove(0);
    assert_eq!(
        stdout(&child, bash("echo private-child")),
        "private-child\n"
    );
    let span = format!("sandbox{{id={}}}", sandbox.id());
    let child_span = format!("sandbox{{id={}}}", child.id());
    drop((sandbox, child));

    let log = fs::read_to_string(log_file.path()).unwrap();
    let assert_logged = |parts: &[&str]| {
        let has_all = |line: &str| parts.iter().all(|part| line.contains(part));
        assert!(log.lines().any(has_all), "no line has {parts:?}:\n{log}");
    };
    assert_logged(&[&span, "spacelet_vmm", "running a program"]);
    assert_logged(&[&span, "spacelet_vmm", "calling the guest's service"]);
    assert_logged(&[&span, "spacelet_proxy", "denied.test:7"]);
    for event in ["spawning a worker", "captured", "dropped a worker"] {
        assert_logged(&[&span, "spacelet_worker", event]);
    }
    assert_logged(&[&child_span, "running a program"]);
    assert!(!log.contains(&format!("{span}:{child_span}")), "{log}");
    assert!(!log.contains("private-"), "{log}");
}
