//! How long a guest may keep a caller waiting.

use std::time::{Duration, Instant};

use crate::sandbox::channel::PATIENCE;

/// For all of a list, or of a file that is read at once.
const IN_ALL: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(super) struct Patience {
    /// For one whole answer or call, however its bytes trickle, if there is a limit.
    pub(super) each: Option<Duration>,
    end: Option<Instant>,
}

impl Default for Patience {
    fn default() -> Self {
        Self {
            each: Some(PATIENCE),
            end: None,
        }
    }
}

impl Patience {
    /// Limits all further answers together, for a caller who can't give up between them.
    pub(super) fn limit_all(&mut self, now: Instant) {
        self.end = Some(now + IN_ALL);
    }

    /// For the message that starts `now`.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        (self.each.map(|each| now + each).into_iter().chain(self.end)).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompt_answers_earn_no_time_past_the_limit_on_all() {
        let (mut patience, start) = (Patience::default(), Instant::now());
        let late = start + IN_ALL - PATIENCE / 2;
        assert_eq!(patience.deadline(late), Some(late + PATIENCE));
        patience.limit_all(start);
        assert_eq!(patience.deadline(start), Some(start + PATIENCE));
        assert_eq!(patience.deadline(late), Some(start + IN_ALL));
    }
}
