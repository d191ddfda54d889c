//! Freezes the cgroups that hold the user's code.
//!
//! Freezing wakes every thread, so a runner that still waits for its program is left out.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

#[derive(Default)]
pub struct Freezer(Mutex<State>);

#[derive(Default)]
struct State {
    is_frozen: bool,
    /// Each one's `cgroup.freeze`.
    members: Vec<Weak<File>>,
}

impl Freezer {
    /// Has a cgroup follow this from now on, for as long as its `switch` is kept.
    pub fn enlist(&self, switch: &Arc<File>) -> io::Result<()> {
        let mut state = self.state();
        state.members.retain(|it| it.strong_count() > 0);
        state.members.push(Arc::downgrade(switch));
        state
            .is_frozen
            .then(|| flip(switch, true))
            .unwrap_or(Ok(()))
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
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn flip(switch: &File, frozen: bool) -> io::Result<()> {
    switch.write_all_at(if frozen { b"1" } else { b"0" }, 0)
}
