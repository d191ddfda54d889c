//! Shows slow builds on standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use spacelet_vmm::Progress;

use crate::failure::say;

/// A receiver for a build's progress. A terminal gets one line that changes; a log gets a line
/// for each step, and for each tenth of one.
pub fn reporter() -> impl Fn(Progress) + Send + Sync {
    let display = Mutex::new(Display {
        is_terminal: io::stderr().is_terminal(),
        started: Instant::now(),
        shown: None,
    });
    move |progress| {
        display
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .show(progress)
    }
}

struct Display {
    is_terminal: bool,
    started: Instant,
    shown: Option<String>,
}

impl Display {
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
                self.line(match percent {
                    Some(percent) => format!("{name} {}%", percent / stride * stride),
                    None => name,
                });
            }
            Progress::Output { line } => {
                let _ = io::stderr().write_all(format!("    {line}\n").as_bytes());
                self.shown = None;
            }
            Progress::Finished => {
                self.line(format!("done in {} s", self.started.elapsed().as_secs()));
                self.shown = None;
            }
            _ => {}
        }
    }

    fn line(&mut self, text: String) {
        if self.shown.as_ref() == Some(&text) {
            return;
        }
        // Each line is ended, so that an error can follow it; the next moves up and replaces it.
        // A template's steps stay, since their output follows them.
        let replaces = self.is_terminal
            && self
                .shown
                .as_ref()
                .is_some_and(|it| !it.starts_with("step "));
        let erase = if replaces { "\x1b[A\x1b[2K" } else { "" };
        let _ = io::stderr().write_all(format!("{erase}  {text}\n").as_bytes());
        self.shown = Some(text);
    }
}
