//! Clones of one snapshot share no random value and no write, and each has the right time.

use std::collections::HashSet;
use std::time::SystemTime;

use spacelet_vmm::Language;

use crate::fidelity::Case;

const CLONES: usize = if cfg!(feature = "slow") { 50 } else { 3 };

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// Runs `clones` cases, which print the time, the marks that they found, and `values` random
/// values.
fn check(clones: usize, values: usize, case: impl Fn() -> Case) {
    let mut seen = HashSet::new();
    for _ in 0..clones {
        let before = unix_seconds();
        let stdout = case().warm().success();
        let after = unix_seconds();
        let lines: Vec<_> = stdout
            .lines()
            .filter_map(|line| line.split_once(' '))
            .collect();
        let [("time", time), ("marks", "0"), randoms @ ..] = &lines[..] else {
            panic!("unexpected output: {stdout}");
        };
        assert!(
            (before..=after).contains(&time.parse().unwrap()),
            "{time} is not now"
        );
        assert_eq!(randoms.len(), values, "{stdout}");
        for (source, value) in randoms {
            assert!(seen.insert(value.to_string()), "{source} repeated {value}");
        }
    }
}

#[test]
fn python_clones_share_nothing() {
    let source = include_str!("../programs/clone.py");
    check(CLONES, 10, || Case::code(Language::Python, source));
}

fn node_clone() -> Case {
    Case::file(
        Language::JavaScript,
        "clone.js",
        include_str!("../programs/clone.js"),
    )
}

#[test]
fn node_clones_share_nothing() {
    check(CLONES, 8, node_clone);
}

/// This starts fewer clones, since each worker starts a Node of its own.
#[test]
fn workers_differ_within_a_clone_and_between_clones() {
    check(2, 10, || {
        node_clone().map_program(|program| program.args(["worker", "next-worker"]))
    });
}
