//! Measures recent demand: the most starts that came close together.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Starts within this time of a burst's first belong to that burst.
const BURST_LENGTH: Duration = Duration::from_millis(500);
/// How long a burst counts.
const WINDOW: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Demand {
    /// When each burst began, and its number of starts. The oldest is first.
    bursts: VecDeque<(Instant, usize)>,
}

impl Demand {
    pub fn count_start(&mut self, now: Instant) {
        match self.bursts.back_mut() {
            Some((began, count)) if now < *began + BURST_LENGTH => *count += 1,
            _ => self.bursts.push_back((now, 1)),
        }
    }

    /// The size of the largest recent burst.
    pub fn peak(&mut self, now: Instant) -> usize {
        self.bursts.retain(|(began, _)| now < *began + WINDOW);
        let counts = self.bursts.iter().map(|(_, count)| *count);
        counts.max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_falls_as_bursts_age() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut demand = Demand::default();
        assert_eq!(demand.peak(start), 0);
        for millis in [0, 10, 499, 500, 100_000] {
            demand.count_start(at(millis));
        }
        let peaks = [100_000, 300_000, 400_000].map(|millis| demand.peak(at(millis)));
        assert_eq!(peaks, [3, 1, 0]);
    }
}
