//! What idle sandboxes cost the host.

use std::fs;
use std::thread;
use std::time::{Duration, Instant};

use crate::bench::{Bench, Setup};
use crate::contender::Contender;
use crate::error::{Error, Result};
use crate::host::{descendants, listing, memory_kib};
use crate::jobs::PYTHON;
use crate::restore::Sources;
use crate::samples::Series;

/// For the host's counters, which are updated each second, and for the guests to fall idle.
const SETTLING: Duration = Duration::from_secs(2);

/// Keeps `count` sandboxes alive that have each run one program, and watches them for `idle`.
pub fn density(setup: &Setup, count: u32, idle: Duration) -> Result<Vec<Series>, Error> {
    let bench = Bench::new(setup, false)?;
    let sources = Sources::new(&bench);
    for contender in sources.restoring(Some(&PYTHON))? {
        measure(&bench, &contender, count, idle)?;
    }
    Ok(bench.finish())
}

fn measure(bench: &Bench, contender: &Contender, count: u32, idle: Duration) -> Result<()> {
    let system = contender.system;
    let available_mib = || {
        thread::sleep(SETTLING);
        memory_kib("MemAvailable").map(|kib| kib as f64 / 1024.0)
    };
    contender.alone()?;
    let before = available_mib()?;
    let machines = (0..count).map(|index| {
        if index % 50 == 0 {
            (bench.setup.progress)(&format!("{system:?} has started {index} of {count}"));
        }
        Ok(contender.start()?.machine)
    });
    let machines = machines.collect::<Result<Vec<_>>>()?;
    let each = (before - available_mib()?) / f64::from(count);

    let processes = descendants(std::process::id());
    let (used, start) = (cpu_time(&processes), Instant::now());
    thread::sleep(idle);
    let used = cpu_time(&processes).saturating_sub(used);
    let share = used.as_secs_f64() / start.elapsed().as_secs_f64() / f64::from(count);

    for machine in machines {
        machine.check_alive()?;
        machine.destroy();
    }
    let label = |measure| bench.label(system, &format!("{count} idle"), measure);
    bench.record_as("MiB", label("memory for each"), each);
    bench.record_as("% of a CPU", label("time for each"), share * 100.0);
    Ok(())
}

/// Of all their threads, in the guest or out of it. The scheduler counts this in nanoseconds.
fn cpu_time(processes: &[u32]) -> Duration {
    let threads = (processes.iter()).flat_map(|pid| listing(format!("/proc/{pid}/task")));
    let nanos = threads.filter_map(|thread| {
        let stat = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        stat.split(' ').next()?.parse::<u64>().ok()
    });
    Duration::from_nanos(nanos.sum())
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
