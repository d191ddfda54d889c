//! Which hosts a benchmark runs on, and how its samples come back from an emulated one.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use clap::ValueEnum;
use spacelet_benches::{Clock, Guest, Part, Plan, Report};
use spacelet_vmm::Hypervisor;

use super::arguments::Benchmark;
use crate::emulated::{self, Extras, View};
use crate::failure::{Failure, Result};
use crate::host::{self, Emulation, Host};

/// The emulated host's tmpfs.
const IN_MEMORY: &str = "/dev/shm";
const MIB: u64 = 1 << 20;

pub enum Pass {
    Here(Clock, Guest),
    Emulated(Emulation),
}

/// All that it takes to measure `benchmark` as well as this machine can, or as was asked.
pub fn choose(benchmark: &Benchmark) -> Result<Vec<Pass>> {
    let asked = benchmark.common().clock.map(Clock::from);
    let why = match host::choose()? {
        Host::Here => None,
        Host::Emulated(emulation) => Some(emulation.why),
    };
    let clocks = match (asked, &why, benchmark) {
        (Some(clock), ..) => vec![clock],
        (_, None, _) => vec![host::clock()],
        (.., Benchmark::Restore(_)) => vec![Clock::Native, Clock::Counted, Clock::Emulated],
        (.., Benchmark::Density { .. }) => vec![Clock::Emulated],
        (.., Benchmark::Soak { .. }) => vec![Clock::Native, Clock::Emulated],
        _ => vec![Clock::Counted],
    };
    let pass = |clock| {
        let is_probe = clock == Clock::Native && why.is_some();
        let guest = if is_probe { Guest::Probe } else { Guest::Linux };
        let has_work = plan(benchmark, clock, guest, why.is_some()).map_or(
            !is_probe || matches!(benchmark, Benchmark::Soak { .. }),
            |plan| !plan.parts.is_empty(),
        );
        if !has_work || is_probe && Hypervisor::open().is_err() {
            None
        } else if clock == host::clock() {
            Some(Pass::Here(clock, guest))
        } else {
            (!emulated::is_inside()).then(|| {
                Pass::Emulated(Emulation {
                    is_announced: false,
                    why: why.clone().unwrap_or("--clock asks for it".into()),
                    counted: clock == Clock::Counted,
                    extras: Extras::default(),
                })
            })
        }
    };
    let passes = Vec::from_iter(clocks.into_iter().filter_map(pass));
    if passes.is_empty() {
        return Err(Failure::usage(
            "none of that can be measured here in that kind of time; try it without --clock",
        ));
    }
    Ok(passes)
}

/// What one pass of a benchmark that times starts is to do. As `one_of_several`, an emulated pass
/// takes only what counted time can't.
pub fn plan(
    benchmark: &Benchmark,
    clock: Clock,
    guest: Guest,
    one_of_several: bool,
) -> Option<Plan> {
    let mut plan = match benchmark {
        Benchmark::Restore(arguments) => Plan {
            parts: Vec::from_iter(Part::value_variants().iter().copied().filter(|part| {
                match arguments.only.is_empty() {
                    true => *part != Part::Pandas || arguments.common.template.name == "data",
                    false => arguments.only.contains(part),
                }
            })),
            language: arguments.lang.map(Into::into),
            runs: arguments.runs,
            cold_boots: arguments.cold_boots,
            at_once: arguments.at_once.clone(),
        },
        Benchmark::Boot { runs, .. } => Plan {
            parts: vec![Part::Boot],
            language: None,
            runs: None,
            cold_boots: *runs,
            at_once: Vec::new(),
        },
        _ => return None,
    };
    plan.parts.retain(|part| part.suits(clock, guest));
    if one_of_several && clock == Clock::Emulated && benchmark.common().clock.is_none() {
        (plan.parts).retain(|part| !part.suits(Clock::Counted, guest));
    }
    Some(plan)
}

/// Runs this same command on the emulated host. If that fails, it has said why: here is its status.
pub fn emulate(emulation: Emulation, benchmark: &Benchmark) -> Result<Result<Report, u8>> {
    let common = benchmark.common();
    let lost = |error: &dyn std::fmt::Display| {
        Failure::ours(format!("cannot fetch the emulated host's samples: {error}"))
    };
    let folder = tempfile::tempdir().map_err(|error| lost(&error))?;
    let file = folder.path().join("samples.json");
    let view = View::Only {
        read: Vec::from_iter(common.firecracker.iter().chain(&common.kernel).cloned()),
        write: vec![folder.path().into()],
    };
    let more = vec!["--hand-back".into(), file.clone().into()];
    match emulation.rerun_with(more, view, memory_needed(benchmark))? {
        0 => {
            let text = fs::read(file).map_err(|error| lost(&error))?;
            (serde_json::from_slice(&text).map(Ok)).map_err(|error| lost(&error))
        }
        status => Ok(Err(status)),
    }
}

/// For the guests, and for the copies and snapshots that are kept in memory.
fn memory_needed(benchmark: &Benchmark) -> u64 {
    let common = benchmark.common();
    // The peer's snapshots are not sparse, and it has one for each language.
    let copies = if common.firecracker.is_some() { 3 } else { 1 };
    let more = match benchmark {
        Benchmark::Restore(it) => 32 * it.at_once.iter().copied().max().unwrap_or(8),
        Benchmark::Density { sandboxes, .. } => 12 * sandboxes,
        Benchmark::Fork {
            change,
            generations,
            ..
        } => 512 + change * (3 + 2 * generations),
        Benchmark::Io { size, .. } => 3 * size.unwrap_or(16),
        Benchmark::Boot { .. } | Benchmark::Soak { .. } => 0,
    };
    common.template.size.machine.memory * copies + (1024 + u64::from(more)) * MIB
}

/// Starts this command anew with its scratch files in memory, unless they are. The counted clock
/// jumps whenever the machine waits for a disk.
pub fn keep_scratch_in_memory() -> Result<()> {
    const VARIABLES: [&str; 2] = ["SPACELET_SCRATCH", "TMPDIR"];
    let is_set = |name| std::env::var_os(name).is_some_and(|folder| folder == IN_MEMORY);
    if VARIABLES.into_iter().all(is_set) {
        return Ok(());
    }
    let error = std::env::current_exe().map_or_else(
        |error| error,
        |binary| {
            Command::new(binary)
                .args(std::env::args_os().skip(1))
                .envs(VARIABLES.map(|name| (name, IN_MEMORY)))
                .exec()
        },
    );
    Err(Failure::ours(format!("cannot start anew: {error}")))
}
