//! The one Tokio runtime that this library starts in a process.
//!
//! It runs every sandbox's proxy and the deadlines of programs, and wakes the futures of async
//! callers. That work can't be left to a caller's runtime, which may have no I/O or timers, may be
//! blocked in a call, or may end before the sandbox does.

use std::sync::{Arc, Mutex, Weak};
use std::{process, thread};

use spacelet_error::{During, Result, lock};
use tokio::runtime::{Builder, Handle, Runtime};

const MAX_WORKER_THREADS: usize = 8;
/// Async callers do their blocking work here, and name lookups must not queue behind that.
const MAX_BLOCKING_THREADS: usize = 1 << 16;

static CURRENT: Mutex<Weak<SharedRuntime>> = Mutex::new(Weak::new());

/// Templates, sandboxes and open streams each hold a reference. The threads stop with the last.
#[derive(Debug)]
pub(crate) struct SharedRuntime {
    pub(crate) handle: Handle,
    /// The process that has its threads. A child that the embedder forks starts its own runtime.
    pid: u32,
    /// `None` only during the drop.
    runtime: Option<Runtime>,
}

impl SharedRuntime {
    /// Starts the runtime, unless it is running already.
    pub(crate) fn get() -> Result<Arc<Self>> {
        let mut current = lock(&CURRENT);
        if let Some(shared) = current.upgrade()
            && shared.pid == process::id()
        {
            return Ok(shared);
        }
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        let runtime = Builder::new_multi_thread()
            .worker_threads(cpus.min(MAX_WORKER_THREADS))
            .max_blocking_threads(MAX_BLOCKING_THREADS)
            .thread_name("spacelet-io")
            .enable_all()
            .build()
            .during("start the proxy's threads")?;
        let shared = Arc::new(Self {
            handle: runtime.handle().clone(),
            pid: process::id(),
            runtime: Some(runtime),
        });
        *current = Arc::downgrade(&shared);
        Ok(shared)
    }

    /// Calls `create`, whose timers and sockets then belong to this runtime.
    pub(crate) fn enter<T>(&self, create: impl FnOnce() -> T) -> T {
        let _guard = self.handle.enter();
        create()
    }
}

impl Drop for SharedRuntime {
    fn drop(&mut self) {
        // A plain drop would wait for name lookups, and would panic in async code.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
