//! What idle sandboxes cost the host.

use std::thread;
use std::time::{Duration, Instant};

use procfs::process::Process;
use spacelet_vmm::{Language, Program, Template};

use crate::bench::{Bench, Setup};
use crate::contender::Contender;
use crate::error::{Error, Result, check};
use crate::host::memory_kib;
use crate::jobs::{PYTHON, RUN_TIMEOUT};
use crate::processes::descendants;
use crate::restore::Snapshots;
use crate::samples::{Series, System};

/// Time for the host's counters, which are updated each second, and for the guests to fall idle.
const SETTLE_TIME: Duration = Duration::from_secs(2);

/// What to keep idle.
#[derive(Debug, Clone, Copy)]
pub struct Density {
    /// How many sandboxes are alive at once.
    pub sandboxes: u32,
    /// How long they are watched.
    pub idle: Duration,
    /// How many MiB one more sandbox takes and frees, before it is idle for as long.
    pub freed: u32,
}

/// Keeps sandboxes alive that have each run one program, and watches them.
pub fn density(setup: &Setup, plan: Density) -> Result<Vec<Series>, Error> {
    let bench = Bench::new(setup, false)?;
    let snapshots = Snapshots::new(&bench);
    for contender in snapshots.restoring(Some(&PYTHON))? {
        measure(&bench, &contender, plan.sandboxes, plan.idle)?;
    }
    measure_after_freeing(&bench, &snapshots.template()?, plan)?;
    Ok(bench.finish())
}

fn measure_after_freeing(bench: &Bench, template: &Template, plan: Density) -> Result<()> {
    let Density { idle, freed, .. } = plan;
    bench.progress(&format!("taking and freeing {freed} MiB"));
    let sandbox = template.sandbox().language(Language::Python).start()?;
    let code = format!("print(len(b'x' * ({freed} << 20)) >> 20)");
    let output = sandbox.run(&Program::code(Language::Python, code).timeout(RUN_TIMEOUT))?;
    let printed = [output.stdout, output.stderr].concat();
    check("taking memory", &printed, &format!("{freed}\n"))?;
    thread::sleep(idle);
    let held = sandbox.usage()?.memory as f64 / f64::from(1 << 20);
    let case = format!("{idle:?} after freeing {freed} MiB");
    let label = bench.label(System::Spacelet, &case, "memory held");
    bench.record_as("MiB", label, held);
    Ok(sandbox.mark_files()?)
}

fn measure(bench: &Bench, contender: &Contender, count: u32, idle: Duration) -> Result<()> {
    let system = contender.system;
    let available_mib = || {
        thread::sleep(SETTLE_TIME);
        memory_kib("MemAvailable").map(|kib| kib as f64 / 1024.0)
    };
    contender.time_one()?;
    let before = available_mib()?;
    let machines = (0..count)
        .map(|index| {
            if index % 50 == 0 {
                bench.progress(&format!("{system:?} has started {index} of {count}"));
            }
            Ok(contender.start()?.machine)
        })
        .collect::<Result<Vec<_>>>()?;
    let mib_each = (before - available_mib()?) / f64::from(count);

    let processes = descendants(std::process::id());
    let used_before = cpu_time(&processes);
    let start = Instant::now();
    thread::sleep(idle);
    let used = cpu_time(&processes).saturating_sub(used_before);
    let cpu_share = used.as_secs_f64() / start.elapsed().as_secs_f64() / f64::from(count);

    for machine in machines {
        machine.check_alive()?;
        machine.destroy();
    }
    let label = |measure| bench.label(system, &format!("{count} idle"), measure);
    bench.record_as("MiB", label("memory for each"), mib_each);
    bench.record_as("% of a CPU", label("time for each"), cpu_share * 100.0);
    Ok(())
}

/// The CPU time of all threads of `processes`, in the guest or out of it, to the nanosecond.
fn cpu_time(processes: &[u32]) -> Duration {
    processes
        .iter()
        .filter_map(|&pid| Process::new(pid as i32).ok()?.tasks().ok())
        .flatten()
        .filter_map(|thread| thread.ok()?.schedstat().ok())
        .map(|stat| Duration::from_nanos(stat.sum_exec_runtime))
        .sum()
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_grandchild_is_found_and_its_time_counts() {
        let mut child = Command::new("sh")
            .args(["-c", "sh -c 'sleep 0.01; echo; read line'; exit"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let grandchildren = descendants(child.id());
        assert_eq!(grandchildren.len(), 1);
        assert!(descendants(std::process::id()).contains(&grandchildren[0]));
        assert!(cpu_time(&grandchildren) > Duration::ZERO);
        child.wait().unwrap();
    }
}
