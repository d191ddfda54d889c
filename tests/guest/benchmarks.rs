//! Each benchmark, briefly. They check their own results, and no time is asserted here.

use std::fs;

use serde_json::Value;

use crate::support::{spacelet, text};

/// The runs of `spacelet bench`.
fn bench(arguments: &str, files: &[&str]) -> Vec<Value> {
    let mut command = spacelet();
    command.arg("bench").args(arguments.split(' ')).args(files);
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success(), "{}", text(&output.stderr));
    let mut report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let runs: Vec<Value> = serde_json::from_value(report["runs"].take()).unwrap();
    let clock = std::env::var("SPACELET_CLOCK").unwrap_or("native".into());
    for run in &runs {
        assert_eq!(
            [&run["system"], &run["guest"], &run["clock"]],
            ["spacelet", "linux", &clock]
        );
    }
    runs
}

fn figures(run: &Value) -> Vec<String> {
    let name = |figure: &Value| {
        ["case", "measure"]
            .map(|key| figure[key].as_str().unwrap())
            .join(": ")
    };
    run["figures"]
        .as_array()
        .unwrap()
        .iter()
        .map(name)
        .collect()
}

#[test]
fn restore_reports_its_clocks_with_samples_and_a_plot() {
    let folder = tempfile::tempdir().unwrap();
    let [csv, svg] = ["a.csv", "a.svg"].map(|name| format!("{}/{name}", folder.path().display()));
    let runs = bench(
        "restore --only single,pool,rewind,process,burst,rate --lang python --runs 1 --at-once 2",
        &["--samples", &csv, "--plot", &svg],
    );
    let [plain, pooled] = runs.as_slice() else {
        panic!("{runs:?}");
    };
    assert_eq!([&plain["pool"], &pooled["pool"]], [false, true]);
    let [restore, reply, result] = ["restore", "first_reply", "first_result"]
        .map(|clock| plain[clock]["p50_ms"].as_f64().unwrap());
    assert!(0.0 < restore && 0.0 < reply && reply <= result);
    assert_eq!(pooled["first_result"]["samples"], 1);
    for name in [
        "Python: fork",
        "Python, after a rewind: sustained rate",
        "Python, a whole `spacelet run`: first result",
        "Python, 2 at once: first result",
        "Python, 2 at once: sustained rate",
    ] {
        assert!(figures(plain).contains(&name.into()), "{name}");
    }
    let [csv, svg] = [csv, svg].map(|file| fs::read_to_string(file).unwrap());
    assert!(csv.contains(&format!(",Python,first result,false,ms,0,{result},")));
    assert!(svg.contains("Python, from a pool: first result"));
}

#[test]
fn restore_times_a_server_with_a_pool_and_without() {
    let runs = bench(
        "restore --only programs,cell --programs primes.py --program-runs 1 --runs 1",
        &[],
    );
    assert_eq!([&runs[0]["pool"], &runs[1]["pool"]], [true, false]);
    for run in &runs {
        assert_eq!(
            figures(run),
            [
                "everyday/primes.py: first result",
                "everyday programs: geometric mean",
                "everyday programs: slowest program",
                "Python, a new sandbox's first cell: first result",
            ]
        );
    }
}

#[test]
#[cfg(feature = "slow")]
fn restore_times_a_servers_run_and_exec() {
    let runs = bench("restore --only server,exec --lang bash --runs 1", &[]);
    let figures = Vec::from_iter(runs.iter().flat_map(figures));
    for name in [
        "bash, through `/v1/run`: restore",
        "`exec` of `python3 -c`, again: first result",
    ] {
        assert!(figures.contains(&name.into()), "{name}");
    }
}

#[test]
fn boot_reports_a_cold_boot() {
    let runs = bench("boot --runs 1", &[]);
    assert_eq!(runs[0]["cold_boot"]["samples"], 1);
    assert_eq!(runs[0].get("restore"), Some(&Value::Null));
}

#[test]
fn density_reports_memory_and_time() {
    let runs = bench("density --sandboxes 2 --idle 100ms --freed 1M", &[]);
    assert_eq!(
        figures(&runs[0]),
        [
            "2 idle: memory for each",
            "2 idle: time for each",
            "100ms after freeing 1 MiB: memory held"
        ]
    );
}

#[test]
fn fork_reports_the_pause_and_the_childs_result() {
    let runs = bench(
        "fork --runs 1 --change 1M --generations 1 --other-memory 512M",
        &[],
    );
    for measure in ["the parent's pause", "first result"] {
        assert!(figures(&runs[0]).contains(&format!("512 MiB, generation 1: {measure}")));
    }
}

#[test]
#[cfg(feature = "slow")]
fn restore_compares_pandas_with_a_fresh_python() {
    let runs = bench("restore --template data --only pandas --runs 1", &[]);
    for name in [
        "pandas: first result",
        "pandas, in a fresh python3: first result",
    ] {
        assert!(figures(&runs[0]).contains(&name.into()), "{name}");
    }
}

#[test]
fn io_reports_each_kind_of_transfer() {
    assert_eq!(figures(&bench("io --runs 1 --size 1M", &[])[0]).len(), 6);
}

#[test]
#[cfg(feature = "slow")]
fn restore_runs_every_everyday_program_a_large_machine_and_a_cold_cache() {
    let runs = bench(
        "restore --only programs,large,cold --runs 1 --program-runs 1",
        &[],
    );
    let figures = Vec::from_iter(runs.iter().flat_map(figures));
    let count = |part: &str| figures.iter().filter(|name| name.contains(part)).count();
    assert!(count("everyday/") >= 2 * 30, "{figures:?}");
    assert_eq!([count("4 GiB"), count("cold page cache")], [2, 2]);
}

#[test]
fn mount_times_each_case_in_both_places() {
    let runs = bench("mount --runs 1 --files 3 --size 1M", &[]);
    let figures = figures(&runs[0]);
    assert_eq!(figures.len(), 6, "{figures:?}");
    assert!(
        figures.contains(&"reading 1 MiB: mount".into()),
        "{figures:?}"
    );
}
