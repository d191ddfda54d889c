//! Ctrl-C goes to the program, as on a terminal. A second one ends the sandbox and us.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::Weak;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use signal_hook::consts::SIGINT;
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use spacelet_vmm::Sandbox;

use crate::emulated::is_ignored;

const CHECK_EVERY: Duration = Duration::from_millis(100);
/// After this many checks in which the program's end could not be reported, we stop waiting.
const STUCK_CHECKS: u32 = 10;

/// Set unless we are waiting for a reader of the program's output.
#[derive(Clone)]
pub struct Listening(Arc<AtomicBool>);

impl Listening {
    fn set(&self, listening: bool) {
        self.0.store(listening, Ordering::Relaxed);
    }

    /// Wraps one of our output streams.
    pub fn unless_blocked_on(&self, sink: impl Write) -> impl Write {
        Watched(sink, self.clone())
    }
}

/// If it can't be set up, Ctrl-C ends us and the sandbox at once, as it does by default.
pub fn forward_to(sandbox: Weak<Sandbox>) -> Listening {
    let listening = Listening(Arc::new(AtomicBool::new(true)));
    if is_ignored(SIGINT) {
        return listening;
    }
    let watched = listening.clone();
    let _ = thread::Builder::new().spawn(move || {
        let mut signals = Signals::new([SIGINT])?;
        signals.forever().next();
        // On its own thread, since sending to a hung guest can block.
        thread::spawn(move || sandbox.upgrade().map(|sandbox| sandbox.signal(SIGINT)));
        let mut stuck = 0;
        while stuck < STUCK_CHECKS && signals.pending().next().is_none() {
            thread::sleep(CHECK_EVERY);
            stuck = if watched.0.load(Ordering::Relaxed) {
                0
            } else {
                stuck + 1
            };
        }
        // The sandbox dies with us.
        emulate_default_handler(SIGINT)
    });
    listening
}

struct Watched<W>(W, Listening);

impl<W: Write> Watched<W> {
    fn blocking<T>(&mut self, call: impl FnOnce(&mut W) -> T) -> T {
        self.1.set(false);
        let result = call(&mut self.0);
        self.1.set(true);
        result
    }
}

impl<W: Write> Write for Watched<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.blocking(|sink| sink.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.blocking(W::flush)
    }
}
