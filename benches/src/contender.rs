//! One system's way to start a sandbox, and the orders in which such starts are timed.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use spacelet_vmm::Sandbox;

use crate::error::Result;
use crate::samples::{System, TEARDOWN};

/// Lets the host finish with one sandbox, so that the next doesn't pay for it.
const REST: Duration = Duration::from_millis(10);
/// How long a sandbox that was restored ahead has waited for its request, in either system.
pub(crate) const TIME_IN_POOL: Duration = Duration::from_millis(50);

pub(crate) struct Contender<'a> {
    pub(crate) system: System,
    start: Box<dyn Fn() -> Result<Started> + Sync + 'a>,
}

/// A sandbox that has given the right result.
pub(crate) struct Started {
    pub(crate) times: Times,
    pub(crate) machine: Machine,
}

pub(crate) struct Times {
    pub(crate) requested: Instant,
    /// Each counted from the request, but for the teardown.
    pub(crate) clocks: Vec<(&'static str, Duration)>,
    pub(crate) phases: Vec<(&'static str, Duration)>,
}

pub(crate) enum Machine {
    Ours(Box<Sandbox>),
    Peer(Box<dyn Peer>),
    /// It ended with the process that ran it.
    Gone,
}

/// A running guest of the system that Spacelet is compared with. Dropping it tears the guest down.
pub(crate) trait Peer {
    /// Fails unless the guest, which ran Python, still answers.
    fn check_alive(&self) -> Result<()>;
}

impl Machine {
    /// Returns once the host has torn it down.
    pub(crate) fn destroy(self) {
        if let Self::Ours(sandbox) = self {
            sandbox.discard();
        }
    }

    /// Fails unless its guest, which ran Python, still answers.
    pub(crate) fn check_alive(&self) -> Result<()> {
        match self {
            Self::Ours(sandbox) => Ok(sandbox.mark_files()?),
            Self::Peer(peer) => peer.check_alive(),
            Self::Gone => Ok(()),
        }
    }
}

impl<'a> Contender<'a> {
    pub(crate) fn new(system: System, start: impl Fn() -> Result<Started> + Sync + 'a) -> Self {
        Self {
            system,
            start: Box::new(start),
        }
    }

    /// Has `prepare` come ahead of each request, off the clock.
    pub(crate) fn after(self, prepare: impl Fn() -> Result<()> + Sync + 'a) -> Self {
        Self::new(self.system, move || prepare().and_then(|()| self.start()))
    }

    pub(crate) fn start(&self) -> Result<Started> {
        (self.start)()
    }

    /// One sandbox, on a host that is otherwise at rest.
    pub(crate) fn alone(&self) -> Result<Times> {
        thread::sleep(REST);
        self.cycle()
    }

    /// `count` requests at one moment. Each is counted from that moment, however late its thread ran.
    pub(crate) fn burst(&self, count: u32) -> Result<Vec<Times>> {
        let mut all = together(count, || self.cycle())?;
        if let Some(first) = all.iter().map(|times| times.requested).min() {
            for times in &mut all {
                let lateness = times.requested - first;
                times.clocks.retain(|(name, _)| *name != TEARDOWN);
                times.clocks.iter_mut().for_each(|it| it.1 += lateness);
            }
        }
        Ok(all)
    }

    /// Sandboxes made, used and torn down in each second, over `total` with `at_once` under way.
    pub(crate) fn rate(&self, at_once: u32, total: u32) -> Result<f64> {
        let begun = AtomicU32::new(0);
        let spans = together(at_once, || {
            let start = Instant::now();
            while begun.fetch_add(1, Ordering::Relaxed) < total {
                self.cycle()?;
            }
            Ok([start, Instant::now()])
        })?;
        let moments = || spans.iter().flatten();
        let span = moments().max().zip(moments().min());
        Ok(span.map_or(0.0, |(end, start)| {
            f64::from(total) / (*end - *start).as_secs_f64()
        }))
    }

    fn cycle(&self) -> Result<Times> {
        let Started { mut times, machine } = self.start()?;
        let start = Instant::now();
        machine.destroy();
        times.clocks.push((TEARDOWN, start.elapsed()));
        Ok(times)
    }
}

/// Runs `work` on `count` threads, which set off together.
fn together<T: Send>(count: u32, work: impl Fn() -> Result<T> + Sync) -> Result<Vec<T>> {
    thread::sleep(REST);
    let line = Barrier::new(count as usize);
    let runner = || {
        line.wait();
        work()
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|_| scope.spawn(runner)));
        let ended = threads.into_iter().map(|thread| thread.join());
        ended
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
