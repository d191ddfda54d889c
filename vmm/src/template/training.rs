//! Learns which pages a first program touches, so that workers can map them ahead.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::error::{During, Result, SnapshotProblem};
use crate::vm::memory::{Pages, union};
use crate::wire::{Preparation, WorkingSet};
use crate::{Language, Program, Template};

const FILE: &str = "working-sets";
/// The magic and the version.
const HEADER: &[u8] = b"SPLTWSET\x01\0\0\0";
/// Bounds what a guest that misbehaves in training can make each later sandbox pay.
const MOST_WRITTEN: usize = 4096;
const MOST_TOUCHED: usize = 16_384;

/// Each has the working set of its position. The set after them is what they have in common.
const LESSONS: [(Language, &str); 2] = [
    (Language::Python, "print(6 * 7)"),
    (Language::JavaScript, "console.log(6 * 7)"),
];

/// How to prepare a worker whose first program will be in `language`.
pub(crate) fn preparation(language: Option<Language>) -> Preparation {
    let lesson = LESSONS.iter().position(|it| Some(it.0) == language);
    Preparation::Prefault(lesson.unwrap_or(LESSONS.len()) as u8)
}

/// Runs each lesson twice, on templates from `open`: to find the neighbourhoods that it touches,
/// and then the very pages. Stores the result in `folder`.
pub(super) fn train(
    folder: &Path,
    open: impl Fn(Vec<WorkingSet>) -> Result<Template>,
) -> Result<()> {
    let rough = observe(&open(Vec::new())?);
    let mut sets = observe(&open(rough)?);
    for set in &mut sets {
        set.written = union(single_pages(&set.written).take(MOST_WRITTEN).collect());
        set.touched = union(single_pages(&set.touched).take(MOST_TOUCHED).collect());
    }
    sets.push(WorkingSet {
        written: intersection(&sets[0].written, &sets[1].written),
        touched: intersection(&sets[0].touched, &sets[1].touched),
    });
    let bytes = postcard::to_extend(&sets, HEADER.to_vec()).map_err(std::io::Error::other);
    bytes
        .and_then(|bytes| fs::write(folder.join(FILE), bytes))
        .during("store the working sets")
}

pub(super) fn load(folder: &Path) -> Result<Vec<WorkingSet>> {
    let bytes = fs::read(folder.join(FILE)).during("read the working sets")?;
    let sets = bytes.strip_prefix(HEADER).map(postcard::from_bytes);
    (sets.and_then(Result::ok)).ok_or_else(|| SnapshotProblem::Damaged(FILE.into()).into())
}

/// A lesson that fails, as in an image without its language, teaches nothing.
fn observe(template: &Template) -> Vec<WorkingSet> {
    let attempt = |index: usize, (language, code)| {
        let sandbox = template
            .sandbox()
            .launch(Preparation::Isolate(index as u8))?;
        sandbox.run(&Program::code(language, code))?;
        sandbox.worker().working_set()
    };
    let lessons = LESSONS.into_iter().enumerate();
    lessons
        .map(|(index, lesson)| attempt(index, lesson).unwrap_or_default())
        .collect()
}

fn single_pages(runs: &[Pages]) -> impl Iterator<Item = Pages> {
    runs.iter().cloned().flatten().map(|page| page..page + 1)
}

fn intersection(one: &[Pages], other: &[Pages]) -> Vec<Pages> {
    let other = BTreeSet::from_iter(other.iter().cloned().flatten());
    union(Vec::from_iter(
        single_pages(one).filter(|page| other.contains(&page.start)),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_intersection_comes_in_the_fewest_runs() {
        let common = intersection(&[0..4, 6..9, 20..21], &[1..3, 3..7, 8..12]);
        assert_eq!(common, [1..4, 6..7, 8..9]);
    }
}
