//! What this process holds, as the kernel tells it.

use std::collections::HashMap;
use std::{fs, process};

pub fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").map_or(0, Iterator::count)
}

/// Its children, theirs, and so on.
pub fn descendants() -> usize {
    let mut children = HashMap::<u32, Vec<u32>>::new();
    let pids = (fs::read_dir("/proc").into_iter().flatten())
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    for (pid, parent) in pids.filter_map(|pid| Some((pid, parent_of(pid)?))) {
        children.entry(parent).or_default().push(pid);
    }
    let (mut count, mut unvisited) = (0, vec![process::id()]);
    while let Some(pid) = unvisited.pop() {
        let own = children.remove(&pid).unwrap_or_default();
        count += own.len();
        unvisited.extend(own);
    }
    count
}

fn parent_of(pid: u32) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name, in brackets, may hold anything. The state follows it, and then the parent.
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(fields)
        .ok()?
        .split_ascii_whitespace()
        .nth(1)?
        .parse()
        .ok()
}
