//! `spacelet bench`.

use clap::{Args, Subcommand};
use spacelet_benches::{Counts, Report};
use spacelet_vmm::Hypervisor;

use super::TemplateChoice;
use crate::emulated::View;
use crate::failure::{Failure, Result, print};
use crate::host::{self, Emulation, Host};

#[derive(Subcommand)]
pub enum Benchmark {
    /// Time restore, first reply, first result and cold boot
    ///
    /// Where KVM can't run Linux, it times a probe guest natively, and Linux in counted time.
    Restore(Restore),
}

#[derive(Args)]
pub struct Restore {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// How many restores to time
    #[arg(long, value_name = "N", default_value_t = 200)]
    runs: u32,
    /// How many boots to time
    #[arg(long, value_name = "N", default_value_t = 5)]
    cold_boots: u32,
    /// What was measured outside the emulated host, to be printed with what is measured on it.
    #[arg(long, hide = true, value_parser = parse_report)]
    measured: Option<Report>,
    #[command(flatten)]
    template: TemplateChoice,
}

fn parse_report(json: &str) -> serde_json::Result<Report> {
    serde_json::from_str(json)
}

impl From<spacelet_benches::Error> for Failure {
    fn from(error: spacelet_benches::Error) -> Self {
        match error {
            spacelet_benches::Error::Sandbox(error) => error.into(),
            other => Self::ours(other),
        }
    }
}

pub fn main(Benchmark::Restore(arguments): &Benchmark) -> Result<u8> {
    let builder = arguments.template.builder()?;
    let counts = Counts {
        restores: arguments.runs,
        cold_boots: arguments.cold_boots,
    };
    let mut report = arguments.measured.clone().unwrap_or_default();
    let json = |report: &Report| serde_json::to_string(report).map_err(Failure::ours);

    if let Host::Emulated(emulation) = host::choose()? {
        builder.prepare()?;
        if Hypervisor::open().is_ok() {
            report.runs.push(spacelet_benches::probe(&builder, counts)?);
        }
        let measured = vec!["--measured".into(), json(&report)?.into()];
        let view = View::Only {
            read: Vec::new(),
            write: Vec::new(),
        };
        let counted = Emulation {
            counted: true,
            ..emulation
        };
        return counted.rerun_with(measured, view, arguments.template.size.memory);
    }
    report
        .runs
        .push(spacelet_benches::linux(&builder, host::clock(), counts)?);
    print(if arguments.json {
        json(&report)? + "\n"
    } else {
        report.to_string()
    })?;
    Ok(0)
}
