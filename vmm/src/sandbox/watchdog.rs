//! Enforces a program's limits on time and CPU time.

use std::future::pending;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use spacelet_error::lock;
use spacelet_protocol::control::Request;
use tokio::task::AbortHandle;
use tokio::time::sleep;

use super::guest::{ConnectionFault, Guest, upgrade_for_task};
use super::mode::Wait;
use super::program::{Program, Status};

/// How long guest-init has to report a killed program, before the whole sandbox is ended.
const KILL_GRACE: Duration = Duration::from_secs(10);
const GRACE_TICK: Duration = Duration::from_millis(50);
const CPU_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// Kills the program at a limit, unless it is dropped first. It is a task of the shared runtime, so
/// that the limits hold while a sink blocks the caller's thread.
pub(super) struct Watchdog {
    state: Arc<Mutex<State>>,
    task: AbortHandle,
}

#[derive(Default)]
struct State {
    is_cancelled: bool,
    kill_reason: Option<Status>,
    /// The relay is waiting for the caller's sink, rather than for the guest.
    is_in_sink: bool,
}

/// The sandbox's CPU time so far. It is zero while its worker starts, and after that has ended.
pub(super) fn cpu_time(guest: &Guest) -> Duration {
    guest.worker().cpu_time_if_running().unwrap_or_default()
}

impl Watchdog {
    /// `cpu_start` is the sandbox's [`cpu_time`] from before the program.
    pub(super) fn start(guest: &Arc<Guest>, program: &Program, cpu_start: Duration) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let cpu_deadline = program
            .cpu_timeout
            .map(|time| cpu_start.saturating_add(time));
        let task = enforce(
            Arc::downgrade(guest),
            state.clone(),
            program.timeout,
            cpu_deadline,
        );
        let task = guest.control().connection.runtime.handle.spawn(task);
        Self {
            state,
            task: task.abort_handle(),
        }
    }

    /// The limit at which the guest was told to kill the program.
    pub(super) fn kill_reason(&self) -> Option<Status> {
        lock(&self.state).kill_reason
    }

    /// Calls `write`, whose time doesn't count against the guest.
    pub(super) fn in_sink<T>(&self, write: impl FnOnce() -> T) -> T {
        lock(&self.state).is_in_sink = true;
        let result = write();
        lock(&self.state).is_in_sink = false;
        result
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        lock(&self.state).is_cancelled = true;
        self.task.abort();
    }
}

async fn until_cpu_time(guest: &Weak<Guest>, deadline: Option<Duration>) {
    let Some(deadline) = deadline else {
        return pending().await;
    };
    while upgrade_for_task(guest).is_ok_and(|guest| cpu_time(&guest) < deadline) {
        sleep(CPU_CHECK_INTERVAL).await;
    }
}

async fn enforce(
    guest: Weak<Guest>,
    state: Arc<Mutex<State>>,
    timeout: Duration,
    cpu_deadline: Option<Duration>,
) {
    let reason = tokio::select! {
        () = sleep(timeout) => Status::TimedOut,
        () = until_cpu_time(&guest, cpu_deadline) => Status::CpuTimedOut,
    };
    let Ok(guest) = upgrade_for_task(&guest) else {
        return;
    };
    let connection = guest.control().connection.clone();
    {
        // `Kill` is queued under the lock, so that it can never follow the next program's `Run`.
        let mut state = lock(&state);
        if state.is_cancelled {
            return;
        }
        state.kill_reason = Some(reason);
        let _ = connection.queue(&Request::Kill);
    }
    let end_after_grace = async {
        let mut grace = KILL_GRACE;
        while !grace.is_zero() {
            sleep(GRACE_TICK).await;
            // The guest's report waits behind its output, so time in a slow sink doesn't count.
            if !lock(&state).is_in_sink {
                grace = grace.saturating_sub(GRACE_TICK);
            }
        }
        guest.end_for(ConnectionFault::TimedOut, Wait::Yield).await
    };
    // A hung guest may never take the request.
    let _ = tokio::join!(connection.flush(Wait::Yield, None), end_after_grace);
}
