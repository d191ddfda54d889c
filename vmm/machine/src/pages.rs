//! Ranges of guest pages, and where they lie in a memory file.

use std::ops::Range;

/// The size of a page in bytes.
pub const PAGE: usize = 4096;

pub(crate) const HUGE_PAGE: usize = 512 * PAGE;

/// A run of consecutive pages, numbered from the start of RAM.
pub type Pages = Range<u32>;

/// Where `pages` lie in a memory file.
pub fn bytes_of(pages: &Pages) -> Range<u64> {
    u64::from(pages.start) * PAGE as u64..u64::from(pages.end) * PAGE as u64
}

/// The pages that `bytes` of a memory file lie in.
pub(crate) fn pages_of(bytes: &Range<u64>) -> Pages {
    (bytes.start / PAGE as u64) as u32..bytes.end.div_ceil(PAGE as u64) as u32
}

/// Adds `more`, which starts no earlier than any of `runs`. It is merged with the last run if they touch.
pub(crate) fn append(runs: &mut Vec<Pages>, more: Pages) {
    match runs.last_mut() {
        Some(last) if last.end >= more.start => last.end = last.end.max(more.end),
        _ => runs.push(more),
    }
}

/// The pages that are in any of `runs`, in order and in the fewest runs.
pub fn union(mut runs: Vec<Pages>) -> Vec<Pages> {
    runs.sort_by_key(|run| run.start);
    let mut joined = Vec::new();
    for run in runs {
        append(&mut joined, run);
    }
    joined
}

/// The pages of `runs` that are not in `removed`. Both are in order, as the result is.
pub fn difference(runs: &[Pages], mut removed: &[Pages]) -> Vec<Pages> {
    let mut left = Vec::new();
    for mut run in runs.iter().cloned() {
        removed = &removed[removed.partition_point(|gap| gap.end <= run.start)..];
        for gap in removed.iter().take_while(|gap| gap.start < run.end) {
            if run.start < gap.start {
                left.push(run.start..gap.start);
            }
            run.start = gap.end;
        }
        if !run.is_empty() {
            left.push(run);
        }
    }
    left
}

/// The pages that are in both `left` and `right`. Both are in order, as the result is.
pub fn intersection(left: &[Pages], right: &[Pages]) -> Vec<Pages> {
    difference(left, &difference(left, right))
}

/// How many pages `runs` have.
pub fn count(runs: &[Pages]) -> usize {
    runs.iter().map(Pages::len).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_cut_at_both_ends_and_in_the_middle() {
        let runs = [0..4, 6..12, 20..21, 30..32];
        let others = [1..3, 3..7, 8..9, 11..25];
        assert_eq!(difference(&runs, &others), [0..1, 7..8, 9..11, 30..32]);
        assert_eq!(
            intersection(&runs, &others),
            [1..4, 6..7, 8..9, 11..12, 20..21]
        );
    }
}
