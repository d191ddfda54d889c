//! A cgroup for each run, inside one that keeps all runs from starving guest-init.

mod control_file;
mod foreign;
pub mod freezer;
mod members;
pub mod memory_limit;
mod namespace;

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::process::Pid;

use self::control_file::{RUN_PREFIX, RUNS, open_to_write, read_counter, write_setting};
use self::freezer::Freezer;
use self::memory_limit::{Expendable, MIB};
use crate::error::Result;
use crate::poll::{Interest, wait_until};

/// Half of what the kernel itself allows for this much memory.
const TASKS_PER_MIB: u64 = 4;
const MAX_TASKS: u64 = 16_384;
/// A process that outlasts this is stuck in the kernel, and will run no more code.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Cgroups {
    pub expendable: Expendable,
    next_id: AtomicU64,
    pub freezer: Arc<Freezer>,
}

impl Cgroups {
    /// Call this before starting threads, which must share its cgroup namespace.
    pub fn set_up() -> Result<Self> {
        let memory = memory_limit::compute()?;
        let tasks = (memory / MIB * TASKS_PER_MIB).min(MAX_TASKS);

        namespace::enter()?;
        let expendable = Expendable::default();
        memory_limit::enforce(memory, expendable.clone())?;
        write_setting(RUNS, "pids.max", &tasks.to_string())?;
        write_setting(RUNS, "cgroup.subtree_control", "+memory")?;
        Ok(Self {
            expendable,
            next_id: AtomicU64::new(1),
            freezer: Arc::default(),
        })
    }

    pub fn create(&self) -> io::Result<Cgroup> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let path = format!("{RUNS}/{RUN_PREFIX}{id}");
        fs::create_dir(&path)?;
        let cgroup = Cgroup {
            events: File::open(format!("{path}/cgroup.events"))?,
            memory_events: File::open(format!("{path}/memory.events"))?,
            memory_peak: File::open(format!("{path}/memory.peak"))?,
            members: File::open(format!("{path}/cgroup.procs"))?,
            kill: open_to_write(&path, "cgroup.kill")?,
            freeze: Arc::new(open_to_write(&path, "cgroup.freeze")?),
            freezer: self.freezer.clone(),
            path,
        };
        cgroup.include_in_freezes().map(|()| cgroup)
    }
}

/// One run's cgroup. Its files are opened in advance, so that a run can be ended even if memory has
/// run out.
pub struct Cgroup {
    path: String,
    events: File,
    memory_events: File,
    memory_peak: File,
    members: File,
    kill: File,
    freeze: Arc<File>,
    freezer: Arc<Freezer>,
}

impl Cgroup {
    /// The file to which a process writes `0` to join.
    pub fn open_procs_file(&self) -> io::Result<OwnedFd> {
        Ok(open_to_write(&self.path, "cgroup.procs")?.into())
    }

    /// Lets the cgroup's processes keep running while the machine is copied.
    pub fn exclude_from_freezes(&self) {
        self.freezer.unregister(&self.freeze);
    }

    pub fn include_in_freezes(&self) -> io::Result<()> {
        self.freezer.register(&self.freeze)
    }

    /// Kills every process, and the containers that they have started.
    pub fn kill(&self) {
        foreign::kill_descendants(&self.path, KILL_TIMEOUT);
        let _ = self.kill.write_at(b"1", 0);
    }

    pub fn is_populated(&self) -> bool {
        read_counter(&self.events, "populated") > 0
    }

    /// Ready when [`is_populated`](Self::is_populated) may have changed.
    pub fn population_change(&self) -> Interest<'_> {
        Some((self.events.as_fd(), PollFlags::PRI))
    }

    /// Kills every process and waits until all are gone.
    pub fn kill_and_wait(&self) {
        if self.is_populated() {
            self.kill();
            let deadline = Instant::now() + KILL_TIMEOUT;
            while self.is_populated() && wait_until(self.population_change(), deadline) {}
        }
    }

    pub fn contains_only(&self, processes: [Option<Pid>; 2]) -> bool {
        let mut text = [0; 32];
        let Ok(length) = self.members.read_at(&mut text, 0) else {
            return false;
        };
        let is_listed = |line: &str| {
            processes
                .iter()
                .flatten()
                .any(|pid| line.parse() == Ok(pid.as_raw_pid()))
        };
        String::from_utf8_lossy(&text[..length])
            .lines()
            .all(is_listed)
    }

    pub fn peak_memory(&self) -> Option<u64> {
        let mut text = [0; 24];
        let length = self.memory_peak.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..length])
            .ok()?
            .trim_end()
            .parse()
            .ok()
    }

    pub fn ran_out_of_memory(&self) -> bool {
        read_counter(&self.memory_events, "oom_kill") > 0
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}

/// The processes of all runs, and of their containers.
pub fn all_processes() -> io::Result<Vec<Pid>> {
    members::children(RUNS.as_ref()).map(members::processes)
}
