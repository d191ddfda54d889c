//! Shows slow builds on standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use spacelet_vmm::Progress;

use crate::console::say;

/// A callback for a build's progress. A terminal gets one line that changes; a log gets a line
/// for each step, and for each tenth of one.
pub fn reporter() -> impl Fn(Progress) + Send + Sync {
    let display = Mutex::new(ProgressDisplay {
        is_terminal: io::stderr().is_terminal(),
        started: Instant::now(),
        last_line: None,
    });
    move |progress| {
        display
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .show(progress)
    }
}

struct ProgressDisplay {
    is_terminal: bool,
    started: Instant,
    /// The step on the last line, if nothing was printed after it.
    last_line: Option<String>,
}

impl ProgressDisplay {
    fn show(&mut self, progress: Progress) {
        match progress {
            Progress::Waiting => {
                say("waiting for another spacelet, which is building the same thing")
            }
            Progress::Started { title } => {
                self.started = Instant::now();
                say(format_args!("building {title}; this is done once"));
            }
            Progress::Step { name, count } => {
                let stride = if self.is_terminal { 1 } else { 10 };
                let percent = count.and_then(|(done, total)| (done * 100).checked_div(total));
                self.print_step(match percent {
                    Some(percent) => format!("{name} {}%", percent / stride * stride),
                    None => name,
                });
            }
            Progress::Output { line } | Progress::Warning { message: line } => {
                _ = io::stderr().write_all(format!("    {line}\n").as_bytes());
                self.last_line = None;
            }
            Progress::Finished => {
                self.print_step(format!("done in {} s", self.started.elapsed().as_secs()));
                self.last_line = None;
            }
            _ => {}
        }
    }

    fn print_step(&mut self, text: String) {
        if self.last_line.as_ref() == Some(&text) {
            return;
        }
        // Each line ends in a newline, so that an error can follow it. The next moves up and replaces it.
        // The steps of a template's recipe are not replaced, since their output follows them.
        let replaces = self.is_terminal
            && self
                .last_line
                .as_ref()
                .is_some_and(|line| !line.starts_with("step "));
        let erase = if replaces { "\x1b[A\x1b[2K" } else { "" };
        _ = io::stderr().write_all(format!("{erase}  {text}\n").as_bytes());
        self.last_line = Some(text);
    }
}
