//! The life of one connection: admitted, dialled, watched while it runs, and recorded.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep_until;

use crate::audit::unix_time_ms;
use crate::meter::{Meter, Metered};
use crate::name::{Destination, is_web_port};
use crate::policy::{Grant, Scrutiny};
use crate::proxy::Sandbox;
use crate::refusal::Refusal;
use crate::relay::Relay;
use crate::route::{Link, Peer, Route};
use crate::sniff::Opening;
use crate::{Event, EventKind, Outcome, Policy, Stream};

/// How long a client off the web ports has to show its protocol. It may be waiting for a greeting,
/// and would take a longer silence for a hang.
pub(crate) const PATIENCE: Duration = Duration::from_millis(200);
/// Refusals beyond this many at once get no explanation, since each holds a stream open.
const MAX_OPEN_REFUSALS: u32 = 256;

pub(crate) struct Connection {
    pub sandbox: Arc<Sandbox>,
    /// The destination, as events and messages show it.
    pub label: String,
    port: u16,
    number: u64,
    meter: Meter,
    rule: OnceLock<String>,
    peer: OnceLock<Peer>,
}

impl Connection {
    pub(crate) fn new(sandbox: Arc<Sandbox>, label: String, port: u16) -> Self {
        let number = sandbox.connections_seen.fetch_add(1, Relaxed) + 1;
        Self {
            sandbox,
            label,
            port,
            number,
            meter: Meter::new(),
            rule: OnceLock::new(),
            peer: OnceLock::new(),
        }
    }

    pub(crate) async fn serve(
        self: &Arc<Self>,
        destination: &Destination,
        client: &mut dyn Stream,
    ) -> Outcome {
        let mut policies = self.sandbox.policy.subscribe();
        let dialling = async {
            let slot = self.await_turn(destination).await?;
            Ok((slot, self.dial(&mut policies, destination).await?))
        };
        let (_slot, (policy, scrutiny, link)) = match dialling.await {
            Ok(dialled) => dialled,
            Err(refusal) => return self.refuse(&refusal, Opening::default(), client).await,
        };
        let relay = Relay {
            connection: self,
            policy: &policy,
            destination,
            scrutiny,
            link,
        };
        self.meter.set_bandwidth(policy.limits.bytes_per_second);
        self.emit(EventKind::Allow, |_| {});
        let mut client = Metered::new(client, &self.meter, &self.sandbox);
        tokio::select! {
            // First, so that no byte moves under a policy that was replaced meanwhile.
            biased;
            refusal = self.watch(policies, &policy, destination) => {
                self.report(&refusal);
                Outcome::Reset
            }
            outcome = relay.run(&mut client) => outcome,
        }
    }

