//! The figures, for programs and for people.

mod json;
mod plot;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::hash::Hash;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spacelet_vmm::host::Clock;

use crate::samples::{Guest, Label, Series};

/// All that one benchmark measured. It serializes as its raw samples, and displays as tables.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// What [`describe`](crate::describe) found.
    pub host: BTreeMap<String, Value>,
    /// In the order of measuring.
    pub series: Vec<Series>,
}

/// Groups series by a key of their label, in the order of first appearance.
fn group_by<'a, K: Hash + Eq>(
    series: impl IntoIterator<Item = &'a Series>,
    key: impl Fn(&'a Label) -> K,
) -> IndexMap<K, Vec<&'a Series>> {
    let mut groups = IndexMap::<K, Vec<_>>::new();
    for series in series {
        groups.entry(key(&series.label)).or_default().push(series);
    }
    groups
}

fn heading(clock: Clock, guest: Guest) -> String {
    let guest = match guest {
        Guest::Linux => "Linux guest",
        Guest::Probe => "Probe guest (this KVM cannot run Linux)",
    };
    let clock = match clock {
        Clock::Native => "native time",
        Clock::Counted => "counted time (1 ns per instruction; a model, not a hardware time)",
        Clock::Emulated => "emulated time (a software CPU; not a hardware time)",
    };
    format!("{guest}, {clock}")
}

fn case_name(label: &Label) -> String {
    let pool = if label.pool { ", from a pool" } else { "" };
    format!("{}{pool}", label.case)
}

/// The exits and the faults, or nothing if they were not counted.
fn exit_cells(series: &Series) -> [String; 2] {
    let counts = series.exits.map(|counts| [counts.exits, counts.faults]);
    counts.map_or_else(Default::default, |counts| counts.map(|n| n.to_string()))
}

/// To three significant digits, or to a whole number if that is more.
fn rounded(value: f64) -> String {
    let decimals = [99.95, 9.995, 0.9995]
        .iter()
        .filter(|bound| value.abs() < **bound)
        .count();
    format!("{value:.decimals$}")
}

/// A string without its quotes, and nothing for null.
fn cell_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
