//! Readies and starts a VM, for a sandbox or a single run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use spacelet_vmm::proxy::Policy;
use spacelet_vmm::{Async, Sandbox, SandboxBuilder};
use tokio::sync::RwLockReadGuard;
use tokio::task::spawn_blocking;

use super::Kept;
use super::audit::AuditLog;
use crate::admission::{Seat, Start, stopping};
use crate::config::DEFAULT_TEMPLATE;
use crate::templates::Shape;
use crate::{Code, Egress, Key, Result, Server};

/// A sandbox that is admitted, and about to start.
pub struct Launch {
    pub builder: SandboxBuilder,
    pub seat: Seat,
    /// The variables that come with a snapshot.
    pub env: BTreeMap<String, String>,
    pub(super) shape: Shape,
    pub(super) kept: Kept,
    pub(super) adapter: serde_json::Value,
}

impl Server {
    /// Waits for room, and readies a sandbox that nothing records.
    pub(crate) async fn launch(
        self: &Arc<Self>,
        key: &Key,
        template: Option<&str>,
        egress: &Egress,
        mut kept: Kept,
    ) -> Result<Launch> {
        let (name, policy) = (
            template.unwrap_or(DEFAULT_TEMPLATE),
            key.profile.grant(egress)?,
        );
        let (builder, shape, env, seat);
        let mut adapter = serde_json::Value::Null;
        // A template that is built later doesn't take the name of a snapshot.
        let offer = (self.template(key, name))
            .filter(|it| !it.is_built() || self.find_snapshot(key, name).is_err());
        if let Some(offer) = offer {
            if kept == Kept::Files {
                let message =
                    format!("{name:?} is a template, and only a snapshot can be recovered");
                return Err(Code::Invalid.because(message));
            }
            (shape, env) = (offer.shape(), BTreeMap::new());
            builder = offer.open().await?.sandbox();
            seat = self.admit_new(key, shape).await?;
        } else {
            let snapshot = self.find_snapshot(key, name).map_err(|_| {
                Code::NotFound.because(format!("the template or snapshot {name:?} was not found"))
            })?;
            (shape, env) = (snapshot.shape, snapshot.env.clone());
            (adapter, kept) = (snapshot.adapter.clone(), kept.min(snapshot.kept));
            seat = self.admit_new(key, shape).await?;
            let store = self.store.clone();
            let open = move || match kept {
                Kept::Files => store.recover(&snapshot.id),
                Kept::Everything => Ok(store.template(&snapshot.id)?.sandbox()),
            };
            builder = spawn_blocking(open).await??;
        }
        let builder = self.wire(builder, policy);
        Ok(Launch {
            builder,
            seat,
            env,
            shape,
            kept,
            adapter,
        })
    }

    async fn admit_new(self: &Arc<Self>, key: &Key, shape: Shape) -> Result<Seat> {
        self.make_room_on_disk(key, 1, shape).await?;
        self.admission.admit_one(key, shape, Start::New).await
    }

    /// Holds off the server's stop, unless that has begun.
    pub(super) async fn begin_start(&self) -> Result<RwLockReadGuard<'_, ()>> {
        let starting = self.starts.read().await;
        (!self.is_stopping.load(SeqCst))
            .then_some(starting)
            .ok_or_else(stopping)
    }

    pub(super) fn wire(&self, builder: SandboxBuilder, policy: Arc<Policy>) -> SandboxBuilder {
        match &self.network {
            Some(network) => builder.policy(policy).network(network.clone()),
            None => builder.policy(policy),
        }
    }

    /// Returns once the guest runs.
    pub(super) async fn start(
        &self,
        builder: SandboxBuilder,
        audit: &Arc<AuditLog>,
        kept: Kept,
    ) -> Result<Sandbox<Async>> {
        let audit = audit.clone();
        let builder = builder.audit(move |event| audit.push(event));
        let start = move || -> spacelet_vmm::Result<_> {
            let sandbox = builder.start()?;
            // A boot is no restore.
            let timings = (kept == Kept::Everything).then(|| sandbox.timings());
            Ok((timings.transpose()?, sandbox))
        };
        let started = spawn_blocking(start).await?;
        let (timings, sandbox) = started.map_err(|error| Code::Internal.because(error))?;
        if let Some(timings) = timings {
            self.metrics.time_restore(timings);
        }
        Ok(sandbox.into_async())
    }
}
