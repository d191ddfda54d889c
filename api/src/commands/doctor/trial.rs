//! Tries the main job on this host: a restore, a run, a fork, a save and a resume.
//!
//! A child process does it, so that a crash is a finding too, and so that it can move to the emulated
//! host. It prints a [`Trial`] as a line of JSON before each step, and once more at the end.

use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use spacelet_server::report::EXIT_TIMED_OUT;
use spacelet_vmm::host::Clock;
use spacelet_vmm::{
    Home, Hypervisor, Language, Program, Progress, Sandbox, Status, Store, Template,
};
use tempfile::TempDir;

use super::checks;
use super::finding::Verdict::{Note, Pass};
use super::finding::{Finding, failed};
use crate::console::{print, say};
use crate::failure::{Context, Failure, Result};
use crate::host::{self, Host};
use crate::logging;

const TIMEOUT: Duration = Duration::from_secs(15 * 60);
const GUEST_MEMORY: u64 = 1 << 30;
const VM_SAMPLES: usize = 5;
/// Creating a VM waits only if none was created in the last RCU grace period or two.
const PAUSE_BETWEEN_VMS: Duration = Duration::from_millis(100);
const MAX_VM_WAIT_MS: f64 = 1.0;
const VM_WAIT_ADVICE: &str = "each restore waits as long, for the kernel to move a thread of KVM's to a cgroup; \
    run `sudo mount -o remount,favordynmods /sys/fs/cgroup` at each boot, or use Linux 6.13 or newer, \
    or keep a pool";
const SAVE_NAME: &str = "trial";
/// The start of the child's messages about the warm snapshot.
const SNAPSHOT_PREFIX: &str = "warm snapshot: ";

/// How far the trial has come, and what it has measured.
#[derive(Serialize, Deserialize)]
pub struct Trial {
    /// `base` or `probe`.
    guest: String,
    passed: Vec<String>,
    /// The step that is under way, or that failed.
    unfinished: Option<String>,
    clock: Clock,
    create_vm: Option<VmTimes>,
    tsc_khz: Option<u32>,
    can_scale_tsc: Option<bool>,
}

/// Medians for `KVM_CREATE_VM`.
#[derive(Serialize, Deserialize)]
struct VmTimes {
    total_ms: f64,
    /// The part in which the calling thread was not running.
    waiting_ms: f64,
}

