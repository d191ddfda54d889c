//! A cgroup for each run, inside one that keeps all runs from starving guest-init.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::process::Pid;

use crate::boot::make_folder;
use crate::error::{Context, Result};
use crate::freezer::Freezer;
use crate::memory::{self, MIB};
use crate::process::wait_for;

const ROOT: &str = "/sys/fs/cgroup";
pub const RUNS: &str = "/sys/fs/cgroup/runs";
/// Half of what the kernel itself allows for this much memory.
const TASKS_PER_MIB: u64 = 4;
const MOST_TASKS: u64 = 16_384;
/// A process that outlasts this is stuck in the kernel, and will run no more code.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

pub struct Cgroups {
    next: AtomicU64,
    pub freezer: Arc<Freezer>,
}

impl Cgroups {
    pub fn set_up() -> Result<Self> {
        let memory = memory::limit()?;
        let tasks = (memory / MIB * TASKS_PER_MIB).min(MOST_TASKS);

        set(ROOT, "cgroup.subtree_control", "+memory +pids")?;
        // All runs together then weigh as much as one of guest-init's threads.
        if let Err(error) = set(ROOT, "cgroup.subtree_control", "+cpu") {
            crate::log(error);
        }
        make_folder(RUNS)?;
        memory::enforce(memory)?;
        set(RUNS, "pids.max", &tasks.to_string())?;
        set(RUNS, "cgroup.subtree_control", "+memory")?;
        Ok(Self {
            next: AtomicU64::new(1),
            freezer: Arc::default(),
        })
    }

    pub fn create(&self) -> io::Result<Cgroup> {
        let path = format!("{RUNS}/{}", self.next.fetch_add(1, Ordering::Relaxed));
        fs::create_dir(&path)?;
        let cgroup = Cgroup {
            events: File::open(format!("{path}/cgroup.events"))?,
            memory_events: File::open(format!("{path}/memory.events"))?,
            members: File::open(format!("{path}/cgroup.procs"))?,
            kill: open_to_write(&path, "cgroup.kill")?,
            freeze: Arc::new(open_to_write(&path, "cgroup.freeze")?),
            freezer: self.freezer.clone(),
            path,
        };
        cgroup.start_freezing().map(|()| cgroup)
    }
}

/// Its files are opened ahead, so that ending a run needs neither lookups nor memory.
pub struct Cgroup {
    path: String,
    events: File,
    memory_events: File,
    members: File,
    kill: File,
    freeze: Arc<File>,
    freezer: Arc<Freezer>,
}

impl Cgroup {
    /// The file to which a process writes `0` to join.
    pub fn entrance(&self) -> io::Result<OwnedFd> {
        Ok(open_to_write(&self.path, "cgroup.procs")?.into())
    }

    /// Lets it run on while the machine is copied.
    pub fn stop_freezing(&self) {
        self.freezer.exempt(&self.freeze);
    }

    pub fn start_freezing(&self) -> io::Result<()> {
        self.freezer.enlist(&self.freeze)
    }

    pub fn kill(&self) {
        let _ = self.kill.write_at(b"1", 0);
    }

    pub fn is_populated(&self) -> bool {
        read_counter(&self.events, "populated") > 0
    }

    /// Kills every process and waits until all are gone.
    pub fn clear(&self) {
        if self.is_populated() {
            self.kill();
            let deadline = Instant::now() + KILL_PATIENCE;
            while self.is_populated() && wait_for(&self.events, PollFlags::PRI, deadline) {}
        }
    }

    pub fn holds_only(&self, processes: [Option<Pid>; 2]) -> bool {
        let mut text = [0; 32];
        let Ok(length) = self.members.read_at(&mut text, 0) else {
            return false;
        };
        let is_listed = |line: &str| {
            processes
                .iter()
                .flatten()
                .any(|it| line.parse() == Ok(it.as_raw_pid()))
        };
        String::from_utf8_lossy(&text[..length])
            .lines()
            .all(is_listed)
    }

    pub fn ran_out_of_memory(&self) -> bool {
        read_counter(&self.memory_events, "oom_kill") > 0
    }
}

/// Reports `PRI` when [`is_populated`](Cgroup::is_populated) may have changed.
impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}

/// The processes of all runs.
pub fn all_processes() -> io::Result<Vec<Pid>> {
    let mut pids = Vec::new();
    for entry in fs::read_dir(RUNS)? {
        let entry = entry?;
        if !entry.file_type()?.is_dir() {
            continue;
        }
        // It fails only if the cgroup is being removed, and so is empty.
        let members = fs::read_to_string(entry.path().join("cgroup.procs")).unwrap_or_default();
        pids.extend((members.lines()).filter_map(|line| Pid::from_raw(line.parse().ok()?)));
    }
    Ok(pids)
}

fn open_to_write(folder: &str, name: &str) -> io::Result<File> {
    OpenOptions::new()
        .write(true)
        .open(format!("{folder}/{name}"))
}

pub fn set(folder: &str, name: &str, value: &str) -> Result<()> {
    open_to_write(folder, name)
        .and_then(|file| file.write_all_at(value.as_bytes(), 0))
        .context(format_args!("write {value} to {folder}/{name}"))
}

fn read_counter(file: &File, name: &str) -> u64 {
    let mut text = [0; 256];
    let length = file.read_at(&mut text, 0).unwrap_or(0);
    counter(str::from_utf8(&text[..length]).unwrap_or(""), name).unwrap_or(0)
}

/// The number that follows the word `name`.
pub fn counter(text: &str, name: &str) -> Option<u64> {
    let mut words = text.split_ascii_whitespace();
    words.find(|&word| word == name)?;
    words.next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::counter;

    #[test]
    fn counters_match_whole_names() {
        let events = "max 9\noom 2\noom_kill 1\noom_group_kill 0\n";
        assert_eq!(counter(events, "oom"), Some(2));
        assert_eq!(counter(events, "oom_kill"), Some(1));
        assert_eq!(counter(events, "kill"), None);
    }
}
