//! A worker's use of CPU, memory and disk, as the host's kernel reports it.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use std::{fs, io};

use spacelet_error::{During, Result, lock};
use spacelet_machine::pages::PAGE;

use super::worker::Worker;
use crate::sys;

impl Worker {
    /// The CPU time of all the worker's threads, including the guest's.
    pub fn cpu_time(&self) -> Result<Duration> {
        let time = self.pid().and_then(sys::cpu_time);
        // This also proves that the PID was still the worker's.
        self.check_alive()?;
        time.during("measure a sandbox")
    }

    /// As [`cpu_time`](Self::cpu_time), but it never waits. `None` unless the worker is known to run.
    pub fn cpu_time_if_running(&self) -> Option<Duration> {
        let time = sys::cpu_time(self.pid_if_started()?).ok()?;
        (!self.has_ended()).then_some(time)
    }

    /// The worker's resident bytes, less those of the files that it started from.
    pub fn own_memory(&self) -> Result<u64> {
        let zero_fill = self.zero_fill.metadata().during("measure a sandbox")?;
        self.read_proc("statm", |statm| {
            let pages = field(statm, 1)?.saturating_sub(field(statm, 2)?);
            Some(pages * PAGE as u64 + zero_fill.blocks() * 512)
        })
    }

    /// The space that the disk's top layer takes on the host.
    pub fn top_layer_bytes(&self) -> Result<u64> {
        let file = lock(&self.top_layer).metadata();
        Ok(file.during("measure a sandbox's disk")?.blocks() * 512)
    }

    fn read_proc<T>(&self, name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
        let bytes = self
            .pid()
            .and_then(|pid| fs::read(format!("/proc/{pid}/{name}")));
        // This also proves that the PID was still the worker's.
        self.check_alive()?;
        bytes
            .and_then(|bytes| {
                parse(&String::from_utf8_lossy(&bytes)).ok_or(io::ErrorKind::InvalidData.into())
            })
            .during("measure a sandbox")
    }
}

fn field(fields: &str, index: usize) -> Option<u64> {
    fields.split_ascii_whitespace().nth(index)?.parse().ok()
}
