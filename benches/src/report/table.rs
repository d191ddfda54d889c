//! The figures as tables, which read well in a terminal and are Markdown too.

use std::fmt;

use super::{Report, case_name, cell_text, exit_cells, group_by, heading, rounded};
use crate::samples::{Series, System};

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let detail = |name| self.host.get(name).map(cell_text).unwrap_or_default();
        let [cpu, cores, kernel, build] = ["cpu", "cores", "kernel", "build"].map(detail);
        let [cpus, mib, firecracker] =
            ["guest_cpus", "guest_memory_mib", "firecracker"].map(detail);
        write!(out, "{cpu}, {cores} cores, Linux {kernel}; a {build} build")?;
        if !firecracker.is_empty() {
            write!(out, "; Firecracker {firecracker}")?;
        }
        writeln!(out, "; guests of {cpus} vCPU and {mib} MiB.")?;
        for ((clock, guest), series) in group_by(&self.series, |label| (label.clock, label.guest)) {
            let (phases, totals): (Vec<_>, _) =
                series.into_iter().partition(|series| series.label.phase);
            writeln!(out, "\n{}:\n", heading(clock, guest))?;
            write_table(out, &totals_table(totals))?;
            if !phases.is_empty() {
                writeln!(out)?;
                write_table(out, &phases_table(phases))?;
            }
        }
        Ok(())
    }
}

type Table = Vec<Vec<String>>;
/// Each table starts with this many columns of text. The others hold numbers.
const TEXT_COLUMNS: usize = 2;

fn totals_table(series: Vec<&Series>) -> Table {
    let has_firecracker = series
        .iter()
        .any(|series| series.label.system == System::Firecracker);
    let mut names = vec!["Case", "Measure", "p50", "p90", "p99", "Max", "Samples"];
    let has_exits = series.iter().any(|series| series.exits.is_some());
    if has_exits {
        names.extend(["Exits", "Faults"]);
    }
    if has_firecracker {
        names.extend(["Firecracker p50", "Its p99"]);
        if has_exits {
            names.extend(["Its exits", "Its faults"]);
        }
        names.push("Ours / its");
    }
    let exits_of = |series| exit_cells(series).into_iter().filter(|_| has_exits);
    let mut table = vec![Vec::from_iter(names.iter().map(|name| name.to_string()))];
    for ((case, measure, unit), group) in group_by(series, |label| {
        (case_name(label), &label.measure, &label.unit)
    }) {
        let series_of = |system| group.iter().find(|series| series.label.system == system);
        let mut row = vec![case, format!("{measure}, {unit}")];
        if let Some(ours) = series_of(System::Spacelet) {
            row.extend([50, 90, 99, 100].map(|percent| rounded(ours.percentile(percent))));
            row.push(ours.values.len().to_string());
            row.extend(exits_of(ours));
            if let Some(firecracker) = series_of(System::Firecracker) {
                row.extend([50, 99].map(|percent| rounded(firecracker.percentile(percent))));
                row.extend(exits_of(firecracker));
                let ratio = ours.percentile(50) / firecracker.percentile(50);
                if ratio.is_finite() {
                    row.push(format!("{ratio:.2}"));
                }
            }
        }
        row.resize(names.len(), String::new());
        table.push(row);
    }
    table
}

fn phases_table(series: Vec<&Series>) -> Table {
    let cases = group_by(series.iter().copied(), case_name);
    let mut names = vec!["System".into(), "Phase".into()];
    names.extend(cases.keys().map(|case| format!("{case}, p50 ms")));
    let mut table = vec![names];
    let series = group_by(series, |label| label.system)
        .into_values()
        .flatten();
    for ((system, phase), series) in group_by(series, |label| (label.system, &label.measure)) {
        let mut row = vec![format!("{system:?}"), phase.clone()];
        row.extend(cases.keys().map(|case| {
            series
                .iter()
                .find(|series| case_name(&series.label) == *case)
                .map_or(String::new(), |series| rounded(series.percentile(50)))
        }));
        table.push(row);
    }
    table
}

fn write_table(out: &mut fmt::Formatter<'_>, table: &Table) -> fmt::Result {
    let width = |column: usize| table.iter().map(|row| row[column].len()).max();
    let widths = Vec::from_iter((0..table[0].len()).filter_map(width));
    for (index, row) in table.iter().enumerate() {
        for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
            if column < TEXT_COLUMNS {
                write!(out, "| {cell:<width$} ")?;
            } else {
                write!(out, "| {cell:>width$} ")?;
            }
        }
        writeln!(out, "|")?;
        if index == 0 {
            for (column, &width) in widths.iter().enumerate() {
                let end = if column < TEXT_COLUMNS { '-' } else { ':' };
                write!(out, "|{}{end}", "-".repeat(width + 1))?;
            }
            writeln!(out, "|")?;
        }
    }
    Ok(())
}
