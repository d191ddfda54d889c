//! The summary as JSON, and the raw samples as CSV.

use serde_json::{Value, json};

use super::{Report, grouped, plain};
use crate::jobs::{PROBE, PYTHON};
use crate::samples::{COLD_BOOT, FIRST_REPLY, FIRST_RESULT, RESTORE, Series};

const LABEL_COLUMNS: [&str; 8] = [
    "system", "clock", "guest", "pool", "case", "measure", "phase", "unit",
];

impl Report {
    /// One run for each system, clock, guest and use of a pool. Its four clocks are those of
    /// `print(1+1)`, one sandbox at a time, and `figures` has all that was measured.
    pub fn summary(&self) -> Value {
        let runs = grouped(&self.series, |it| (it.system, it.clock, it.guest, it.pool));
        let runs = runs.iter().map(|((system, clock, guest, pool), series)| {
            json!({
                "system": system,
                "clock": clock,
                "guest": guest,
                "pool": pool,
                "restore": headline(series, RESTORE),
                "first_reply": headline(series, FIRST_REPLY),
                "first_result": headline(series, FIRST_RESULT),
                "cold_boot": headline(series, COLD_BOOT),
                "figures": Vec::from_iter(series.iter().map(|series| figure(series))),
            })
        });
        json!({"runs": Vec::from_iter(runs), "host": self.host})
    }

    /// A row for each sample, which also has the host's details.
    pub fn csv(&self) -> String {
        let names = (LABEL_COLUMNS.iter().chain(&["sample", "value"])).map(|it| it.to_string());
        let mut text = row(names.chain(self.host.keys().map(|name| format!("host.{name}"))));
        for series in &self.series {
            let label = json!(series.label);
            for (index, value) in series.values.iter().enumerate() {
                let cells = LABEL_COLUMNS.iter().map(|name| plain(&label[name]));
                let cells = cells.chain([index.to_string(), value.to_string()]);
                text += &row(cells.chain(self.host.values().map(plain)));
            }
        }
        text
    }
}

fn headline(series: &[&Series], measure: &str) -> Option<Value> {
    let is_it = |series: &&&Series| {
        let label = &series.label;
        [PYTHON.name, PROBE].contains(&&*label.case) && label.measure == measure && !label.phase
    };
    let summary = series.iter().find(is_it)?.summary();
    Some(json!({
        "p50_ms": summary.p50,
        "p90_ms": summary.p90,
        "p99_ms": summary.p99,
        "max_ms": summary.max,
        "samples": summary.samples,
    }))
}

fn figure(series: &Series) -> Value {
    let (mut figure, label) = (json!(series.summary()), &series.label);
    figure["case"] = json!(label.case);
    figure["measure"] = json!(label.measure);
    figure["phase"] = json!(label.phase);
    figure["unit"] = json!(label.unit);
    figure
}

fn row(cells: impl Iterator<Item = String>) -> String {
    let quoted = cells.map(|cell| match cell.contains([',', '"', '\n', '\r']) {
        true => format!("\"{}\"", cell.replace('"', "\"\"")),
        false => cell,
    });
    Vec::from_iter(quoted).join(",") + "\n"
}
