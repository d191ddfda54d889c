//! Counts connections, so that the end of a run can wait for them.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crate::mutex::lock;

/// Counts its live [`CounterGuard`]s.
#[derive(Default)]
pub struct ConnectionCounter {
    count: Mutex<Count>,
    decreased: Condvar,
}

#[derive(Default)]
struct Count {
    live: usize,
    /// Guards from earlier generations no longer count.
    generation: u64,
}

/// Counts as one connection until it is dropped.
pub struct CounterGuard {
    counter: Arc<ConnectionCounter>,
    generation: u64,
}

impl ConnectionCounter {
    pub fn add(self: &Arc<Self>) -> CounterGuard {
        let mut count = lock(&self.count);
        count.live += 1;
        CounterGuard {
            counter: self.clone(),
            generation: count.generation,
        }
    }

    pub fn reset(&self) {
        let mut count = lock(&self.count);
        count.live = 0;
        count.generation += 1;
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.count).live == 0
    }

    pub fn wait_until_empty(&self, timeout: Duration) {
        drop(
            self.decreased
                .wait_timeout_while(lock(&self.count), timeout, |count| count.live > 0),
        );
    }
}

impl Drop for CounterGuard {
    fn drop(&mut self) {
        let mut count = lock(&self.counter.count);
        if count.generation == self.generation {
            count.live -= 1;
            self.counter.decreased.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guards_from_before_a_reset_have_no_effect() {
        let counter = Arc::new(ConnectionCounter::default());
        let earlier = counter.add();
        counter.reset();
        assert!(counter.is_empty());
        let later = counter.add();
        drop(earlier);
        assert!(!counter.is_empty());
        drop(later);
        assert!(counter.is_empty());
    }
}
