//! The threads that carry connections.

use std::io;
use std::thread::{self, Builder};

const STACK_BYTES: usize = 64 * 1024;

pub fn small_thread() -> Builder {
    Builder::new().stack_size(STACK_BYTES)
}

/// Runs `first` on a new thread and `second` on this thread, and waits for both.
pub fn run_both(first: impl FnOnce() + Send, second: impl FnOnce()) -> io::Result<()> {
    thread::scope(|scope| small_thread().spawn_scoped(scope, first).map(|_| second()))
}
