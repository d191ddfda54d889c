//! Settings for one sandbox.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use spacelet_proxy::{Event, Network, Policy, Proxy};

use super::channel::{self, Channel};
use super::{Inner, Sandbox, random_bytes, resume_request};
use crate::error::Result;
use crate::supervisor::Zygote;
use crate::template::training;
use crate::wire::{Link, Preparation};
use crate::{Language, Template};

type Audit = Box<dyn Fn(&Event) + Send + Sync>;

/// Settings for a [`Sandbox`], from [`Template::sandbox`].
#[must_use]
pub struct SandboxBuilder {
    template: Template,
    policy: Arc<Policy>,
    audit: Option<Audit>,
    network: Option<Arc<dyn Network>>,
    language: Option<Language>,
}

/// A guest that is starting or running, and belongs to no sandbox yet.
#[derive(Debug)]
pub(super) struct Guest {
    pub(super) channel: Channel,
    connections: Link,
}

impl Guest {
    /// Restores one. The request that renews its randomness and clock goes ahead of it.
    pub(super) fn spawn(zygote: &Arc<Zygote>, preparation: Preparation) -> Result<Self> {
        Self::new(zygote, &channel::frame(&resume_request()?)?, preparation)
    }

    fn new(zygote: &Arc<Zygote>, resume: &[u8], preparation: Preparation) -> Result<Self> {
        let (worker, stream, connections) = zygote.spawn(resume, preparation)?;
        Ok(Self {
            channel: Channel::new(worker, stream, !resume.is_empty()),
            connections,
        })
    }
}

impl SandboxBuilder {
    pub(crate) fn new(template: Template) -> Self {
        Self {
            template,
            policy: Arc::default(),
            audit: None,
            network: None,
            language: None,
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

    /// Says which language the first program will be in, so that it finds its memory mapped and
    /// finishes sooner. Any language still works.
    pub fn language(mut self, language: Language) -> Self {
        self.language = Some(language);
        self
    }

    /// Starts the sandbox, as [`Template::start`] does.
    pub fn start(self) -> Result<Sandbox> {
        let requested_at = Instant::now();
        let pools = self.template.pools.iter();
        let pooled = pools
            .filter(|pool| self.language.is_none_or(|it| it == pool.language))
            .find_map(|pool| pool.take());
        let guest = match pooled {
            Some(guest) => guest,
            None => Guest::spawn(&self.template.zygote, training::preparation(self.language))?,
        };
        self.adopt(guest, requested_at)
    }

    /// Restores one that is prepared in a way of the caller's choosing.
    pub(crate) fn launch(self, preparation: Preparation) -> Result<Sandbox> {
        let requested_at = Instant::now();
        let guest = Guest::spawn(&self.template.zygote, preparation)?;
        self.adopt(guest, requested_at)
    }

    /// Starts one from a template whose zygote boots.
    pub(super) fn boot(self) -> Result<Sandbox> {
        let requested_at = Instant::now();
        let guest = Guest::new(&self.template.zygote, &[], Preparation::Nothing)?;
        self.adopt(guest, requested_at)
    }

    fn adopt(self, guest: Guest, requested_at: Instant) -> Result<Sandbox> {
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
        Ok(Sandbox::new(Inner {
            id,
            channel: guest.channel,
            egress: self
                .template
                .gateway
                .attach(guest.connections, proxy.build()),
            requested_at,
            disk_size: self.template.disk_size,
        }))
    }
}

impl fmt::Debug for SandboxBuilder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("SandboxBuilder");
        fields.field("policy", &self.policy).finish_non_exhaustive()
    }
}
