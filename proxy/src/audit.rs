//! The record of what a sandbox did: events as they happen, and a summary of its denials.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::lock;
use crate::rate_limiter::RateLimiter;
use crate::refusal::{Refusal, flag_hint, verb};

const MAX_DENIALS: usize = 100;
const MAX_REACHED: usize = 200;
/// Further `Deny` events are dropped. Refusals cost a guest nothing, so it could otherwise fill a
/// disk with them.
const MAX_DENY_EVENTS_PER_SECOND: NonZeroU64 = NonZeroU64::new(1000).unwrap();
/// Further requests are delayed. If their events were dropped, a guest could hide a request in a
/// flood.
const MAX_REQUESTS_PER_SECOND: NonZeroU64 = NonZeroU64::new(1000).unwrap();

/// What an [`Event`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EventKind {
    /// The destination passed the policy and was dialled.
    Allow,
    /// A connection or a request was refused or cut off.
    Deny,
    /// An allowed destination could not be resolved, reached or verified.
    Fail,
    /// A plain or inspected HTTP request was passed on.
    Request,
    /// A connection that had an `Allow` event has ended.
    Close,
}

/// One entry of the audit log. It displays as one line of JSON, without a line break.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Event {
    /// Milliseconds since the Unix epoch.
    pub time_ms: u64,
    /// The id that the proxy was built with.
    pub sandbox: String,
    /// Numbers the sandbox's connections from 1.
    pub connection: u64,
    /// What happened.
    #[serde(rename = "event")]
    pub kind: EventKind,
    /// `host:port`. A malformed host is quoted and escaped.
    pub destination: String,
    /// The rule that decided, as it was written.
    pub rule: Option<String>,
    /// The address that was dialled or refused.
    pub address: Option<IpAddr>,
    /// Bytes from the guest so far.
    pub bytes_sent: u64,
    /// Bytes to the guest so far.
    pub bytes_received: u64,
    /// The connection's age.
    pub duration_ms: u64,
    /// Why it was denied or failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// A request's method and path, without its query. What is not ASCII is percent-encoded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    /// How many `Deny` events before this one were dropped for exceeding 1,000 a second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropped: Option<NonZeroU64>,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

/// Something that a sandbox was refused or could not reach, once or more. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[display("{} {destination}: {reason}{}", verb(*unreachable), flag_hint(flag))]
#[non_exhaustive]
pub struct Denial {
    /// `host:port`. A malformed host is quoted and escaped.
    pub destination: String,
    /// Set if the policy allowed it, and the lookup, the connection or TLS failed.
    #[serde(default)]
    pub unreachable: bool,
    /// Why, in one line.
    pub reason: String,
    /// The command-line flag that would allow it, quoted for a shell, if one would.
    pub flag: Option<String>,
    /// How often it happened.
    pub count: u64,
}

pub(crate) type EventSink = Box<dyn Fn(&Event) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Audit {
    pub sink: Option<EventSink>,
    pub denials: Mutex<Vec<Denial>>,
    pub reached: Mutex<BTreeSet<String>>,
    deny_limiter: RateLimiter,
    request_limiter: RateLimiter,
    /// `Deny` events dropped since the last event that was emitted.
    dropped: AtomicU64,
}

impl Audit {
    /// Builds the event only if there is a sink for it.
    pub(crate) fn emit(&self, build_event: impl FnOnce() -> Event) {
        let Some(sink) = &self.sink else { return };
        let mut event = build_event();
        if event.kind == EventKind::Deny {
            if self.deny_limiter.blocked_until().is_some() {
                self.dropped.fetch_add(1, Relaxed);
                return;
            }
            self.deny_limiter.charge(1, MAX_DENY_EVENTS_PER_SECOND);
        }
        event.dropped = NonZeroU64::new(self.dropped.swap(0, Relaxed));
        sink(&event);
    }

    /// Waits until one more request may be recorded.
    pub(crate) async fn throttle_request(&self) {
        if self.sink.is_some() {
            self.request_limiter.acquire(MAX_REQUESTS_PER_SECOND).await;
        }
    }

    pub(crate) fn record_reached(&self, destination: &str) {
        let mut reached = lock(&self.reached);
        if reached.len() < MAX_REACHED && !reached.contains(destination) {
            reached.insert(destination.to_owned());
        }
    }

    pub(crate) fn record_denial(&self, destination: &str, refusal: &Refusal) {
        let mut denials = lock(&self.denials);
        if let Some(denial) = denials
            .iter_mut()
            .find(|denial| denial.destination == destination && denial.reason == refusal.reason)
        {
            denial.count += 1;
        } else if denials.len() < MAX_DENIALS {
            denials.push(Denial {
                destination: destination.to_owned(),
                unreachable: refusal.is_unreachable,
                reason: refusal.reason.clone(),
                flag: refusal.flag.clone(),
                count: 1,
            });
        }
    }
}

pub(crate) fn unix_time_ms() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_millis() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn requests_are_throttled_only_when_there_is_a_sink() {
        for (sink, seconds) in [(None, 0), (Some(Box::new(|_: &Event| {}) as EventSink), 2)] {
            let audit = Audit {
                sink,
                ..Audit::default()
            };
            let start = tokio::time::Instant::now();
            for _ in 0..3500 {
                audit.throttle_request().await;
            }
            assert_eq!(start.elapsed().as_secs(), seconds);
        }
    }
}
