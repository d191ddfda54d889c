//! Helpers for locks and tasks.

use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};

use tokio::runtime::Handle;
use tracing::Instrument;

use crate::{Problem, Result};

/// Runs `work` in a task of its own, so that it finishes even if the client disconnects.
pub async fn run_detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work.in_current_span()).await?
}

/// Blocks this thread, which is not one of the runtime's workers, until `work` has run there.
pub fn wait_for<T: Send + 'static>(
    runtime: &Handle,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let (sender, outcome) = mpsc::channel();
    runtime.spawn(async move { sender.send(work.await).is_ok() });
    outcome.recv().map_err(|_| Problem::server_stopping())?
}

/// Locks a mutex whose data stays valid even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
