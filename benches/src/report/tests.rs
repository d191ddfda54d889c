use serde_json::json;

use super::*;
use crate::samples::{Exits, FIRST_RESULT, RESTORE, System};

fn series(system: System, case: &str, measure: &str, count: u32) -> Series {
    Series {
        label: Label {
            system,
            clock: Clock::Counted,
            guest: Guest::Linux,
            pool: false,
            case: case.into(),
            measure: measure.into(),
            phase: false,
            unit: "ms".into(),
        },
        values: (1..=count).rev().map(f64::from).collect(),
        exits: None,
    }
}

fn report() -> Report {
    Report {
        host: [("cpu".into(), json!("a \"fast\", <new> one"))].into(),
        series: vec![
            series(System::Spacelet, "JavaScript", FIRST_RESULT, 1),
            series(System::Spacelet, "Python", RESTORE, 200),
            series(System::Firecracker, "Python", RESTORE, 800),
            series(System::Spacelet, "Python, 4 GiB", RESTORE, 5),
        ],
    }
}

#[test]
fn percentiles_are_by_nearest_rank() {
    let percentiles_of = |count| {
        let series = series(System::Spacelet, "", "", count);
        [50, 90, 99, 100].map(|percent| series.percentile(percent))
    };
    assert_eq!(percentiles_of(200), [100.0, 180.0, 198.0, 200.0]);
    assert_eq!(percentiles_of(5), [3.0, 5.0, 5.0, 5.0]);
    assert_eq!(percentiles_of(1), [1.0; 4]);
}

#[test]
fn a_run_has_the_clocks_of_plain_python_and_null_for_the_rest() {
    let summary = report().summary();
    let [spacelet, firecracker] = summary["runs"].as_array().unwrap().as_slice() else {
        panic!("{summary}");
    };
    assert_eq!(spacelet["system"], "spacelet");
    assert_eq!(spacelet["restore"]["p50_ms"], 100.0);
    assert_eq!(spacelet.get("first_result"), Some(&Value::Null));
    assert_eq!(spacelet["figures"].as_array().unwrap().len(), 3);
    assert_eq!(firecracker["system"], "firecracker");
    assert_eq!(firecracker["restore"]["p99_ms"], 792.0);
}

#[test]
fn the_table_sets_the_systems_side_by_side() {
    let text = report().to_string().replace(' ', "");
    assert!(text.contains("|Python|restore,ms|100|180|198|200|200|400|792|0.25|"));
    assert!(text.contains("|Python,4GiB|restore,ms|3.00|5.00|5.00|5.00|5||||"));
}

#[test]
fn exits_and_faults_stand_beside_each_systems_time() {
    let mut report = report();
    for (index, exits, faults) in [(1, 30, 20), (2, 700, 600)] {
        report.series[index].exits = Some(Exits { exits, faults });
    }
    let text = report.to_string().replace(' ', "");
    assert!(text.contains("|100|180|198|200|200|30|20|400|792|700|600|0.25|"));
    assert_eq!(report.summary()["runs"][1]["figures"][0]["faults"], 600);
    let json = serde_json::to_string(&report).unwrap();
    assert_eq!(serde_json::from_str::<Report>(&json).unwrap(), report);
}

#[test]
fn raw_samples_survive_json_and_csv() {
    let report = report();
    let text = serde_json::to_string(&report).unwrap();
    assert_eq!(serde_json::from_str::<Report>(&text).unwrap(), report);
    let csv = report.csv();
    assert_eq!(csv.lines().count(), 1 + 1 + 200 + 800 + 5);
    assert_eq!(
        csv.lines().last().unwrap(),
        r#"spacelet,counted,linux,false,"Python, 4 GiB",restore,false,ms,4,1,,,"a ""fast"", <new> one""#
    );
}

#[test]
fn the_plot_takes_zeros_and_nothing_at_all() {
    let mut report = report();
    report.series[0].values = vec![0.0, -1.0];
    assert!(report.svg().unwrap().contains("Python, 4 GiB: restore"));
    assert!(Report::default().svg().unwrap().contains("</svg>"));
}
