//! Counts connections, so that the end of a run can wait for them.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crate::lock;

/// Counts its live [`Member`]s.
#[derive(Default)]
pub struct Tally {
    count: Mutex<Count>,
    fell: Condvar,
}

#[derive(Default)]
struct Count {
    members: usize,
    /// Members of earlier rounds no longer count.
    round: u64,
}

pub struct Member(Arc<Tally>, u64);

impl Tally {
    pub fn enter(self: &Arc<Self>) -> Member {
        let mut count = lock(&self.count);
        count.members += 1;
        Member(self.clone(), count.round)
    }

    pub fn forget_members(&self) {
        let mut count = lock(&self.count);
        (count.members, count.round) = (0, count.round + 1);
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.count).members == 0
    }

    pub fn wait_for_none(&self, patience: Duration) {
        let count = lock(&self.count);
        drop((self.fell).wait_timeout_while(count, patience, |count| count.members > 0));
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let mut count = lock(&self.0.count);
        if count.round == self.1 {
            count.members -= 1;
            self.0.fell.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forgotten_members_neither_count_nor_uncount_others() {
        let tally = Arc::new(Tally::default());
        let earlier = tally.enter();
        tally.forget_members();
        assert!(tally.is_empty());
        let later = tally.enter();
        drop(earlier);
        assert!(!tally.is_empty());
        drop(later);
        assert!(tally.is_empty());
    }
}
