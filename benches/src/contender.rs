//! One system's way to start a sandbox, and the orders in which such starts are timed.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use spacelet_vmm::Sandbox;

use crate::error::Result;
use crate::samples::{System, TEARDOWN};

/// Lets the host finish tearing down one sandbox, so that the next sample doesn't include that
/// work.
const PAUSE_BETWEEN_SAMPLES: Duration = Duration::from_millis(10);
/// How long a sandbox that was restored ahead has waited for its request, in either system.
pub(crate) const TIME_IN_POOL: Duration = Duration::from_millis(50);

pub(crate) struct Contender<'a> {
    pub(crate) system: System,
    /// Whether it makes sandboxes ahead of their requests.
    pub(crate) pool: bool,
    start: Box<dyn Fn() -> Result<Started<'a>> + Sync + 'a>,
}

/// A sandbox that has given the right result.
pub(crate) struct Started<'a> {
    pub(crate) times: Times,
    pub(crate) machine: Machine<'a>,
}

pub(crate) struct Times {
    pub(crate) requested: Instant,
    /// Each is counted from the request, except the teardown.
    pub(crate) clocks: Vec<(&'static str, Duration)>,
    pub(crate) phases: Vec<(&'static str, Duration)>,
}

pub(crate) enum Machine<'a> {
    Spacelet(Box<Sandbox>),
    Other(Box<dyn RunningGuest + 'a>),
    /// There is nothing to tear down.
    Exited,
}

/// A running guest of Firecracker or of a server. Dropping it tears the guest down.
pub(crate) trait RunningGuest {
    /// Fails unless the guest, which ran Python, still answers.
    fn check_alive(&self) -> Result<()>;
}

impl Times {
    /// Has one clock, which stops now.
    pub(crate) fn until_now(requested: Instant, clock: &'static str) -> Self {
        Self {
            requested,
            clocks: vec![(clock, requested.elapsed())],
            phases: Vec::new(),
        }
    }
}

impl Machine<'_> {
    /// Returns once the host has torn the machine down.
    pub(crate) fn destroy(self) {
        if let Self::Spacelet(sandbox) = self {
            sandbox.discard();
        }
    }

    /// Fails unless its guest, which ran Python, still answers.
    pub(crate) fn check_alive(&self) -> Result<()> {
        match self {
            Self::Spacelet(sandbox) => Ok(sandbox.mark_files()?),
            Self::Other(guest) => guest.check_alive(),
            Self::Exited => Ok(()),
        }
    }
}

impl<'a> Contender<'a> {
    pub(crate) fn new(system: System, start: impl Fn() -> Result<Started<'a>> + Sync + 'a) -> Self {
        Self {
            system,
            pool: false,
            start: Box::new(start),
        }
    }

    /// Runs `prepare` before each request, without timing it.
    pub(crate) fn with_setup(self, prepare: impl Fn() -> Result<()> + Sync + 'a) -> Self {
        let pool = self.pool;
        Self::new(self.system, move || prepare().and_then(|()| self.start())).with_pool(pool)
    }

    pub(crate) fn with_pool(self, pool: bool) -> Self {
        Self { pool, ..self }
    }

    pub(crate) fn start(&self) -> Result<Started<'a>> {
        (self.start)()
    }

    /// Times one sandbox, on a host that is otherwise idle.
    pub(crate) fn time_one(&self) -> Result<Times> {
        thread::sleep(PAUSE_BETWEEN_SAMPLES);
        self.cycle()
    }

    /// `count` requests at one moment. Each is counted from that moment, however late its thread
    /// ran.
    pub(crate) fn burst(&self, count: u32) -> Result<Vec<Times>> {
        let mut all = run_in_parallel(count, || self.cycle())?;
        if let Some(first) = all.iter().map(|times| times.requested).min() {
            for times in &mut all {
                let lateness = times.requested - first;
                times.clocks.retain(|(name, _)| *name != TEARDOWN);
                for (_, time) in &mut times.clocks {
                    *time += lateness;
                }
            }
        }
        Ok(all)
    }

    /// Sandboxes made, used and torn down in each second, over `total` with `at_once` under way.
    pub(crate) fn rate(&self, at_once: u32, total: u32) -> Result<f64> {
        let started = AtomicU32::new(0);
        let spans = run_in_parallel(at_once, || {
            let start = Instant::now();
            while started.fetch_add(1, Ordering::Relaxed) < total {
                self.cycle()?;
            }
            Ok([start, Instant::now()])
        })?;
        let instants = spans.iter().flatten();
        Ok(match (instants.clone().min(), instants.max()) {
            (Some(start), Some(end)) => f64::from(total) / (*end - *start).as_secs_f64(),
            _ => 0.0,
        })
    }

    fn cycle(&self) -> Result<Times> {
        let Started { mut times, machine } = self.start()?;
        let start = Instant::now();
        machine.destroy();
        times.clocks.push((TEARDOWN, start.elapsed()));
        Ok(times)
    }
}

/// Runs `work` on `count` threads, which start at the same moment.
fn run_in_parallel<T: Send>(count: u32, work: impl Fn() -> Result<T> + Sync) -> Result<Vec<T>> {
    thread::sleep(PAUSE_BETWEEN_SAMPLES);
    let barrier = Barrier::new(count as usize);
    let runner = || {
        barrier.wait();
        work()
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|_| scope.spawn(runner)));
        threads
            .into_iter()
            .map(|thread| {
                thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .collect()
    })
}
