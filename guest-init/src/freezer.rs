//! Freezes the cgroups that hold the user's code, and holds back our own changes to files.
//!
//! Freezing wakes every thread, so a runner that still waits for its program is left out.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};

#[derive(Default)]
pub struct Freezer {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    is_frozen: bool,
    changes_under_way: usize,
    /// Each one's `cgroup.freeze`.
    members: Vec<Weak<File>>,
}

impl Freezer {
    /// Has a cgroup follow this from now on, for as long as its `switch` is kept.
    pub fn enlist(&self, switch: &Arc<File>) -> io::Result<()> {
        let mut state = self.state();
        state.members.retain(|it| it.strong_count() > 0);
        state.members.push(Arc::downgrade(switch));
        match state.is_frozen {
            true => flip(switch, true),
            false => Ok(()),
        }
    }

    pub fn exempt(&self, switch: &Arc<File>) {
        (self.state().members).retain(|it| it.as_ptr() != Arc::as_ptr(switch));
    }

    /// It doesn't wait for the freeze: a task that is still in the kernel can no longer leave it.
    pub fn set(&self, frozen: bool) {
        let mut state = self.state();
        state.is_frozen = frozen;
        for switch in state.members.iter().filter_map(Weak::upgrade) {
            // It fails only if the cgroup is being removed, and so is empty.
            let _ = flip(&switch, frozen);
        }
        self.changed.notify_all();
    }

    pub fn is_frozen(&self) -> bool {
        self.state().is_frozen
    }

    /// Makes a change to the file system, once nothing is frozen.
    pub fn outside<T>(&self, change: impl FnOnce() -> T) -> T {
        self.wait_while(|state| state.is_frozen).changes_under_way += 1;
        let result = change();
        self.state().changes_under_way -= 1;
        self.changed.notify_all();
        result
    }

    /// Waits for the changes that began before the freeze.
    pub fn await_changes(&self) {
        drop(self.wait_while(|state| state.changes_under_way > 0));
    }

    fn wait_while(&self, condition: fn(&mut State) -> bool) -> MutexGuard<'_, State> {
        (self.changed.wait_while(self.state(), condition)).unwrap_or_else(PoisonError::into_inner)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.state)
    }
}

fn flip(switch: &File, frozen: bool) -> io::Result<()> {
    switch.write_all_at(if frozen { b"1" } else { b"0" }, 0)
}
