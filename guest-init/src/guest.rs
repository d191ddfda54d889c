//! The state that the control connection and the service share, and the steps around a snapshot.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use spacelet_protocol::control::Run;

use crate::cgroup::Cgroups;
use crate::changes::Baseline;
use crate::clock::set_wall_clock;
use crate::console::log;
use crate::error::{Context, Result};
use crate::files::RUNTIME_FOLDER;
use crate::mounts::Mounts;
use crate::mutex::lock;
use crate::network::Relay;
use crate::process::Process;
use crate::process::program::Program;
use crate::process::spawn::{SpawnOptions, spawn};
use crate::random::{self, RandomCaches};
use crate::sys;
use crate::user::profile;
use crate::warm::Runners;

const ID_FILE: &str = "/run/spacelet/id";

pub struct Guest {
    pub cgroups: Cgroups,
    pub relay: Arc<Relay>,
    pub mounts: Mounts,
    urandom: File,
    runners: Mutex<Runners>,
    baseline: Mutex<Baseline>,
}

impl Guest {
    pub fn new(cgroups: Cgroups, relay: Arc<Relay>) -> Result<Self> {
        Ok(Self {
            cgroups,
            relay,
            mounts: Mounts::default(),
            urandom: File::open("/dev/urandom").context("open /dev/urandom")?,
            runners: Mutex::default(),
            baseline: Mutex::default(),
        })
    }

    pub fn runners(&self) -> MutexGuard<'_, Runners> {
        lock(&self.runners)
    }

    /// The working folder as the host last marked it.
    pub fn baseline(&self) -> MutexGuard<'_, Baseline> {
        lock(&self.baseline)
    }

    /// Starts a program in a warm runner if one can take it, and otherwise in a new interpreter.
    pub fn start_program(&self, request: &Run) -> Result<Process> {
        let program = Program::new(request)?;
        self.relay.begin_run();
        self.mounts.sync();
        if let Some(process) = self.runners().start_program(&program) {
            return Ok(process);
        }
        spawn(
            &self.cgroups,
            program.cold_command()?,
            SpawnOptions::default(),
        )
    }

    /// Mounts the folder that is served over `socket`.
    pub fn mount(&self, path: &Path, writable: bool, socket: OwnedFd) -> Result<()> {
        // A runner would keep using the files and the working folder that the mount covers.
        let covers_files = || fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some());
        if !self.mounts.contains(path)
            && (profile::current().account.folder.starts_with(path) || covers_files())
        {
            self.runners().mark_stale();
        }
        self.mounts.attach(path, writable, socket)
    }

    /// Gives a restored machine fresh randomness and the present time.
    pub fn resume(&self, entropy: [u8; 32], unix_nanos: u64, caches: RandomCaches) -> Result<()> {
        let now = Duration::from_nanos(unix_nanos);
        sys::reseed_kernel(&self.urandom, entropy).context("reseed the kernel")?;
        caches.refill(&self.urandom)?;
        set_wall_clock(now)?;
        self.runners().after_reseed(&self.cgroups, now);
        Ok(())
    }

    /// Freezes all programs before the machine is copied, so that none runs in a copy until that is
    /// reseeded and has its clock set. After a failure nothing is frozen.
    pub fn freeze(&self, sync: bool) -> Result<RandomCaches> {
        self.cgroups.freezer.set_frozen(true);
        let caches = self.prepare_for_copy(sync).inspect_err(|_| self.thaw())?;
        // Last, since the steps before it may read a file of a mount.
        self.mounts.hold();
        Ok(caches)
    }

    pub fn thaw(&self) {
        self.mounts.release();
        self.cgroups.freezer.set_frozen(false);
    }

    /// Thaws the programs of a copy, after writing its id where they can read it.
    pub fn thaw_copy(&self, id: &str) {
        let write = || fs::write(ID_FILE, id);
        let written =
            write().or_else(|_| fs::create_dir_all(RUNTIME_FOLDER).and_then(|()| write()));
        // A program may have filled /run. That only keeps it from learning the id.
        if let Err(error) = written {
            log(format_args!("cannot write {ID_FILE}: {error}"));
        }
        self.mounts.release_in_copy();
        self.cgroups.freezer.set_frozen(false);
    }

    fn prepare_for_copy(&self, sync: bool) -> Result<RandomCaches> {
        if sync {
            self.cgroups.freezer.wait_for_changes();
            File::open("/")
                .and_then(|root| Ok(rustix::fs::syncfs(root)?))
                .context("write files out to the disk")?;
        }
        // Listing processes faults in memory that is otherwise unused, which lengthens the pause.
        let has_node_imports = !profile::current().settings.node_imports.is_empty();
        if !self.cgroups.freezer.has_cgroups() && !has_node_imports {
            return Ok(RandomCaches::default());
        }
        let idle = self.runners().idle_processes();
        random::prepare_for_copy(|pid| idle.contains(&pid))
    }
}
