//! `spacelet doctor`.

mod checks;
mod machine;
mod trial;

use std::fmt::Display;

use clap::Args;
use serde::Serialize;
use serde_json::json;
use spacelet_vmm::internal::{self, Home};

use self::Verdict::{Broken, Fine, Note};
use self::trial::Trial;
use crate::failure::{Result, print};
use crate::host::{self, Host};
use crate::{emulated, jail};

#[derive(Args)]
pub struct Arguments {
    /// Print one object, with this machine's details, to attach to a bug report
    #[arg(long)]
    json: bool,
    /// Be the process that runs the trial
    #[arg(long, hide = true)]
    trial: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Fine,
    /// Sandboxes will run, but not at their best, or not at once.
    Note,
    Broken,
}

impl Verdict {
    fn word(self) -> &'static str {
        match self {
            Fine => "ok",
            Note => "note",
            Broken => "FAIL",
        }
    }
}

type Finding = (Verdict, String);

fn broken(cause: impl Display) -> Finding {
    (Broken, cause.to_string())
}

#[derive(Default)]
struct Report {
    findings: Vec<(&'static str, Finding)>,
    trial: Option<Trial>,
}

#[derive(Serialize)]
struct JsonFinding<'a> {
    subject: &'a str,
    verdict: String,
    text: &'a str,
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
            print(format_args!("{:<5} {subject:<14} {text}\n", verdict.word()))?;
        }
    }
    Ok(report.is_broken().into())
}

fn examine(home: &Home) -> Result<Report> {
    let mut report = Report::default();
    report.add("Linux", checks::linux());
    let can_start_vms = examine_host(home, &mut report)?;
    report.add("state folder", checks::state(home));
    report.add("guest kernel", checks::built(home, &internal::KERNEL));
    for (name, recipe) in internal::TEMPLATES {
        let finding = checks::built(home, recipe);
        if name == "base" {
            report.add(name, finding);
        } else {
            report.add(name, checks::optional(finding));
        }
    }
    report.add("disks", checks::installed(&checks::DISK_TOOLS));
    let image_tools = checks::installed(&checks::IMAGE_TOOLS);
    report.add("own images", checks::optional(image_tools));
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
        Ok(Host::Here) => {
            let settings = jail::from_env()?;
            report.add("KVM", (Fine, "can run Linux".into()));
            report.add("jail", checks::layers(&settings));
            report.add("cgroup", checks::cgroup(&settings));
            Ok(true)
        }
        Ok(Host::Emulated(emulation)) => {
            let text = format!(
                "{}, so sandboxes run on the emulated host, which is slow and no security boundary; \
                 use a machine with hardware virtualization for real work",
                emulation.why
            );
            report.add("KVM", (Note, text));
            let missing = emulated::missing_packages();
            if !missing.is_empty() {
                report.add("emulated host", checks::needs(&missing));
                return Ok(false);
            }
            report.add("emulated host", checks::built(home, &emulated::RECIPE));
            Ok(checks::is_cached(home, &emulated::RECIPE))
        }
        Err(failure) => {
            report.add("KVM", broken(failure.message));
            Ok(false)
        }
    }
}

impl Report {
    fn add(&mut self, subject: &'static str, finding: Finding) {
        self.findings.push((subject, finding));
    }

    fn is_broken(&self) -> bool {
        let mut findings = self.findings.iter();
        findings.any(|(_, (verdict, _))| *verdict == Broken)
    }

    fn to_json(&self) -> serde_json::Value {
        let findings = (self.findings.iter()).map(|(subject, (verdict, text))| JsonFinding {
            subject,
            verdict: verdict.word().to_lowercase(),
            text,
        });
        json!({
            "spacelet": env!("CARGO_PKG_VERSION"),
            "ok": !self.is_broken(),
            "findings": Vec::from_iter(findings),
            "trial": self.trial,
            "machine": machine::describe(),
        })
    }
}