/// Has a child process run the trial.
pub fn run() -> (Option<Trial>, Vec<(&'static str, Finding)>) {
    let spawn = || {
        Command::new(env::current_exe()?)
            .args(["doctor", "--trial"])
            .stdin(Stdio::null())
            .output()
    };
    let output = match spawn() {
        Ok(output) => output,
        Err(error) => {
            return (
                None,
                vec![("trial", failed(format_args!("cannot start it: {error}")))],
            );
        }
    };
    let trial = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Trial>()
        .map_while(std::result::Result::ok)
        .last();
    let stderr = String::from_utf8_lossy(&output.stderr);
    let mut findings = Vec::new();
    let mut last_message = None;
    for line in stderr.lines() {
        let Some(message) = line.strip_prefix("spacelet: ") else {
            if logging::is_requested() {
                eprintln!("{line}");
            }
            continue;
        };
        if let Some(warning) = message.strip_prefix("warning: ") {
            findings.push(("jail", (Note, checks::with_jail_advice(warning))));
        } else if let Some(problem) = message.strip_prefix(SNAPSHOT_PREFIX) {
            findings.push(("training", (Note, problem.into())));
        }
        last_message = Some(message);
    }
    if let Some(finding) = trial.as_ref().and_then(Trial::vm_finding) {
        findings.push(("creating a VM", finding));
    }
    let finding = match &trial {
        Some(trial) if output.status.success() => (Pass, trial.summary()),
        _ => {
            let step = trial.as_ref().and_then(|trial| trial.unfinished.as_deref());
            let status = output.status.to_string();
            let cause = last_message.unwrap_or(&status);
            failed(format_args!("cannot {}: {cause}", step.unwrap_or("start")))
        }
    };
    findings.push(("trial", finding));
    (trial, findings)
}

/// The child process.
pub fn main() -> Result<u8> {
    thread::spawn(|| {
        thread::sleep(TIMEOUT);
        say(format_args!("it did not end in {} s", TIMEOUT.as_secs()));
        process::exit(EXIT_TIMED_OUT.into());
    });
    if let Host::Emulated(mut emulated) = host::choose()? {
        emulated.quiet = true;
        return emulated.run(host::relaunch(GUEST_MEMORY)?);
    }
    let home = Home::from_env()?;
    let is_built = checks::is_cached(&home, &spacelet_guest_kernel::RECIPE)
        && spacelet_vmm::built_in_recipe("base")
            .is_some_and(|recipe| checks::is_cached(&home, recipe));
    let mut trial = Trial::new(if is_built { "base" } else { "probe" });
    trial.begin("create a VM");
    let hypervisor = Hypervisor::open()?;
    trial.tsc_khz = Some(hypervisor.tsc_khz());
    trial.can_scale_tsc = Some(hypervisor.can_scale_tsc());
    trial.create_vm = Some(time_creating_vms(&hypervisor)?);
    if is_built {
        try_base(&home, &mut trial)?;
    } else {
        let folder = TempDir::new().context("make a temporary folder")?;
        spacelet_vmm::host::try_probe_guest(folder.path(), &mut |step| trial.begin(step))?;
    }
    trial.advance(None);
    Ok(0)
}

fn try_base(home: &Home, trial: &mut Trial) -> Result<()> {
    trial.begin("open");
    let template = Template::builder("base")
        .on_progress(|progress| {
            if let Progress::Warning { message } = progress {
                say(format_args!("{SNAPSHOT_PREFIX}{message}"));
            }
        })
        .huge_pages(false)
        .open()?;
    trial.begin("restore");
    let sandbox = template.start()?;
    sandbox.timings()?;
    trial.begin("run");
    let write = "print(6 * 7, file=open('/dev/shm/answer', 'w')); print(6 * 7)";
    expect_42(&sandbox, Language::Python, write)?;
    // The file is only in the guest's memory, so reading it shows that the memory was kept.
    let read = "echo $(</dev/shm/answer)";
    trial.begin("fork");
    let fork = sandbox.fork(1)?.remove(0);
    expect_42(&fork, Language::Bash, read)?;
    trial.begin("save");
    // Beside the cache, the root disk is linked rather than copied.
    let folder =
        TempDir::with_prefix_in("doctor-", home.folder()).context("make a temporary folder")?;
    let store = Store::open(folder.path())?;
    fork.pause(&store, SAVE_NAME)?;
    trial.begin("resume");
    expect_42(&store.resume(SAVE_NAME)?.start()?, Language::Bash, read)
}

fn expect_42(sandbox: &Sandbox, language: Language, code: &str) -> Result<()> {
    let output = sandbox.run(&Program::code(language, code).timeout(TIMEOUT))?;
    if output.outcome.status == Status::Exited(0) && output.stdout == b"42\n" {
        return Ok(());
    }
    let printed = [output.stdout, output.stderr].concat();
    Err(Failure::internal(format!(
        "a program that should print 42 ended as {:?}, and printed {:?}",
        output.outcome.status,
        String::from_utf8_lossy(&printed)
    )))
}

fn time_creating_vms(hypervisor: &Hypervisor) -> Result<VmTimes> {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let mut totals = Vec::new();
    let mut waits = Vec::new();
    // The VMs are kept, because ending one moves KVM's thread again, which would spare the next its wait.
    let mut vms = Vec::new();
    for _ in 0..VM_SAMPLES {
        thread::sleep(PAUSE_BETWEEN_VMS);
        let cpu_before = cpu_time();
        let started = Instant::now();
        vms.push(hypervisor.create_empty_vm()?);
        let total = started.elapsed();
        totals.push(total);
        waits.push(total.saturating_sub(cpu_time() - cpu_before));
    }
    Ok(VmTimes {
        total_ms: median_ms(totals),
        waiting_ms: median_ms(waits),
    })
}

fn median_ms(mut samples: Vec<Duration>) -> f64 {
    samples.sort();
    samples[samples.len() / 2].as_micros() as f64 / 1000.0
}

impl Trial {
    fn new(guest: &str) -> Self {
        Self {
            guest: guest.into(),
            passed: Vec::new(),
            unfinished: None,
            clock: host::clock(),
            create_vm: None,
            tsc_khz: None,
            can_scale_tsc: None,
        }
    }

    fn begin(&mut self, step: &str) {
        self.advance(Some(step.into()));
    }

    fn advance(&mut self, next: Option<String>) {
        let finished = std::mem::replace(&mut self.unfinished, next);
        self.passed.extend(finished);
        _ = print(format_args!("{}\n", serde_json::json!(self)));
    }

    fn summary(&self) -> String {
        if self.guest == "base" {
            return "a sandbox of base was restored, ran Python, and was forked, saved and resumed"
                .into();
        }
        "a probe guest was restored, forked, saved and resumed; \
         after `spacelet setup`, doctor tries a real sandbox"
            .into()
    }

    fn vm_finding(&self) -> Option<Finding> {
        let VmTimes {
            total_ms,
            waiting_ms,
        } = self.create_vm.as_ref()?;
        let clock = format!("{:?}", self.clock).to_lowercase();
        let text = format!("takes {total_ms:.1} ms of {clock} time");
        if *waiting_ms <= MAX_VM_WAIT_MS {
            return Some((Pass, text));
        }
        Some((
            Note,
            format!("{text}, and waits for {waiting_ms:.1} of them; {VM_WAIT_ADVICE}"),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finding(total_ms: f64, waiting_ms: f64) -> Finding {
        let trial = Trial {
            create_vm: Some(VmTimes {
                total_ms,
                waiting_ms,
            }),
            ..Trial::new("probe")
        };
        trial.vm_finding().unwrap()
    }

    #[test]
    fn the_advice_is_given_for_a_wait_and_not_for_a_slow_cpu() {
        let (verdict, text) = finding(6.1, 5.9);
        assert!(verdict == Note && text.contains("favordynmods"), "{text}");
        assert!(finding(6.1, 0.1).0 == Pass);
    }
}
