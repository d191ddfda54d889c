//! The public handle of one sandbox's proxy, and its builder.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::watch;

use crate::audit::Audit;
use crate::meter::ByteCounts;
use crate::network::SystemNetwork;
use crate::rate_limiter::RateLimiter;
use crate::sandbox::SandboxState;
use crate::serve::serve;
use crate::{CertificateAuthority, Denial, Event, Network, Outcome, Policy, Stream, lock};

/// Checks and relays one sandbox's connections. Clones share its policy, limits and denials.
///
/// Building a proxy starts nothing and loads nothing, and needs no runtime.
#[derive(Clone, derive_more::Debug)]
#[debug("Proxy {{ sandbox: {:?}, .. }}", _0.id)]
pub struct Proxy(Arc<SandboxState>);

/// The optional parts of a [`Proxy`].
#[derive(derive_more::Debug)]
#[debug("ProxyBuilder {{ sandbox: {:?}, .. }}", _0.id)]
#[must_use]
pub struct ProxyBuilder(SandboxState);

impl ProxyBuilder {
    /// The authority for inspected hosts. Without an authority, TLS to those hosts is refused.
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
        ProxyBuilder(SandboxState {
            id: sandbox.into(),
            policy: watch::Sender::new(policy.into()),
            authority: None,
            network: Arc::new(SystemNetwork),
            audit: Audit::default(),
            connections_seen: 0.into(),
            connections_open: 0.into(),
            refusals_open: 0.into(),
            connection_limiter: RateLimiter::default(),
            bandwidth_limiter: RateLimiter::default(),
            total_bytes: ByteCounts::default(),
        })
    }

    /// Relays one connection from the guest to `host`, a name or an IP address, until it ends.
    ///
    /// All arguments are untrusted. Pass `&mut stream` to be able to reset it afterwards. Dropping
    /// the future resets the server's side. It needs a Tokio runtime with I/O and time enabled.
    pub async fn serve(&self, host: &str, port: u16, mut stream: impl Stream) -> Outcome {
        serve(&self.0, host, port, &mut stream).await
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
        self.0.total_bytes.sent.load(Relaxed)
    }

    /// How many bytes the guest has received on allowed connections, open ones included.
    pub fn bytes_received(&self) -> u64 {
        self.0.total_bytes.received.load(Relaxed)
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

    /// The first 200 distinct destinations that were connected to since the last call, each as
    /// `host:port`, in alphabetical order.
    pub fn take_reached(&self) -> Vec<String> {
        Vec::from_iter(std::mem::take(&mut *lock(&self.0.audit.reached)))
    }
}
