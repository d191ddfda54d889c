//! Helpers for locks and tasks.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tracing::Instrument;

use crate::Result;

/// Runs `work` in a task of its own, so that it finishes even if the client disconnects.
pub async fn run_detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work.in_current_span()).await?
}

/// Locks a mutex whose data stays valid even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