    async fn await_turn(&self, destination: &Destination) -> Result<Slot<'_>, Refusal> {
        let policy = self.sandbox.policy.borrow().clone();
        policy.judge(destination)?;
        let limit = policy.limits.connections.get();
        let slot = Slot::take(&self.sandbox.connections_open, limit).ok_or_else(|| {
            Refusal::denied(format!(
                "the sandbox is at its limit of {limit} open connections"
            ))
        })?;
        self.sandbox
            .connection_pacer
            .charge(1, policy.limits.connections_per_second.into());
        if let Some(turn) = self.sandbox.connection_pacer.blocked_until() {
            sleep_until(turn).await;
        }
        Ok(slot)
    }

    /// Starts over whenever the policy is replaced, so that no lookup or dial follows an old one.
    async fn dial(
        &self,
        policies: &mut watch::Receiver<Arc<Policy>>,
        destination: &Destination,
    ) -> Result<(Arc<Policy>, Scrutiny, Link), Refusal> {
        loop {
            let policy = policies.borrow_and_update().clone();
            let Grant { rule, scrutiny } = policy.judge(destination)?;
            let route = Route {
                network: &*self.sandbox.network,
                policy: &policy,
                destination,
            };
            let connected = tokio::select! {
                biased;
                () = changed(policies) => continue,
                connected = route.connect(scrutiny) => connected,
            };
            self.rule.get_or_init(|| rule.to_owned());
            let (link, peer) = connected?;
            self.peer.get_or_init(|| peer);
            self.meter.keep_active_until(tokio::time::Instant::now());
            return Ok((policy, scrutiny, link));
        }
    }

    /// Returns when the connection must be cut off.
    async fn watch(
        &self,
        mut policies: watch::Receiver<Arc<Policy>>,
        first: &Arc<Policy>,
        destination: &Destination,
    ) -> Refusal {
        let mut policy = first.clone();
        loop {
            let idle = policy.limits.idle;
            tokio::select! {
                biased;
                () = changed(&mut policies) => {}
                () = self.meter.idle_for(idle) => {
                    return Refusal::denied(format!("it was idle for the limit of {idle:?}"));
                }
            }
            let next = policies.borrow_and_update().clone();
            if let Err(refusal) = self.judge_again(&next, &policy, destination) {
                return refusal;
            }
            self.meter.set_bandwidth(next.limits.bytes_per_second);
            policy = next;
        }
    }

    fn judge_again(
        &self,
        policy: &Policy,
        earlier: &Policy,
        destination: &Destination,
    ) -> Result<(), Refusal> {
        policy.judge_again(earlier, destination)?;
        match self.peer.get() {
            Some(Peer {
                address: Some(address),
                own_addresses,
            }) => policy.judge_address(destination, *address, own_addresses),
            _ => Ok(()),
        }
    }

    /// Records the refusal, and tells the client if its protocol has a way to.
    pub(crate) async fn refuse(
        &self,
        refusal: &Refusal,
        mut opening: Opening,
        client: &mut dyn Stream,
    ) -> Outcome {
        self.report(refusal);
        let Some(_slot) = Slot::take(&self.sandbox.refusals_open, MAX_OPEN_REFUSALS) else {
            return Outcome::Reset;
        };
        if opening.bytes.is_empty() {
            let patience = if is_web_port(self.port) {
                self.refusal_wait()
            } else {
                PATIENCE
            };
            opening.read_for(client, patience).await;
        }
        refusal.deliver(&self.label, &opening, client).await
    }

    pub(crate) fn refusal_wait(&self) -> Duration {
        self.sandbox.policy.borrow().limits.refusal_wait
    }

    pub(crate) fn report(&self, refusal: &Refusal) {
        self.sandbox.audit.list_denial(&self.label, refusal);
        let kind = if refusal.is_failure {
            EventKind::Fail
        } else {
            EventKind::Deny
        };
        self.emit(kind, |event| {
            if !refusal.is_failure {
                event.rule.clone_from(&refusal.rule);
            }
            event.address = refusal.address.or(event.address);
            event.reason = Some(refusal.reason.clone());
        });
    }

    pub(crate) fn emit(&self, kind: EventKind, complete: impl FnOnce(&mut Event)) {
        self.sandbox.audit.emit(|| {
            let mut event = Event {
                time_ms: unix_time_ms(),
                sandbox: self.sandbox.id.clone(),
                connection: self.number,
                kind,
                destination: self.label.clone(),
                rule: self.rule.get().cloned(),
                address: self.peer.get().and_then(|peer| peer.address),
                bytes_sent: self.meter.sent.load(Relaxed),
                bytes_received: self.meter.received.load(Relaxed),
                duration_ms: self.meter.started.elapsed().as_millis() as u64,
                reason: None,
                request: None,
                dropped: None,
            };
            complete(&mut event);
            event
        });
    }
}

/// On drop, so that a connection that ends with its sandbox is recorded too.
impl Drop for Connection {
    fn drop(&mut self) {
        if self.peer.get().is_some() {
            self.emit(EventKind::Close, |_| {});
        }
    }
}

/// Sees a change at once, where `changed` alone may yield to other tasks first.
async fn changed(policies: &mut watch::Receiver<Arc<Policy>>) {
    // The sandbox holds the sender, so the channel can't close.
    let _ = tokio::task::coop::unconstrained(policies.changed()).await;
}

/// One unit of a bounded count, given back on drop.
struct Slot<'a>(&'a AtomicU32);

impl<'a> Slot<'a> {
    fn take(count: &'a AtomicU32, limit: u32) -> Option<Self> {
        let taken = count.fetch_update(Relaxed, Relaxed, |open| (open < limit).then(|| open + 1));
        taken.ok().map(|_| Self(count))
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
