//! The file in a warm snapshot's folder that holds its working sets.

use std::fs;
use std::path::Path;

use spacelet_error::{During, Result, SnapshotProblem};
use spacelet_machine::config::MAX_MEMORY;
use spacelet_machine::memory::WorkingSet;
use spacelet_machine::pages::{bytes_of, count};

const FILE: &str = "working-sets";
/// The magic and the version.
const HEADER: &[u8] = b"SPLTWSET\x01\0\0\0";
/// Bounds the prefaulting that a guest which misbehaves in training can cause in each later
/// sandbox.
pub(super) const MAX_TOUCHED_PAGES: usize = 16_384;

pub(super) fn store(folder: &Path, sets: &[WorkingSet]) -> Result<()> {
    postcard::to_extend(sets, HEADER.to_vec())
        .map_err(std::io::Error::other)
        .and_then(|bytes| fs::write(folder.join(FILE), bytes))
        .during("store the working sets")
}

pub(crate) fn load(folder: &Path) -> Result<Vec<WorkingSet>> {
    let bytes = fs::read(folder.join(FILE)).during("read the working sets")?;
    let is_valid = |set: &WorkingSet| is_within_limits(set, MAX_TOUCHED_PAGES);
    bytes
        .strip_prefix(HEADER)
        .and_then(|bytes| postcard::from_bytes::<Vec<WorkingSet>>(bytes).ok())
        .filter(|sets| sets.iter().all(is_valid))
        .ok_or_else(|| SnapshotProblem::Damaged(FILE.into()).into())
}

/// Whether each list is in order and has at most `max_pages`, all within a guest's memory. The
/// zygote visits each page.
pub(super) fn is_within_limits(set: &WorkingSet, max_pages: usize) -> bool {
    [&set.written, &set.touched].into_iter().all(|runs| {
        count(runs) <= max_pages
            && runs.is_sorted_by(|earlier, later| earlier.end <= later.start)
            && runs
                .iter()
                .all(|run| !run.is_empty() && bytes_of(run).end <= MAX_MEMORY)
    })
}

#[cfg(test)]
mod tests {
    use spacelet_machine::pages::Pages;

    use super::*;

    #[test]
    fn a_set_that_training_cannot_have_made_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let loads = |run: Pages| {
            let set = WorkingSet {
                touched: vec![0..1, run],
                ..WorkingSet::default()
            };
            store(folder.path(), &[set]).unwrap();
            load(folder.path()).is_ok()
        };
        let runs = [2..16_385, 2..16_386, u32::MAX - 1..u32::MAX, 5..5, 0..3];
        assert_eq!(runs.map(loads), [true, false, false, false, false]);
    }
}
