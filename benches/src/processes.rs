//! The processes that a benchmark has started.

/// The ids of the processes that `ancestor` started, directly or not.
pub(crate) fn descendants(ancestor: u32) -> Vec<u32> {
    let stats: Vec<_> = procfs::process::all_processes()
        .into_iter()
        .flatten()
        .filter_map(|process| process.ok()?.stat().ok())
        .collect();
    let mut found = vec![ancestor];
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        let children = stats.iter().filter(|stat| stat.ppid as u32 == parent);
        found.extend(children.map(|stat| stat.pid as u32));
        next += 1;
    }
    found.split_off(1)
}
