//! Which hosts a benchmark runs on, and how its samples come back from an emulated one.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use clap::ValueEnum;
use spacelet_benches::{Guest, Part, Plan, Report, STALLED_STATUS};
use spacelet_vmm::Hypervisor;
use spacelet_vmm::host::Clock;

use super::arguments::Benchmark;
use crate::console::say;
use crate::failure::{Context, Failure, Result};
use crate::host::{self, EmulatedHost, Host};

/// The emulated host's tmpfs.
const TMPFS: &str = "/dev/shm";
const MIB: u64 = 1 << 20;
const MAX_ATTEMPTS: u32 = 3;

/// One run of a benchmark, in one kind of time.
pub enum Pass {
    Here(Clock, Guest),
    Emulated(EmulatedHost),
}

/// The passes that measure `benchmark` as well as this machine can, or in the time that was asked for.
pub fn choose(benchmark: &Benchmark) -> Result<Vec<Pass>> {
    let asked = benchmark.common().clock.map(Clock::from);
    let no_kvm_reason = match host::choose()? {
        Host::Native => None,
        Host::Emulated(emulated) => Some(emulated.reason),
    };
    let clocks = match (asked, &no_kvm_reason, benchmark) {
        (Some(clock), ..) => vec![clock],
        (_, None, _) => vec![host::clock()],
        (.., Benchmark::Restore(_)) => vec![Clock::Native, Clock::Counted, Clock::Emulated],
        (.., Benchmark::Density { .. }) => vec![Clock::Emulated],
        (.., Benchmark::Soak { .. }) => vec![Clock::Native, Clock::Emulated],
        _ => vec![Clock::Counted],
    };
    let lacks_kvm = no_kvm_reason.is_some();
    let mut passes = Vec::new();
    for clock in clocks {
        let is_probe = clock == Clock::Native && lacks_kvm;
        let guest = if is_probe { Guest::Probe } else { Guest::Linux };
        let has_work = match plan(benchmark, clock, guest, lacks_kvm) {
            Some(plan) => !plan.parts.is_empty(),
            None => !is_probe || matches!(benchmark, Benchmark::Soak { .. }),
        };
        if !has_work || is_probe && Hypervisor::open().is_err() {
            continue;
        }
        if clock == host::clock() {
            passes.push(Pass::Here(clock, guest));
        } else if !spacelet_emulator::is_inside() {
            let reason = no_kvm_reason.as_deref().unwrap_or("--clock asks for it");
            passes.push(Pass::Emulated(EmulatedHost {
                counted: clock == Clock::Counted,
                ..EmulatedHost::new(reason)
            }));
        }
    }
    if passes.is_empty() {
        return Err(Failure::usage(
            "none of that can be measured here in that kind of time; try it without --clock",
        ));
    }
    Ok(passes)
}

/// The work of one pass of `restore` or `boot`, or `None` for the other benchmarks. If an emulated pass
/// is `one_of_several`, it takes only the parts that counted time can't measure.
pub fn plan(
    benchmark: &Benchmark,
    clock: Clock,
    guest: Guest,
    one_of_several: bool,
) -> Option<Plan> {
    let mut plan = match benchmark {
        Benchmark::Restore(arguments) => Plan {
            parts: Vec::from_iter(Part::value_variants().iter().copied().filter(|part| {
                if arguments.only.is_empty() {
                    *part != Part::Pandas || arguments.common.template.name == "data"
                } else {
                    arguments.only.contains(part)
                }
            })),
            language: arguments.lang.map(Into::into),
            runs: arguments.runs,
            programs: arguments.programs.clone(),
            program_runs: arguments.program_runs,
            cold_boots: arguments.cold_boots,
            at_once: arguments.at_once.clone(),
        },
        Benchmark::Boot { runs, .. } => Plan {
            parts: vec![Part::Boot],
            language: None,
            runs: None,
            programs: Vec::new(),
            program_runs: None,
            cold_boots: *runs,
            at_once: Vec::new(),
        },
        _ => return None,
    };
    plan.parts.retain(|part| part.suits(clock, guest));
    if one_of_several && clock == Clock::Emulated && benchmark.common().clock.is_none() {
        plan.parts.retain(|part| !part.suits(Clock::Counted, guest));
    }
    Some(plan)
}

/// Runs this same command on the emulated host. If that process fails, it prints why, and the inner
/// `Err` is its exit status.
pub fn run_emulated(emulated: &EmulatedHost, benchmark: &Benchmark) -> Result<Result<Report, u8>> {
    for _ in 1..MAX_ATTEMPTS {
        match run_emulated_once(emulated, benchmark)? {
            Err(STALLED_STATUS) => say("starting the benchmark again"),
            result => return Ok(result),
        }
    }
    run_emulated_once(emulated, benchmark)
}

fn run_emulated_once(emulated: &EmulatedHost, benchmark: &Benchmark) -> Result<Result<Report, u8>> {
    const FETCH: &str = "fetch the emulated host's samples";
    let common = benchmark.common();
    let folder = tempfile::tempdir().context(FETCH)?;
    let file = folder.path().join("samples.json");
    let mut launch = host::relaunch(memory_needed(benchmark))?;
    launch
        .command
        .extend(["--samples-for-parent".into(), file.clone().into()]);
    launch
        .readable
        .extend(common.firecracker.iter().chain(&common.kernel).cloned());
    launch.writable.push(folder.path().into());
    match emulated.run(launch)? {
        0 => serde_json::from_slice(&fs::read(file).context(FETCH)?)
            .map(Ok)
            .context(FETCH),
        status => Ok(Err(status)),
    }
}

/// For the guests, and for the copies and snapshots that are kept in memory.
fn memory_needed(benchmark: &Benchmark) -> u64 {
    let common = benchmark.common();
    // Firecracker's snapshots are not sparse, and it has one for each language.
    let copies = if common.firecracker.is_some() { 4 } else { 1 };
    let extra_mib = match benchmark {
        Benchmark::Restore(restore) => {
            768 + 32 * restore.at_once.iter().copied().max().unwrap_or(8)
        }
        Benchmark::Density {
            sandboxes, freed, ..
        } => 12 * sandboxes + freed,
        Benchmark::Fork {
            change,
            generations,
            ..
        } => 512 + change * (3 + 2 * generations),
        Benchmark::Io { size, .. } => 3 * size.unwrap_or(16),
        Benchmark::Mount { files, size, .. } => 512 + 4 * size + files / 32,
        Benchmark::Boot { .. } | Benchmark::Soak { .. } => 0,
    };
    common.template.size.machine.memory * copies + (1024 + u64::from(extra_mib)) * MIB
}

/// Restarts this command with its scratch files in memory, if they are not there yet. The counted clock
/// jumps whenever the machine waits for a disk.
pub fn keep_scratch_in_memory() -> Result<()> {
    const VARIABLES: [&str; 2] = ["SPACELET_SCRATCH", "TMPDIR"];
    let is_set = |name| std::env::var_os(name).is_some_and(|folder| folder == TMPFS);
    if VARIABLES.into_iter().all(is_set) {
        return Ok(());
    }
    let error = Command::new(std::env::current_exe().context("start anew")?)
        .args(std::env::args_os().skip(1))
        .envs(VARIABLES.map(|name| (name, TMPFS)))
        .exec();
    Err(error).context("start anew")
}
