//! What idle sandboxes cost the host.

use std::thread;
use std::time::{Duration, Instant};

use procfs::process::Process;

use crate::bench::{Bench, Setup};
use crate::contender::Contender;
use crate::error::{Error, Result};
use crate::host::{descendants, memory_kib};
use crate::jobs::PYTHON;
use crate::restore::Snapshots;
use crate::samples::Series;

/// Time for the host's counters, which are updated each second, and for the guests to fall idle.
const SETTLE_TIME: Duration = Duration::from_secs(2);

/// Keeps `count` sandboxes alive that have each run one program, and watches them for `idle`.
pub fn density(setup: &Setup, count: u32, idle: Duration) -> Result<Vec<Series>, Error> {
    let bench = Bench::new(setup, false)?;
    let snapshots = Snapshots::new(&bench);
    for contender in snapshots.restoring(Some(&PYTHON))? {
        measure(&bench, &contender, count, idle)?;
    }
    Ok(bench.finish())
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
                (bench.setup.progress)(&format!("{system:?} has started {index} of {count}"));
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
