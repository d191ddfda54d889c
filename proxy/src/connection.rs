//! The record of one connection: its counters, and its audit events, denials and log events.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tracing::debug;

use crate::audit::unix_time_ms;
use crate::destination::is_web_port;
use crate::dial::Peer;
use crate::meter::Meter;
use crate::refusal::{Refusal, verb};
use crate::sandbox::{Permit, SandboxState};
use crate::sniff::{FirstBytes, SNIFF_TIMEOUT};
use crate::{Event, EventKind, Outcome, Stream};

/// Refusals beyond this many at once get no explanation, since each holds a stream open.
const MAX_OPEN_REFUSALS: u32 = 256;

pub(crate) struct Connection {
    pub sandbox: Arc<SandboxState>,
    /// The destination, as events and messages show it.
    pub label: String,
    port: u16,
    /// Counts the sandbox's connections from 1.
    pub number: u64,
    pub meter: Meter,
    /// The text of the rule that allowed the connection.
    pub rule: OnceLock<String>,
    /// Set once the server is connected.
    pub peer: OnceLock<Peer>,
    /// Stays unset if the connection's future is dropped.
    pub outcome: OnceLock<Outcome>,
}

impl Connection {
    pub(crate) fn new(sandbox: &Arc<SandboxState>, label: String, port: u16) -> Self {
        Self {
            sandbox: sandbox.clone(),
            label,
            port,
            number: sandbox.connections_seen.fetch_add(1, Relaxed) + 1,
            meter: Meter::new(),
            rule: OnceLock::new(),
            peer: OnceLock::new(),
            outcome: OnceLock::new(),
        }
    }

    /// Records the refusal, and tells the client why if its protocol has a way to.
    pub(crate) async fn refuse(
        &self,
        refusal: &Refusal,
        mut first_bytes: FirstBytes,
        client: &mut dyn Stream,
    ) -> Outcome {
        self.report(refusal);
        let Some(_permit) = Permit::try_acquire(&self.sandbox.refusals_open, MAX_OPEN_REFUSALS)
        else {
            return Outcome::Reset;
        };
        if first_bytes.bytes.is_empty() {
            let timeout = if is_web_port(self.port) {
                self.refusal_wait()
            } else {
                SNIFF_TIMEOUT
            };
            first_bytes.read_until_detected(client, timeout).await;
        }
        refusal.send(&self.label, &first_bytes, client).await
    }

    pub(crate) fn refusal_wait(&self) -> Duration {
        self.sandbox.policy.borrow().limits.refusal_wait
    }

    /// Logs and records the refusal of the whole connection.
    pub(crate) fn report(&self, refusal: &Refusal) {
        debug!(reason = ?refusal.reason, "{}", verb(refusal.is_unreachable));
        self.record(refusal);
    }

    /// Logs and records the refusal of one HTTP request. The log leaves out the reason, which may
    /// quote the request's path or `Host` header.
    pub(crate) fn report_request(&self, refusal: &Refusal) {
        debug!(rule = ?refusal.rule, status = refusal.status().as_u16(), "refused a request");
        self.record(refusal);
    }

    fn record(&self, refusal: &Refusal) {
        self.sandbox.audit.record_denial(&self.label, refusal);
        let kind = if refusal.is_unreachable {
            EventKind::Fail
        } else {
            EventKind::Deny
        };
        self.emit(kind, |event| {
            if !refusal.is_unreachable {
                event.rule.clone_from(&refusal.rule);
            }
            event.address = refusal.address.or(event.address);
            event.reason = Some(refusal.reason.clone());
        });
    }

    /// Emits an audit event. `add_details` sets the fields that only this kind of event has.
    pub(crate) fn emit(&self, kind: EventKind, add_details: impl FnOnce(&mut Event)) {
        self.sandbox.audit.emit(|| {
            let mut event = Event {
                time_ms: unix_time_ms(),
                sandbox: self.sandbox.id.clone(),
                connection: self.number,
                kind,
                destination: self.label.clone(),
                rule: self.rule.get().cloned(),
                address: self.peer.get().and_then(|peer| peer.address),
                bytes_sent: self.meter.bytes.sent.load(Relaxed),
                bytes_received: self.meter.bytes.received.load(Relaxed),
                duration_ms: self.meter.started.elapsed().as_millis() as u64,
                reason: None,
                request: None,
                dropped: None,
            };
            add_details(&mut event);
            event
        });
    }
}

/// The end is recorded on drop, so that it is also recorded when the sandbox ends first.
impl Drop for Connection {
    fn drop(&mut self) {
        debug!(
            outcome = ?self.outcome.get().unwrap_or(&Outcome::Reset),
            bytes_sent = self.meter.bytes.sent.load(Relaxed),
            bytes_received = self.meter.bytes.received.load(Relaxed),
            "ended"
        );
        if self.peer.get().is_some() {
            self.emit(EventKind::Close, |_| {});
        }
    }
}
