//! Ctrl-C goes to the program, as on a terminal. A second one ends the sandbox and this process.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use signal_hook::consts::SIGINT;
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use spacelet_emulator::is_signal_ignored;
use spacelet_vmm::Sandbox;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// While a write of the output is blocked, the program's end can't be noticed. So after Ctrl-C, this
/// process exits once so many checks in a row have found a write in progress.
const MAX_BLOCKED_CHECKS: u32 = 10;

/// Tracks whether a write of the program's output is in progress.
#[derive(Clone, Default)]
pub struct OutputWatch {
    is_writing: Arc<AtomicBool>,
}

impl OutputWatch {
    /// `sink` must be unbuffered.
    pub fn wrap(&self, sink: impl Write) -> impl Write {
        WatchedWriter {
            sink,
            is_writing: self.is_writing.clone(),
        }
    }
}

/// If the handler can't be set up, Ctrl-C keeps its default effect, and ends the sandbox at once.
pub fn forward_to(sandbox: Weak<Sandbox>) -> OutputWatch {
    let watch = OutputWatch::default();
    if is_signal_ignored(SIGINT) {
        return watch;
    }
    let is_writing = watch.is_writing.clone();
    _ = thread::Builder::new().spawn(move || {
        let mut signals = Signals::new([SIGINT])?;
        signals.forever().next();
        // On its own thread, since sending to a hung guest can block.
        thread::spawn(move || sandbox.upgrade().map(|sandbox| sandbox.signal(SIGINT)));
        let mut blocked_checks = 0;
        while blocked_checks < MAX_BLOCKED_CHECKS && signals.pending().next().is_none() {
            thread::sleep(CHECK_INTERVAL);
            if is_writing.load(Ordering::Relaxed) {
                blocked_checks += 1;
            } else {
                blocked_checks = 0;
            }
        }
        // The sandbox dies with this process.
        emulate_default_handler(SIGINT)
    });
    watch
}

struct WatchedWriter<W> {
    sink: W,
    is_writing: Arc<AtomicBool>,
}

impl<W: Write> Write for WatchedWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.is_writing.store(true, Ordering::Relaxed);
        let written = self.sink.write(bytes);
        self.is_writing.store(false, Ordering::Relaxed);
        written
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
