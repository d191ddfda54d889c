//! When a request is made again, and after how long.

use std::io::ErrorKind;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use ureq::http::{HeaderMap, StatusCode, header};

use super::options::Options;
use crate::problem::Problem;
use crate::progress::Progress;

/// For a server that answers, but is busy or drops the connection.
pub(super) const MAX_RETRIES: u32 = 10;
/// For a server that can't be reached, and for one that another can stand in for.
pub(super) const FEW_RETRIES: u32 = 2;
const FIRST_DELAY: Duration = Duration::from_secs(1);
/// The longest wait is the first, doubled this often.
const MAX_DOUBLINGS: u32 = 5;
/// A server that asks for a longer wait is given up on.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(15 * 60);
const CANCEL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Counts the failures of one request, and waits after each.
pub(super) struct Backoff<'a> {
    options: &'a Options,
    progress: &'a dyn Fn(Progress),
    retries: u32,
}

impl<'a> Backoff<'a> {
    pub(super) fn new(options: &'a Options, progress: &'a dyn Fn(Progress)) -> Self {
        Self {
            options,
            progress,
            retries: 0,
        }
    }

    /// Waits before another try, at least for what the server has `asked`. Returns `false` if there
    /// is to be none.
    pub(super) fn wait(
        &mut self,
        problem: &str,
        max_retries: u32,
        asked: Option<Duration>,
    ) -> bool {
        let asked = asked.unwrap_or_default();
        if self.retries >= max_retries || asked > MAX_RETRY_AFTER {
            return false;
        }
        let first_delay = self.options.retry_delay.unwrap_or(FIRST_DELAY);
        let delay = asked.max(first_delay * (1 << self.retries.min(MAX_DOUBLINGS)));
        self.retries += 1;
        (self.progress)(Progress::Warning {
            message: format!(
                "{}; trying again in {} s",
                problem.escape_debug(),
                delay.as_secs()
            ),
        });
        let deadline = Instant::now() + delay;
        while check_not_cancelled(self.options).is_ok() {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return true;
            };
            sleep(left.min(CANCEL_CHECK_INTERVAL));
        }
        false
    }

    pub(super) fn reset(&mut self) {
        self.retries = 0;
    }
}

pub(super) fn check_not_cancelled(options: &Options) -> Result<(), Problem> {
    if options.is_cancelled.load(Relaxed) {
        return Err("the build was cancelled".into());
    }
    Ok(())
}

/// Whether the same request may succeed later.
pub(super) fn is_temporary(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502..=504)
}

/// How often a request that got no answer is tried again. It is never, if the cause will last, as a
/// policy's denial or a wrong certificate does.
pub(super) fn retries_after(error: &ureq::Error) -> u32 {
    match error {
        ureq::Error::Io(error) => match error.kind() {
            ErrorKind::PermissionDenied | ErrorKind::InvalidData => 0,
            ErrorKind::ConnectionReset
            | ErrorKind::ConnectionAborted
            | ErrorKind::BrokenPipe
            | ErrorKind::UnexpectedEof => MAX_RETRIES,
            _ => FEW_RETRIES,
        },
        ureq::Error::Timeout(_)
        | ureq::Error::HostNotFound
        | ureq::Error::ConnectionFailed
        | ureq::Error::ConnectProxyFailed(_) => FEW_RETRIES,
        _ => 0,
    }
}

/// `Retry-After` is a number of seconds or a date.
pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date = || {
        httpdate::parse_http_date(text)
            .ok()?
            .duration_since(SystemTime::now())
            .ok()
    };
    text.parse()
        .ok()
        .map(Duration::from_secs)
        .or_else(until_date)
}
