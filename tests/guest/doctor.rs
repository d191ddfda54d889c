//! `spacelet doctor` tries a real guest.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

fn report(command: &mut Command) -> Value {
    let output = command.args(["doctor", "--json"]).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

fn finding<'a>(report: &'a Value, subject: &str) -> &'a Value {
    let mut findings = report["findings"].as_array().unwrap().iter();
    let found = findings.find(|finding| finding["subject"] == subject);
    found.unwrap_or_else(|| panic!("no {subject} in {report:#}"))
}

#[test]
fn with_base_built_it_tries_a_sandbox() {
    let report = report(&mut spacelet());
    assert_eq!(finding(&report, "trial")["verdict"], "ok", "{report:#}");
    let trial = &report["trial"];
    let steps = [
        "create a VM",
        "open",
        "restore",
        "run",
        "fork",
        "save",
        "resume",
    ];
    assert_eq!(trial["passed"], json!(steps));
    assert!(trial["guest"] == "base" && report["ok"] == true);
    assert!(trial["create_vm"]["total_ms"].as_f64().unwrap() > 0.0);
    assert!(report["machine"]["cpu"].is_string());
}

#[test]
fn with_nothing_built_it_tries_a_probe_guest_and_leaves_nothing() {
    let home = tempfile::tempdir().unwrap();
    let report = report(spacelet().env("SPACELET_HOME", home.path()));
    assert_eq!(finding(&report, "trial")["verdict"], "ok", "{report:#}");
    let steps = ["create a VM", "boot", "restore", "fork", "save", "resume"];
    assert_eq!(report["trial"]["passed"], json!(steps));
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
}

#[test]
fn it_fails_where_sandboxes_cannot_start_and_names_the_step() {
    let report = report(spacelet().env("SPACELET_SCRATCH", "/proc"));
    let finding = finding(&report, "trial");
    assert!(
        finding["verdict"] == "fail" && report["ok"] == false,
        "{report:#}"
    );
    assert!(
        finding["text"].as_str().unwrap().contains("/proc"),
        "{finding}"
    );
    assert_eq!(report["trial"]["unfinished"], "restore");
}
