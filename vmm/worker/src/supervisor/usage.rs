//! What a worker takes from the host, as the host's kernel tells it.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use std::{fs, io};

use spacelet_error::{During, Result, lock};
use spacelet_machine::pages::PAGE;

use super::Worker;

/// The unit of times in `/proc`, whatever the kernel's own tick.
const TICK_MILLIS: u64 = 10;

impl Worker {
    /// The time that all its threads have run, its guest's included.
    pub fn cpu_time(&self) -> Result<Duration> {
        self.inspect("stat", |stat| {
            // The name, in brackets, is the worker's to choose. Field 3 follows it.
            let fields = stat.rsplit_once(')')?.1;
            let ticks = number(fields, 14 - 3)? + number(fields, 15 - 3)?;
            Some(Duration::from_millis(ticks * TICK_MILLIS))
        })
    }

    /// Its resident bytes, less those of the files that it started from.
    pub fn own_memory(&self) -> Result<u64> {
        let growth = self.growth.metadata().during("measure a sandbox")?;
        self.inspect("statm", |statm| {
            let pages = number(statm, 1)?.saturating_sub(number(statm, 2)?);
            Some(pages * PAGE as u64 + growth.blocks() * 512)
        })
    }

    /// The room that its disk's top layer takes.
    pub fn top_layer_bytes(&self) -> Result<u64> {
        let file = lock(&self.top_layer).metadata();
        Ok(file.during("measure a sandbox's disk")?.blocks() * 512)
    }

    fn inspect<T>(&self, name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
        let bytes = (self.pid()).and_then(|pid| fs::read(format!("/proc/{pid}/{name}")));
        // This also shows that the number was still the worker's.
        self.check_alive()?;
        let parsed = bytes.and_then(|bytes| {
            parse(&String::from_utf8_lossy(&bytes)).ok_or(io::ErrorKind::InvalidData.into())
        });
        parsed.during("measure a sandbox")
    }
}

fn number(fields: &str, index: usize) -> Option<u64> {
    fields.split_ascii_whitespace().nth(index)?.parse().ok()
}
