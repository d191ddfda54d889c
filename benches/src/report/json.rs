//! The summary as JSON, and the raw samples as CSV.

use serde_json::{Value, json};

use super::{Report, cell_text, exit_cells, group_by};
use crate::jobs::{PROBE, PYTHON};
use crate::samples::{COLD_BOOT, FIRST_REPLY, FIRST_RESULT, RESTORE, Series};

const LABEL_COLUMNS: [&str; 8] = [
    "system", "clock", "guest", "pool", "case", "measure", "phase", "unit",
];

impl Report {
    /// One run for each system, clock, guest and use of a pool. Its four clocks are those of
    /// `print(1+1)`, one sandbox at a time, and `figures` has all that was measured.
    pub fn summary(&self) -> Value {
        let runs = group_by(&self.series, |label| {
            (label.system, label.clock, label.guest, label.pool)
        });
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
        let mut csv = Vec::new();
        self.write_csv(&mut csv)
            .expect("rows of equal length go to memory");
        String::from_utf8_lossy(&csv).into_owned()
    }

    fn write_csv(&self, out: &mut Vec<u8>) -> csv::Result<()> {
        let mut writer = csv::Writer::from_writer(out);
        let names = LABEL_COLUMNS
            .into_iter()
            .chain(["sample", "value", "exits", "faults"])
            .map(String::from);
        writer.write_record(names.chain(self.host.keys().map(|name| format!("host.{name}"))))?;
        for series in &self.series {
            let label = json!(series.label);
            for (index, value) in series.values.iter().enumerate() {
                let cells = LABEL_COLUMNS
                    .iter()
                    .map(|name| cell_text(&label[name]))
                    .chain([index.to_string(), value.to_string()])
                    .chain(exit_cells(series))
                    .chain(self.host.values().map(cell_text));
                writer.write_record(cells)?;
            }
        }
        Ok(writer.flush()?)
    }
}

fn headline(series: &[&Series], measure: &str) -> Option<Value> {
    let is_headline = |series: &&&Series| {
        let label = &series.label;
        [PYTHON.name, PROBE].contains(&&*label.case) && label.measure == measure && !label.phase
    };
    let series = series.iter().find(is_headline)?;
    Some(json!({
        "p50_ms": series.percentile(50),
        "p90_ms": series.percentile(90),
        "p99_ms": series.percentile(99),
        "max_ms": series.percentile(100),
        "samples": series.values.len(),
    }))
}

fn figure(series: &Series) -> Value {
    json!({
        "p50": series.percentile(50),
        "p90": series.percentile(90),
        "p99": series.percentile(99),
        "max": series.percentile(100),
        "samples": series.values.len(),
        "case": series.label.case,
        "measure": series.label.measure,
        "phase": series.label.phase,
        "unit": series.label.unit,
        "exits": series.exits.map(|counts| counts.exits),
        "faults": series.exits.map(|counts| counts.faults),
    })
}
