//! Reads and writes the files of the cgroup file system.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;

use crate::error::{Context, Result};

/// Once the cgroups are set up, this is the one that holds all runs, and the root of all that
/// programs see.
pub const RUNS: &str = "/sys/fs/cgroup";
/// How the name of a run's cgroup starts.
pub const RUN_PREFIX: &str = "run-";

pub fn open_to_write(folder: &str, name: &str) -> io::Result<File> {
    OpenOptions::new()
        .write(true)
        .open(format!("{folder}/{name}"))
}

pub fn write_setting(folder: &str, name: &str, value: &str) -> Result<()> {
    open_to_write(folder, name)
        .and_then(|file| file.write_all_at(value.as_bytes(), 0))
        .context(format_args!("write {value} to {folder}/{name}"))
}

pub fn read_counter(file: &File, name: &str) -> u64 {
    let mut text = [0; 256];
    let length = file.read_at(&mut text, 0).unwrap_or(0);
    parse_counter(str::from_utf8(&text[..length]).unwrap_or(""), name).unwrap_or(0)
}

/// The number that follows the word `name`.
pub fn parse_counter(text: &str, name: &str) -> Option<u64> {
    let mut words = text.split_ascii_whitespace();
    words.find(|&word| word == name)?;
    words.next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::parse_counter;

    #[test]
    fn counters_match_whole_names() {
        let events = "max 9\noom 2\noom_kill 1\noom_group_kill 0\n";
        assert_eq!(parse_counter(events, "oom"), Some(2));
        assert_eq!(parse_counter(events, "oom_kill"), Some(1));
        assert_eq!(parse_counter(events, "kill"), None);
    }
}
