//! Counts this process's descriptors and descendants, from `/proc`.

use std::collections::HashMap;
use std::{fs, process};

pub fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").map_or(0, Iterator::count)
}

pub fn descendants() -> usize {
    let mut children = HashMap::<u32, Vec<u32>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Ok(pid) = entry.file_name().to_string_lossy().parse()
            && let Some(parent) = parent_of(pid)
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut count = 0;
    let mut unvisited = vec![process::id()];
    while let Some(pid) = unvisited.pop() {
        let direct = children.remove(&pid).unwrap_or_default();
        count += direct.len();
        unvisited.extend(direct);
    }
    count
}

fn parent_of(pid: u32) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name, in parentheses, may hold any bytes. The state follows it, and then the parent.
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(fields)
        .ok()?
        .split_ascii_whitespace()
        .nth(1)?
        .parse()
        .ok()
}
