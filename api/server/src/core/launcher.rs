//! Starts sandboxes' VMs, until the server begins to stop.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use spacelet_vmm::proxy::{Event, Network, Policy};
use spacelet_vmm::{Async, Error, Sandbox, SandboxBuilder};
use tokio::sync::{RwLock, RwLockReadGuard};
use tokio::task::spawn_blocking;

use super::metrics::Metrics;
use super::ready::ReadySandboxes;
use super::records::RestoreScope;
use crate::{Code, Problem, Result};

/// Builds whatever the template of this name lacks. It may block.
pub type PrepareTemplate = Arc<dyn Fn(&str) -> Result<()> + Send + Sync>;

pub struct Launcher {
    prepare_template: Option<PrepareTemplate>,
    /// Replaces the system's network.
    network: Option<Arc<dyn Network>>,
    metrics: Arc<Metrics>,
    pub ready: Arc<ReadySandboxes>,
    /// Read-locked while a sandbox is added or resumed, so that a shutdown can wait for that.
    starts: RwLock<()>,
    is_closed: AtomicBool,
}

impl Launcher {
    pub fn new(
        prepare_template: Option<PrepareTemplate>,
        network: Option<Arc<dyn Network>>,
        metrics: Arc<Metrics>,
        ready: Arc<ReadySandboxes>,
    ) -> Self {
        Self {
            prepare_template,
            network,
            metrics,
            ready,
            starts: RwLock::default(),
            is_closed: AtomicBool::new(false),
        }
    }

    /// The guard delays [`close`](Self::close). Fails if that has been called.
    pub async fn begin_start(&self) -> Result<RwLockReadGuard<'_, ()>> {
        let guard = self.starts.read().await;
        if self.is_closed() {
            return Err(Problem::server_stopping());
        }
        Ok(guard)
    }

    /// Refuses new starts at once. The future waits for those that are under way.
    pub fn close(&self) -> impl Future<Output = impl Sized> {
        self.is_closed.store(true, SeqCst);
        self.starts.write()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    /// Call this before opening a template.
    pub async fn prepare_template(&self, name: &str) -> Result<()> {
        let Some(prepare) = self.prepare_template.clone() else {
            return Ok(());
        };
        let name = name.to_owned();
        spawn_blocking(move || prepare(&name)).await?
    }

    pub fn with_network(&self, builder: SandboxBuilder, policy: Arc<Policy>) -> SandboxBuilder {
        match &self.network {
            Some(network) => builder.policy(policy).network(network.clone()),
            None => builder.policy(policy),
        }
    }

    /// Returns once the guest runs.
    pub async fn start(
        &self,
        builder: SandboxBuilder,
        on_audit_event: impl Fn(&Event) + Send + Sync + 'static,
        scope: RestoreScope,
    ) -> Result<Sandbox<Async>> {
        let metrics = self.metrics.clone();
        let start = move || -> spacelet_vmm::Result<_> {
            let sandbox = builder.audit(on_audit_event).start()?;
            // With only its files the guest boots, which must not count as a restore.
            if scope == RestoreScope::Everything {
                metrics.observe_restore(sandbox.timings()?);
            }
            Ok(sandbox)
        };
        Ok(spawn_blocking(start)
            .await?
            .map_err(start_failure)?
            .into_async())
    }
}

/// Only a request's mounts can make a start invalid. Any other failure is the server's.
pub fn start_failure(error: Error) -> Problem {
    match error {
        Error::Invalid { .. } | Error::Guest { .. } => Code::Invalid.because(error),
        _ => Code::Internal.because(error),
    }
}
