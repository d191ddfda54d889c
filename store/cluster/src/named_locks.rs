//! Locks within this process, by name.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::OwnedMutexGuard;

/// It keeps only the locks that are held or waited for.
#[derive(Default)]
pub struct NamedLocks(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl NamedLocks {
    /// Waits for the lock `name`.
    pub async fn lock(&self, name: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            locks.retain(|_, lock| lock.strong_count() > 0);
            let weak = locks.entry(name.into()).or_default();
            let lock = weak.upgrade().unwrap_or_default();
            *weak = Arc::downgrade(&lock);
            lock
        };
        lock.lock_owned().await
    }
}
