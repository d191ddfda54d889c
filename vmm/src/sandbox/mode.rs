//! One definition of each operation, for blocking and for async callers.

use std::fmt::Debug;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker};
use std::thread::{self, Thread};

use spacelet_error::{Error, Result, StopReason};
use tokio::runtime::Handle;

/// Whether the methods of a [`Sandbox`](crate::Sandbox) and its handles block or return futures.
pub trait Mode: sealed::Sealed + Debug + Clone + Send + Sync + 'static {
    /// A [`Result<T>`](crate::Result) when [`Blocking`], and a future of one when [`Async`].
    type Result<'a, T>;

    /// Carries out work that never blocks.
    #[doc(hidden)]
    fn drive<'a, T>(work: impl Future<Output = Result<T>> + Send + 'a) -> Self::Result<'a, T>;

    /// Carries out work that blocks.
    #[doc(hidden)]
    fn offload<A: Clone + Send + 'static, T: Send + 'static>(
        runtime: &Handle,
        argument: &A,
        work: impl FnOnce(&A) -> Result<T> + Send + 'static,
    ) -> Self::Result<'static, T>;
}

/// The default [`Mode`]: a method returns when its work is done.
#[derive(Debug, Clone, Copy)]
pub enum Blocking {}

/// The [`Mode`] in which a method returns a future, which any executor can run.
#[derive(Debug, Clone, Copy)]
pub enum Async {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Blocking {}
    impl Sealed for super::Async {}
}

impl Mode for Blocking {
    type Result<'a, T> = Result<T>;

    /// Tokio's own `block_on` would panic on a thread of the embedder's runtime.
    fn drive<'a, T>(work: impl Future<Output = Result<T>> + Send + 'a) -> Result<T> {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let mut work = pin!(tokio::task::unconstrained(work));
        loop {
            match work.as_mut().poll(&mut task::Context::from_waker(&waker)) {
                Poll::Ready(result) => return result,
                Poll::Pending => thread::park(),
            }
        }
    }

    fn offload<A: Clone + Send + 'static, T: Send + 'static>(
        _: &Handle,
        argument: &A,
        work: impl FnOnce(&A) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        work(argument)
    }
}

impl Mode for Async {
    type Result<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

    fn drive<'a, T>(work: impl Future<Output = Result<T>> + Send + 'a) -> Self::Result<'a, T> {
        Box::pin(work)
    }

    fn offload<A: Clone + Send + 'static, T: Send + 'static>(
        runtime: &Handle,
        argument: &A,
        work: impl FnOnce(&A) -> Result<T> + Send + 'static,
    ) -> Self::Result<'static, T> {
        let (runtime, argument) = (runtime.clone(), argument.clone());
        Box::pin(async move {
            match runtime.spawn_blocking(move || work(&argument)).await {
                Ok(result) => result,
                Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                Err(_) => Err(dropped()),
            }
        })
    }
}

/// What is left to say when the sandbox has been dropped.
pub(super) fn dropped() -> Error {
    Error::stopped(StopReason::Killed, String::new())
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
