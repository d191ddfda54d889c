//! What a copy came to.

use std::path::Path;

use serde::Serialize;

use crate::console::say;

/// Further skipped entries are only counted, since a guest can send any number.
const MAX_NAMED: usize = 100;

#[derive(Default, Serialize)]
pub struct Summary {
    /// Where the copy is.
    pub destination: String,
    pub files: u64,
    pub bytes: u64,
    skipped: Vec<Skipped>,
    skipped_count: u64,
}

#[derive(Serialize)]
struct Skipped {
    path: String,
    reason: &'static str,
}

impl Summary {
    pub fn add_file(&mut self, bytes: u64) {
        self.files += 1;
        self.bytes += bytes;
    }

    pub fn skip(&mut self, path: &Path, reason: &'static str) {
        self.skipped_count += 1;
        if self.skipped.len() < MAX_NAMED {
            self.skipped.push(Skipped {
                path: path.to_string_lossy().into(),
                reason,
            });
        }
    }

    pub fn report_skipped(&self) {
        for Skipped { path, reason } in &self.skipped {
            say(format_args!("skipped {path:?}: {reason}"));
        }
        if let more @ 1.. = self.skipped_count - self.skipped.len() as u64 {
            say(format_args!("skipped {more} more"));
        }
    }
}
