//! Freezes the cgroups that hold the user's code, and blocks guest-init's own changes to files,
//! while the machine is copied.
//!
//! Freezing wakes every thread, so a runner that still waits for its program is not frozen.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};

use super::foreign;
use crate::mutex::lock;

#[derive(Default)]
pub struct Freezer {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    is_frozen: bool,
    changes_in_progress: usize,
    /// The `cgroup.freeze` file of each registered cgroup.
    freeze_files: Vec<Weak<File>>,
    /// That file of each foreign cgroup that is to be thawed with the others.
    foreign_freeze_files: Vec<PathBuf>,
    has_foreign_cgroups: bool,
}

impl State {
    /// Leaves out a cgroup that a program has frozen, so that it stays frozen.
    fn freeze_foreign_cgroups(&mut self) {
        let cgroups = foreign::cgroups();
        self.has_foreign_cgroups = !cgroups.is_empty();
        for cgroup in cgroups {
            let path = cgroup.join("cgroup.freeze");
            if fs::read(&path).is_ok_and(|state| state == b"0\n") && fs::write(&path, "1").is_ok() {
                self.foreign_freeze_files.push(path);
            }
        }
    }

    fn thaw_foreign_cgroups(&mut self) {
        for path in self.foreign_freeze_files.drain(..) {
            let _ = fs::write(path, "0");
        }
    }
}

impl Freezer {
    /// Freezes and thaws a cgroup with the others, until its `freeze_file` is dropped.
    pub fn register(&self, freeze_file: &Arc<File>) -> io::Result<()> {
        let mut state = lock(&self.state);
        state.freeze_files.retain(|file| file.strong_count() > 0);
        state.freeze_files.push(Arc::downgrade(freeze_file));
        if state.is_frozen {
            write_state(freeze_file, true)?;
        }
        Ok(())
    }

    pub fn unregister(&self, freeze_file: &Arc<File>) {
        lock(&self.state)
            .freeze_files
            .retain(|file| file.as_ptr() != Arc::as_ptr(freeze_file));
    }

    /// Returns without waiting for the freeze, since a task that is still in the kernel can no
    /// longer return to user space.
    pub fn set_frozen(&self, frozen: bool) {
        let mut state = lock(&self.state);
        state.is_frozen = frozen;
        for freeze_file in state.freeze_files.iter().filter_map(Weak::upgrade) {
            // The write fails only if the cgroup is being removed, and so is empty.
            let _ = write_state(&freeze_file, frozen);
        }
        if frozen {
            state.freeze_foreign_cgroups();
        } else {
            state.thaw_foreign_cgroups();
        }
        self.changed.notify_all();
    }

    /// Whether the freeze covers any cgroup. If not, the only processes are waiting runners.
    pub fn has_cgroups(&self) -> bool {
        let state = lock(&self.state);
        let is_alive = |file: &Weak<File>| file.strong_count() > 0;
        state.has_foreign_cgroups || state.freeze_files.iter().any(is_alive)
    }

    pub fn is_frozen(&self) -> bool {
        lock(&self.state).is_frozen
    }

    /// Waits until nothing is frozen, and then makes a change to the file system.
    pub fn when_thawed<T>(&self, change: impl FnOnce() -> T) -> T {
        self.wait_while(|state| state.is_frozen).changes_in_progress += 1;
        let result = change();
        lock(&self.state).changes_in_progress -= 1;
        self.changed.notify_all();
        result
    }

    /// Waits for the changes that began before the freeze.
    pub fn wait_for_changes(&self) {
        drop(self.wait_while(|state| state.changes_in_progress > 0));
    }

    fn wait_while(&self, condition: fn(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.changed
            .wait_while(lock(&self.state), condition)
            .unwrap_or_else(PoisonError::into_inner)
    }
}

fn write_state(freeze_file: &File, frozen: bool) -> io::Result<()> {
    freeze_file.write_all_at(if frozen { b"1" } else { b"0" }, 0)
}
