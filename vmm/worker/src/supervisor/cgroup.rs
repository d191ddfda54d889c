//! A cgroup for each worker. The worker is forked into it, since moving a process takes a global lock.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};
use spacelet_error::{During, Result, lock};
use spacelet_machine::config::{MAX_CPUS, MIB};

use super::disks::Disks;
use super::jail::Jail;

const PREFIX: &str = "sandbox-";
/// The vCPUs, the worker's three other threads, and KVM's own.
const MAX_THREADS: u8 = MAX_CPUS + 8;
/// For the worker itself, and for the buffers of its vsock streams.
const WORKER_MEMORY: u64 = 256 * MIB;
/// The minimum, so that the supervisor still gets half the CPU beside a hundred busy sandboxes.
const CPU_WEIGHT: &str = "1";
const CPU_PERIOD_MICROS: u64 = 100_000;
/// Far longer than a new cgroup waits for its worker.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

/// The parent cgroup of a zygote's workers.
#[derive(Debug)]
pub(super) struct Cgroups {
    folder: PathBuf,
    cpu_max: Option<String>,
    /// The most memory that a guest can fill and the host can't evict.
    guest_memory: u64,
    /// The cgroups of workers that were killed, and may not have exited yet.
    pending_removal: Mutex<Vec<PathBuf>>,
}

#[derive(Debug)]
pub(super) struct Cgroup {
    path: PathBuf,
    /// Counts the guest itself, and each copy made of it.
    copies: AtomicU64,
    parent: Arc<Cgroups>,
}

impl Cgroups {
    pub(super) fn open(
        folder: &Path,
        jail: &Jail,
        disks: &Disks,
        memory: u64,
    ) -> Result<Arc<Self>> {
        set(folder, "cgroup.subtree_control", "+cpu +memory +pids").during(format!(
            "turn on the cpu, memory and pids controllers in the cgroup {folder:?}"
        ))?;
        remove_abandoned(folder);
        let file_system = rustix::fs::statfs(&disks.layer_folder);
        let mut disk = 0;
        if file_system.is_ok_and(|stats| stats.f_type == libc::TMPFS_MAGIC) {
            disk = disks
                .blank
                .metadata()
                .during("read the writable disk")?
                .len();
        }
        let quota = |percent| u64::from(percent) * CPU_PERIOD_MICROS / 100;
        Ok(Arc::new(Self {
            folder: folder.into(),
            cpu_max: jail
                .cpu_percent
                .map(|percent| format!("{} {CPU_PERIOD_MICROS}", quota(percent.get()))),
            // Page tables, the host's and KVM's, come on top.
            guest_memory: memory + memory / 64 + disk,
            pending_removal: Mutex::default(),
        }))
    }

    /// Creates a worker's cgroup. Also returns its open folder, for the zygote.
    pub(super) fn create(self: &Arc<Self>) -> Result<(Cgroup, File)> {
        let mut id = [0; 8];
        rustix::io::retry_on_intr(|| getrandom(&mut id, GetRandomFlags::empty()))
            .during("get random bytes")?;
        let id = u64::from_ne_bytes(id);
        let create = || -> io::Result<_> {
            let path = self.folder.join(format!("{PREFIX}{id:016x}"));
            fs::create_dir(&path)?;
            let cgroup = Cgroup {
                path,
                copies: AtomicU64::new(0),
                parent: self.clone(),
            };
            cgroup.raise_memory_limit()?;
            set(&cgroup.path, "cpu.weight", CPU_WEIGHT)?;
            set(&cgroup.path, "pids.max", &MAX_THREADS.to_string())?;
            if let Some(cpu_max) = &self.cpu_max {
                set(&cgroup.path, "cpu.max", cpu_max)?;
            }
            File::open(&cgroup.path).map(|folder| (cgroup, folder))
        };
        create().during(format_args!("make a sandbox's cgroup in {:?}", self.folder))
    }

    fn remove_pending(&self) {
        let is_busy = |error: io::Error| error.kind() == ErrorKind::ResourceBusy;
        lock(&self.pending_removal).retain(|path| fs::remove_dir(path).is_err_and(is_busy));
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        self.remove_pending();
    }
}

impl Cgroup {
    /// Raises the limit by the guest's memory. A copy's files count against the worker that wrote them.
    pub(super) fn raise_memory_limit(&self) -> io::Result<()> {
        let copies = self.copies.fetch_add(1, Ordering::Relaxed) + 1;
        let limit = WORKER_MEMORY.saturating_add(copies.saturating_mul(self.parent.guest_memory));
        set(&self.path, "memory.max", &limit.to_string())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        lock(&self.parent.pending_removal).push(std::mem::take(&mut self.path));
        self.parent.remove_pending();
    }
}

fn set(cgroup: &Path, name: &str, value: &str) -> io::Result<()> {
    File::options()
        .write(true)
        .open(cgroup.join(name))?
        .write_all(value.as_bytes())
}

/// Removes the cgroups that a killed supervisor left. The kernel refuses to remove one that is in use.
fn remove_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        let is_ours = entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(PREFIX.as_bytes());
        if is_ours && age() > Some(ABANDONED_AFTER) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}
