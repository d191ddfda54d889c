//! Writes audit events on a thread of their own, so that a slow file never holds the proxy up.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use crate::console::say;
use crate::failure::{Failure, Result};

/// Events that find the queue full are lost.
const MAX_QUEUED_EVENTS: usize = 8192;
/// How long the file may take, at the end, for what is still queued.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it does what [`finish`](Self::finish) does.
pub struct AuditLog {
    queue: AuditQueue,
    written: Arc<AtomicU64>,
    writer: thread::JoinHandle<()>,
    is_finished: bool,
}

/// Takes events for the log, and counts them.
#[derive(Clone)]
pub struct AuditQueue {
    lines: SyncSender<String>,
    pushed: Arc<AtomicU64>,
    dropped: Arc<AtomicU64>,
}

impl AuditQueue {
    /// Never waits. `line` has no line break.
    pub fn push(&self, line: String) {
        self.pushed.fetch_add(1, Relaxed);
        if self.lines.try_send(line).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }
}

impl AuditLog {
    pub fn open(path: &Path) -> Result<Self> {
        File::options()
            .append(true)
            .create(true)
            .open(path)
            .map(Self::new)
            .map_err(|error| {
                Failure::usage(format!(
                    "cannot write {path:?}: {error}; give --audit another file"
                ))
            })
    }

    pub fn new(sink: impl Write + Send + 'static) -> Self {
        let (lines, queued) = mpsc::sync_channel(MAX_QUEUED_EVENTS);
        let written = Arc::<AtomicU64>::default();
        let count = written.clone();
        let writer = thread::spawn(move || {
            if let Err(error) = write_lines(queued, sink, &count) {
                say(format_args!("cannot write the audit log: {error}"));
            }
        });
        Self {
            queue: AuditQueue {
                lines,
                pushed: Arc::default(),
                dropped: Arc::default(),
            },
            written,
            writer,
            is_finished: false,
        }
    }

    pub fn queue(&self) -> AuditQueue {
        self.queue.clone()
    }

    /// Writes what is queued, and reports any loss. Returns whether the log is complete.
    pub fn finish(&mut self) -> bool {
        self.is_finished = true;
        let lost = self.flush();
        if lost > 0 {
            say(format_args!(
                "the audit log lacks {lost} of its events; give --audit a file that takes them faster, and has room"
            ));
        }
        lost == 0
    }

    /// Returns how many events were not written.
    fn flush(&self) -> u64 {
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        let pushed = self.queue.pushed.load(Relaxed);
        let missing = || pushed.saturating_sub(self.written.load(Relaxed));
        while missing() > self.queue.dropped.load(Relaxed)
            && !self.writer.is_finished()
            && Instant::now() < deadline
        {
            thread::sleep(Duration::from_millis(1));
        }
        missing()
    }
}

impl Drop for AuditLog {
    fn drop(&mut self) {
        if !self.is_finished {
            self.finish();
        }
    }
}

/// One write for each line, so that several runs can append to one file.
fn write_lines(lines: Receiver<String>, mut sink: impl Write, count: &AtomicU64) -> io::Result<()> {
    for line in lines {
        sink.write_all((line + "\n").as_bytes())?;
        count.fetch_add(1, Relaxed);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_file_loses_whole_events_and_counts_them() {
        let (reader, writer) = io::pipe().unwrap();
        let log = AuditLog::new(writer);
        let total = 3 * MAX_QUEUED_EVENTS;
        (0..total).for_each(|number| log.queue().push(format!("{number:0999}")));
        let reading = thread::spawn(|| io::read_to_string(reader).unwrap());
        let lost = log.flush() as usize;
        drop(log);
        let text = reading.join().unwrap();
        assert!(text.lines().all(|line| line.len() == 999) && text.lines().is_sorted());
        assert_eq!(text.lines().count() + lost, total);
        assert!(lost > MAX_QUEUED_EVENTS);
    }

    #[test]
    fn a_full_disk_loses_every_event() {
        let log = AuditLog::open(Path::new("/dev/full")).unwrap();
        (0..5).for_each(|_| log.queue().push("{}".into()));
        assert_eq!(log.flush(), 5);
    }
}
