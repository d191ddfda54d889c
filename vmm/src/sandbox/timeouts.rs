//! How long a guest may keep a caller waiting.

use std::time::{Duration, Instant};

/// For a step that runs none of the user's code.
pub(super) const GUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// Booting and warming up take seconds natively, and minutes on a busy emulated host.
pub(super) const BOOT_TIMEOUT: Duration = Duration::from_secs(600);
/// For all of a list, or all of a file that is read at once.
const TOTAL_TIMEOUT: Duration = Duration::from_secs(600);

/// The time limits of one call.
#[derive(Debug)]
pub(super) struct Timeouts {
    /// For each whole message, however slowly its bytes move.
    pub(super) per_message: Option<Duration>,
    /// For all further messages together.
    pub(super) overall_deadline: Option<Instant>,
}

impl Timeouts {
    pub(super) const DEFAULT: Self = Self {
        per_message: Some(GUEST_TIMEOUT),
        overall_deadline: None,
    };

    /// Only a deadline for all further messages together.
    pub(super) fn until(deadline: Instant) -> Self {
        Self {
            per_message: None,
            overall_deadline: Some(deadline),
        }
    }

    /// Limits all further messages together, for a caller who can't give up between them.
    pub(super) fn limit_total(&mut self, now: Instant) {
        self.overall_deadline = Some(now + TOTAL_TIMEOUT);
    }

    /// The deadline of a message that starts `now`.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        let own_deadline = self.per_message.map(|timeout| now + timeout);
        own_deadline.into_iter().chain(self.overall_deadline).min()
    }
}

/// The deadline of a step that starts now, and runs none of the user's code.
pub(super) fn default_deadline() -> Option<Instant> {
    Some(Instant::now() + GUEST_TIMEOUT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompt_responses_do_not_extend_the_total_timeout() {
        let mut timeouts = Timeouts::DEFAULT;
        let start = Instant::now();
        let late = start + TOTAL_TIMEOUT - GUEST_TIMEOUT / 2;
        assert_eq!(timeouts.deadline(late), Some(late + GUEST_TIMEOUT));
        timeouts.limit_total(start);
        assert_eq!(timeouts.deadline(start), Some(start + GUEST_TIMEOUT));
        assert_eq!(timeouts.deadline(late), Some(start + TOTAL_TIMEOUT));
    }
}
