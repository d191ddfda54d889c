//! The steps of one connection: check the policy and limits, dial the server, then relay while
//! watching for a new policy or the idle timeout.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{Instrument, debug, debug_span};

use crate::connection::Connection;
use crate::destination::Destination;
use crate::dial::{Dialer, ServerStream};
use crate::error::shorten;
use crate::meter::Metered;
use crate::policy::{AllowMatch, CheckLevel};
use crate::refusal::Refusal;
use crate::relay::Relay;
use crate::sandbox::{Permit, SandboxState};
use crate::sniff::FirstBytes;
use crate::{EventKind, Outcome, Policy, Stream};

type PolicyUpdates = watch::Receiver<Arc<Policy>>;

/// Serves one connection until it ends, inside a span of its own. `host` is the guest's text.
pub(crate) async fn serve(
    sandbox: &Arc<SandboxState>,
    host: &str,
    port: u16,
    client: &mut dyn Stream,
) -> Outcome {
    let destination = Destination::parse(host, port);
    let label = match &destination {
        Ok(destination) => destination.to_string(),
        Err(_) => format!("\"{}\":{port}", shorten(host).escape_default()),
    };
    let connection = Arc::new(Connection::new(sandbox, label, port));
    let span =
        debug_span!("connection", number = connection.number, destination = ?connection.label);
    // The block owns the connection, so that the event on its drop is inside the span.
    async move {
        let outcome = match destination.map_err(|cause| Refusal::denied(format!("it {cause}"))) {
            Ok(destination) => dial_and_relay(&connection, &destination, client).await,
            Err(refusal) => {
                connection
                    .refuse(&refusal, FirstBytes::default(), client)
                    .await
            }
        };
        *connection.outcome.get_or_init(|| outcome)
    }
    .instrument(span)
    .await
}

async fn dial_and_relay(
    connection: &Arc<Connection>,
    destination: &Destination,
    client: &mut dyn Stream,
) -> Outcome {
    let sandbox = &connection.sandbox;
    let mut updates = sandbox.policy.subscribe();
    let dialling = async {
        let permit = acquire_permit(sandbox, destination).await?;
        Ok((permit, dial(connection, &mut updates, destination).await?))
    };
    let (_permit, (policy, check_level, server)) = match dialling.await {
        Ok(dialled) => dialled,
        Err(refusal) => {
            return connection
                .refuse(&refusal, FirstBytes::default(), client)
                .await;
        }
    };
    let relay = Relay {
        connection,
        policy: &policy,
        destination,
        check_level,
        server,
    };
    connection
        .meter
        .set_bandwidth(policy.limits.bytes_per_second);
    sandbox.audit.record_reached(&connection.label);
    connection.emit(EventKind::Allow, |_| {});
    let mut client = Metered::new(
        client,
        &connection.meter,
        &sandbox.bandwidth_limiter,
        &sandbox.total_bytes,
    );
    tokio::select! {
        // Updates are polled first, so that no byte moves under a policy that has been replaced.
        biased;
        refusal = wait_until_refused(connection, updates, policy.clone(), destination) => {
            connection.report(&refusal);
            Outcome::Reset
        }
        outcome = relay.run(&mut client) => outcome,
    }
}

/// Applies the limits on open and new connections. A denied destination counts against neither.
async fn acquire_permit<'a>(
    sandbox: &'a SandboxState,
    destination: &Destination,
) -> Result<Permit<'a>, Refusal> {
    let policy = sandbox.policy.borrow().clone();
    policy.evaluate(destination)?;
    let limit = policy.limits.connections.get();
    let permit = Permit::try_acquire(&sandbox.connections_open, limit).ok_or_else(|| {
        Refusal::denied(format!(
            "the sandbox is at its limit of {limit} open connections"
        ))
    })?;
    sandbox
        .connection_limiter
        .acquire(policy.limits.connections_per_second.into())
        .await;
    Ok(permit)
}

/// Connects to the server. It starts over whenever the policy is replaced, so that no lookup or
/// dial follows an old policy.
async fn dial(
    connection: &Connection,
    updates: &mut PolicyUpdates,
    destination: &Destination,
) -> Result<(Arc<Policy>, CheckLevel, ServerStream), Refusal> {
    loop {
        let policy = updates.borrow_and_update().clone();
        let AllowMatch { rule, check_level } = policy.evaluate(destination)?;
        let dialer = Dialer {
            network: &*connection.sandbox.network,
            policy: &policy,
            destination,
        };
        let connected = tokio::select! {
            biased;
            () = policy_changed(updates) => continue,
            connected = dialer.connect(check_level) => connected,
        };
        connection.rule.get_or_init(|| rule.to_owned());
        let (server, peer) = connected?;
        debug!(?rule, address = ?peer.address, ?check_level, "allowed");
        connection.peer.get_or_init(|| peer);
        connection.meter.keep_active_until(Instant::now());
        return Ok((policy, check_level, server));
    }
}

/// Returns when the connection has been idle for too long, or a new policy refuses it.
async fn wait_until_refused(
    connection: &Connection,
    mut updates: PolicyUpdates,
    mut policy: Arc<Policy>,
    destination: &Destination,
) -> Refusal {
    loop {
        let idle = policy.limits.idle;
        tokio::select! {
            biased;
            () = policy_changed(&mut updates) => {}
            () = connection.meter.wait_until_idle(idle) => {
                return Refusal::denied(format!("it was idle for the limit of {idle:?}"));
            }
        }
        let new_policy = updates.borrow_and_update().clone();
        if let Err(refusal) = new_policy.recheck(&policy, destination) {
            return refusal;
        }
        if let Some(peer) = connection.peer.get()
            && let Some(address) = peer.address
            && let Err(refusal) =
                new_policy.check_address(destination, address, &peer.own_addresses)
        {
            return refusal;
        }
        connection
            .meter
            .set_bandwidth(new_policy.limits.bytes_per_second);
        policy = new_policy;
    }
}

/// Sees a change at once. `Receiver::changed` alone may yield to other tasks first.
async fn policy_changed(updates: &mut PolicyUpdates) {
    // The sandbox holds the sender, so the channel can't close.
    let _ = tokio::task::coop::unconstrained(updates.changed()).await;
}
