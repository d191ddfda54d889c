//! Settings for one sandbox.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use spacelet_proxy::{Event, Network, Policy, Proxy};

use super::channel::{self, Channel};
use super::{Sandbox, random_bytes, resume_request};
use crate::Template;
use crate::error::Result;

type Audit = Box<dyn Fn(&Event) + Send + Sync>;

/// Settings for a [`Sandbox`], from [`Template::sandbox`].
#[must_use]
pub struct SandboxBuilder {
    template: Template,
    policy: Arc<Policy>,
    audit: Option<Audit>,
    network: Option<Arc<dyn Network>>,
}

impl SandboxBuilder {
    pub(crate) fn new(template: Template) -> Self {
        Self {
            template,
            policy: Arc::default(),
            audit: None,
            network: None,
        }
    }

    /// Sets where the sandbox may connect, which by default is nowhere.
    pub fn policy(mut self, policy: impl Into<Arc<Policy>>) -> Self {
        self.policy = policy.into();
        self
    }

    /// Has `sink` told of each of the proxy's verdicts. It is called on the threads that carry
    /// the connections of all the template's sandboxes, so it must not block.
    pub fn audit(mut self, sink: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.audit = Some(Box::new(sink));
        self
    }

    /// Replaces the system's resolver and dialer.
    pub fn network(mut self, network: Arc<dyn Network>) -> Self {
        self.network = Some(network);
        self
    }

    /// Starts the sandbox, as [`Template::start`] does.
    pub fn start(self) -> Result<Sandbox> {
        self.launch(true)
    }

    /// With `resume`, the request that renews a restored guest goes ahead of it.
    pub(super) fn launch(self, resume: bool) -> Result<Sandbox> {
        let requested_at = Instant::now();
        let first_bytes = if resume {
            channel::frame(&resume_request()?)?
        } else {
            Vec::new()
        };
        let (worker, stream, connections) = self.template.zygote.spawn(&first_bytes)?;

        let id = format!("{:016x}", u64::from_ne_bytes(random_bytes()?));
        let mut proxy = Proxy::builder(&id, self.policy);
        if let Some(authority) = &self.template.gateway.authority {
            proxy = proxy.authority(authority.clone());
        }
        if let Some(audit) = self.audit {
            proxy = proxy.audit(audit);
        }
        if let Some(network) = self.network {
            proxy = proxy.network(network);
        }
        Ok(Sandbox {
            id,
            channel: Channel::new(worker, stream, resume),
            egress: self.template.gateway.attach(connections, proxy.build()),
            requested_at,
            disk_size: self.template.disk_size,
        })
    }
}

impl fmt::Debug for SandboxBuilder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("SandboxBuilder");
        fields.field("policy", &self.policy).finish_non_exhaustive()
    }
}
