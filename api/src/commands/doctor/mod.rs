//! `spacelet doctor`.

mod checks;
mod finding;
mod machine;
mod trial;

use clap::Args;
use serde_json::json;
use spacelet_vmm::Home;

use self::finding::Verdict::{Fail, Note, Pass};
use self::finding::{Finding, failed};
use self::trial::Trial;
use crate::console::print;
use crate::failure::Result;
use crate::host::{self, Host};
use crate::jail;

#[derive(Args)]
pub struct Arguments {
    /// Print one object, with this machine's details, to attach to a bug report
    #[arg(long)]
    json: bool,
    /// Be the process that runs the trial
    #[arg(long, hide = true)]
    trial: bool,
}

#[derive(Default)]
struct Report {
    findings: Vec<(&'static str, Finding)>,
    trial: Option<Trial>,
}

/// Exits with 1 if sandboxes can't run here.
pub fn main(arguments: &Arguments) -> Result<u8> {
    if arguments.trial {
        return trial::main();
    }
    let report = examine(&Home::from_env()?)?;
    if arguments.json {
        print(format_args!("{:#}\n", report.to_json()))?;
    } else {
        for (subject, (verdict, text)) in &report.findings {
            print(format_args!(
                "{:<5} {subject:<14} {text}\n",
                verdict.label()
            ))?;
        }
    }
    Ok(report.has_failure().into())
}

fn examine(home: &Home) -> Result<Report> {
    let mut report = Report::default();
    report.add("Linux", checks::linux_version());
    let can_start_vms = examine_host(home, &mut report)?;
    report.add("state folder", checks::state_folder(home));
    report.add(
        "guest kernel",
        checks::built(home, &spacelet_guest_kernel::RECIPE),
    );
    for (name, recipe) in spacelet_vmm::BUILT_IN_TEMPLATES {
        let finding = checks::built(home, recipe);
        match name {
            "base" => report.add(name, finding),
            _ => report.add(name, checks::optional(finding)),
        }
    }
    report.add("disks", checks::installed(&checks::DISK_TOOLS));
    report.add(
        "own images",
        checks::optional(checks::installed(&checks::IMAGE_TOOLS)),
    );
    if can_start_vms {
        let (trial, findings) = trial::run();
        report.findings.extend(findings);
        report.trial = trial;
    }
    Ok(report)
}

/// Returns whether a VM can be started without first building anything.
fn examine_host(home: &Home, report: &mut Report) -> Result<bool> {
    match host::choose() {
        Ok(Host::Native) => {
            let settings = jail::from_env()?;
            report.add("KVM", (Pass, "can run Linux".into()));
            report.add("jail", checks::jail_layers(&settings));
            report.add("cgroup", checks::cgroup(&settings));
            Ok(true)
        }
        Ok(Host::Emulated(emulated)) => {
            let text = format!(
                "{}, so sandboxes run on the emulated host, which is slow and no security boundary; \
                 use a machine with hardware virtualization for real work",
                emulated.reason
            );
            report.add("KVM", (Note, text));
            let missing = spacelet_emulator::missing_packages();
            if !missing.is_empty() {
                report.add("emulated host", checks::missing_packages(&missing));
                return Ok(false);
            }
            report.add(
                "emulated host",
                checks::built(home, &spacelet_emulator::RECIPE),
            );
            Ok(checks::is_cached(home, &spacelet_emulator::RECIPE))
        }
        Err(failure) => {
            report.add("KVM", failed(failure.message));
            Ok(false)
        }
    }
}

impl Report {
    fn add(&mut self, subject: &'static str, finding: Finding) {
        self.findings.push((subject, finding));
    }

    fn has_failure(&self) -> bool {
        self.findings
            .iter()
            .any(|(_, (verdict, _))| *verdict == Fail)
    }

    fn to_json(&self) -> serde_json::Value {
        let findings = self.findings.iter().map(|(subject, (verdict, text))| {
            json!({"subject": subject, "verdict": verdict.label().to_lowercase(), "text": text})
        });
        json!({
            "spacelet": env!("CARGO_PKG_VERSION"),
            "ok": !self.has_failure(),
            "findings": Vec::from_iter(findings),
            "trial": self.trial,
            "machine": machine::describe(),
        })
    }
}
