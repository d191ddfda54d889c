//! Keeps the copies of a sandbox from sharing the cryptographic generators of its programs.
//!
//! Neither OpenSSL nor Node can be told from outside that its process was copied. So their state is
//! found in the memory of each frozen process, and is changed there. Programs load nothing for
//! this and get no signal, and the search happens once, however many copies are made.

mod memory;
mod node;
mod openssl;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;
use rustix::process::Pid;

use self::memory::{Mapping, ProcessMemory};
use crate::cgroup;
use crate::error::{Context, Result};

/// How the names of Node's program and library start.
const NODE_FILES: [&str; 2] = ["node", "libnode"];
/// Python is searched even without libcrypto, since many wheels link OpenSSL statically.
const OPENSSL_FILES: [&str; 3] = ["libcrypto", "python", "libpython"];
/// musl's `malloc` uses mappings that look like any other.
const MUSL_FILES: [&str; 1] = ["ld-musl"];

/// Where processes cache random bytes. The list is valid only for copies made while they stay
/// frozen.
#[derive(Default)]
pub struct RandomCaches(Vec<ProcessCaches>);

struct ProcessCaches {
    /// The process's `/proc/PID/mem`.
    memory: File,
    ranges: Vec<Range<u64>>,
}

/// Has OpenSSL reseed at its next use in each of the user's processes, and finds Node's caches.
pub fn prepare_for_copy(is_skipped: impl Fn(Pid) -> bool) -> Result<RandomCaches> {
    let mut caches = RandomCaches::default();
    let pids = cgroup::all_processes().context("list the processes")?;
    for pid in pids.into_iter().filter(|&pid| !is_skipped(pid)) {
        match prepare_process(pid) {
            Err(error) if is_gone(&error) => {}
            found => caches.0.extend(
                found.context(format_args!("find the random generators of process {pid}"))?,
            ),
        }
    }
    Ok(caches)
}

impl RandomCaches {
    /// Overwrites each cache with bytes from `random`.
    pub fn refill(self, mut random: impl Read) -> Result<()> {
        for process in self.0 {
            for range in process.ranges {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                random.read_exact(&mut bytes).context("read random bytes")?;
                match process.memory.write_all_at(&bytes, range.start) {
                    Err(error) if is_gone(&error) => {}
                    written => written.context("renew the random bytes that Node holds")?,
                }
            }
        }
        Ok(())
    }
}

fn prepare_process(pid: Pid) -> io::Result<Option<ProcessCaches>> {
    let maps = fs::read(format!("/proc/{pid}/maps"))?;
    let maps = String::from_utf8_lossy(&maps);
    let mappings = Vec::from_iter(maps.lines().filter_map(Mapping::parse));
    let uses = |names: &[&str]| mappings.iter().any(|mapping| mapping.is_code_of(names));
    let is_node = uses(&NODE_FILES);
    if !is_node && !uses(&OPENSSL_FILES) {
        return Ok(None);
    }
    // Large arrays have mappings of their own, so leaving those out keeps the pause short.
    let searches_all = is_node || uses(&MUSL_FILES);
    let is_searched = |mapping: &&Mapping| {
        mapping.is_private_data() && (searches_all || mapping.is_malloc_heap())
    };

    let memory = ProcessMemory::open(pid)?;
    let own_pid = pid_in_own_namespace(pid)?;
    let mut generators = Vec::new();
    let mut modules = Vec::new();
    for mapping in mappings.iter().filter(is_searched) {
        memory.search(mapping, |address, words| {
            if openssl::is_generator(words, own_pid) {
                generators.push(address);
            } else if is_node && node::resembles_random_module(words) {
                modules.push(*words);
            }
        })?;
    }
    for address in generators {
        openssl::force_reseed(&memory, address)?;
    }
    let ranges = Vec::from_iter(
        modules
            .iter()
            .flat_map(|module| node::caches(&memory, module)),
    );
    if ranges.is_empty() {
        return Ok(None);
    }
    Ok(Some(ProcessCaches {
        memory: memory.into_file(),
        ranges,
    }))
}

/// What `getpid` gives the process itself.
fn pid_in_own_namespace(pid: Pid) -> io::Result<u64> {
    let status = fs::read(format!("/proc/{pid}/status"))?;
    let innermost = String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix("NSpid:"))
        .and_then(|pids| pids.split_whitespace().last()?.parse().ok());
    Ok(innermost.unwrap_or(pid.as_raw_pid() as u64))
}

/// A frozen process still dies when it is killed, and finishes an `exit` or `exec` that it began.
fn is_gone(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::SRCH)
        || matches!(
            error.kind(),
            ErrorKind::NotFound | ErrorKind::UnexpectedEof | ErrorKind::WriteZero
        )
}
