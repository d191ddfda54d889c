//! One sandbox's proxy.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use tokio::sync::watch;

use crate::audit::Audit;
use crate::connection::Connection;
use crate::error::shorten;
use crate::limits::Pacer;
use crate::meter::Totals;
use crate::name::Destination;
use crate::network::SystemNetwork;
use crate::refusal::Refusal;
use crate::sniff::Opening;
use crate::{CertificateAuthority, Denial, Event, Network, Policy, Stream, lock};

/// How the caller of [`Proxy::serve`] should end the guest's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a connection that isn't reset looks as if its data were complete"]
pub enum Outcome {
    /// Close it in the ordinary way, so that the guest can read all that was written.
    Closed,
    /// Reset it: it was refused without an answer, or cut short.
    Reset,
}

/// What a sandbox's connections share.
pub(crate) struct Sandbox {
    pub id: String,
    pub policy: watch::Sender<Arc<Policy>>,
    pub authority: Option<CertificateAuthority>,
    pub network: Arc<dyn Network>,
    pub audit: Audit,
    pub connections_seen: AtomicU64,
    pub connections_open: AtomicU32,
    pub refusals_open: AtomicU32,
    pub connection_pacer: Pacer,
    pub byte_pacer: Pacer,
    pub totals: Totals,
}

/// Judges and carries one sandbox's connections. Clones share its policy, limits and denials.
///
/// Making one starts nothing and loads nothing, and needs no runtime.
#[derive(Clone)]
pub struct Proxy(Arc<Sandbox>);

/// The optional parts of a [`Proxy`].
#[must_use]
pub struct ProxyBuilder(Sandbox);

impl ProxyBuilder {
    /// The authority for inspected hosts. Without one, TLS to those is refused.
    pub fn authority(mut self, authority: CertificateAuthority) -> Self {
        self.0.authority = Some(authority);
        self
    }

    /// Receives each event, on the task that serves the connection, so it should return quickly.
    pub fn audit(mut self, sink: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.0.audit.sink = Some(Box::new(sink));
        self
    }

    /// Replaces the system's resolver and dialer.
    pub fn network(mut self, network: Arc<dyn Network>) -> Self {
        self.0.network = network;
        self
    }

    /// Finishes the proxy.
    pub fn build(self) -> Proxy {
        Proxy(Arc::new(self.0))
    }
}

impl Proxy {
    /// Starts a proxy for the sandbox with this id. Many proxies can share one `Arc<Policy>`.
    pub fn builder(sandbox: impl Into<String>, policy: impl Into<Arc<Policy>>) -> ProxyBuilder {
        ProxyBuilder(Sandbox {
            id: sandbox.into(),
            policy: watch::Sender::new(policy.into()),
            authority: None,
            network: Arc::new(SystemNetwork),
            audit: Audit::default(),
            connections_seen: 0.into(),
            connections_open: 0.into(),
            refusals_open: 0.into(),
            connection_pacer: Pacer::default(),
            byte_pacer: Pacer::default(),
            totals: Totals::default(),
        })
    }

    /// Carries one connection from the guest to `host`, a name or an IP address, until it ends.
    ///
    /// All arguments are untrusted. Pass `&mut stream` to be able to reset it afterwards. Dropping
    /// the future resets the server's side. It needs a Tokio runtime with I/O and time enabled.
    pub async fn serve(&self, host: &str, port: u16, mut stream: impl Stream) -> Outcome {
        self.serve_stream(host, port, &mut stream).await
    }

    async fn serve_stream(&self, host: &str, port: u16, client: &mut dyn Stream) -> Outcome {
        match Destination::parse(host, port) {
            Ok(destination) => {
                let connection = Connection::new(self.0.clone(), destination.to_string(), port);
                Arc::new(connection).serve(&destination, client).await
            }
            Err(cause) => {
                let label = format!("\"{}\":{port}", shorten(host).escape_default());
                let refusal = Refusal::denied(format!("it {cause}"));
                Connection::new(self.0.clone(), label, port)
                    .refuse(&refusal, Opening::default(), client)
                    .await
            }
        }
    }

    /// Replaces the policy, and resets the open connections that the new one doesn't allow.
    pub fn set_policy(&self, policy: impl Into<Arc<Policy>>) {
        self.0.policy.send_replace(policy.into());
    }

    /// The policy in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.0.policy.borrow().clone()
    }

    /// How many bytes the guest has sent on allowed connections, open ones included.
    pub fn bytes_sent(&self) -> u64 {
        self.0.totals.sent.load(Relaxed)
    }

    /// How many bytes the guest has received on allowed connections, open ones included.
    pub fn bytes_received(&self) -> u64 {
        self.0.totals.received.load(Relaxed)
    }

    /// The first 100 distinct denials and failures to reach an allowed destination, oldest first.
    /// Each is listed before the guest learns of it.
    pub fn denials(&self) -> Vec<Denial> {
        lock(&self.0.audit.denials).clone()
    }

    /// Like [`denials`](Self::denials), and starts a new list, as for a sandbox's next run.
    pub fn take_denials(&self) -> Vec<Denial> {
        std::mem::take(&mut lock(&self.0.audit.denials))
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxy")
            .field("sandbox", &self.0.id)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for ProxyBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProxyBuilder")
            .field("sandbox", &self.0.id)
            .finish_non_exhaustive()
    }
}
