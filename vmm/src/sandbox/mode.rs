//! Lets each operation be written once, as a future, for both blocking and async callers.

use std::fmt::Debug;
use std::pin::Pin;

use spacelet_error::{Error, Result, StopReason};
use tokio::task::JoinHandle;

use crate::runtime::SharedRuntime;

/// Whether the methods of a [`Sandbox`](crate::Sandbox) and its handles block or return futures.
pub trait Mode: Sealed + Debug + Clone + Send + Sync + 'static {
    /// A [`Result<T>`](crate::Result) when [`Blocking`], and a future of one when [`Async`].
    type Result<'a, T>;
}

/// The default [`Mode`]: a method returns when its work is done.
#[derive(Debug, Clone, Copy)]
pub enum Blocking {}

/// The [`Mode`] in which a method returns a future, which any executor can run.
#[derive(Debug, Clone, Copy)]
pub enum Async {}

/// The private part of [`Mode`]. It is not exported, so no other crate can implement it.
pub trait Sealed {
    const WAIT: Wait;

    /// Runs `work` to its end, or returns it to the caller.
    fn drive<'a, T>(
        work: impl Future<Output = Result<T>> + Send + 'a,
    ) -> <Self as Mode>::Result<'a, T>
    where
        Self: Mode;
}

impl Mode for Blocking {
    type Result<'a, T> = Result<T>;
}

impl Sealed for Blocking {
    const WAIT: Wait = Wait::Block;

    fn drive<'a, T>(
        work: impl Future<Output = Result<T>> + Send + 'a,
    ) -> <Self as Mode>::Result<'a, T> {
        block_on(work)
    }
}

impl Mode for Async {
    type Result<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;
}

impl Sealed for Async {
    const WAIT: Wait = Wait::Yield;

    fn drive<'a, T>(
        work: impl Future<Output = Result<T>> + Send + 'a,
    ) -> <Self as Mode>::Result<'a, T> {
        Box::pin(work)
    }
}

/// How an operation waits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// It blocks its thread in `poll`, so that no other thread stands between it and the guest.
    Block,
    /// It yields to its executor, and the shared runtime wakes it.
    Yield,
}

impl Wait {
    /// Does `work`, which blocks. An async caller's work goes to the shared runtime's blocking
    /// threads. On the caller's own, a hostile guest could starve the caller's other work.
    pub(super) async fn run_blocking<T: Send + 'static>(
        self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if self == Self::Block {
            return work();
        }
        join(SharedRuntime::get()?.handle.spawn_blocking(work)).await
    }

    /// Runs `work` to its end, even if an async caller stops polling or its runtime ends. This is
    /// for work that reads the control connection, since other operations wait for that work.
    pub(super) async fn run_detached<T: Send + 'static>(
        self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        if self == Self::Block {
            return work.await;
        }
        join(SharedRuntime::get()?.handle.spawn(work)).await
    }
}

async fn join<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    match task.await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        Err(_) => Err(sandbox_dropped()),
    }
}

/// Works on any thread. Tokio's own `block_on` would panic on a thread of the embedder's runtime.
pub(super) fn block_on<T>(work: impl Future<Output = T>) -> T {
    // On such a thread, a task that has used up its budget would never be woken.
    pollster::block_on(tokio::task::coop::unconstrained(work))
}

/// The error of an operation whose sandbox has been dropped.
pub(super) fn sandbox_dropped() -> Error {
    Error::stopped(StopReason::Killed, String::new())
}
