//! Settings for one sandbox.

use std::fmt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use spacelet_error::Result;
use spacelet_protocol::{Reply, Request, VERSION};
use spacelet_proxy::{Event, Network, Policy, Proxy};
use spacelet_worker::link::Link;
use spacelet_worker::messages::Preparation;
use spacelet_worker::supervisor::{Worker, Zygote};

use super::channel::{self, Channel};
use super::copying::Lineage;
use super::{BOOT_PATIENCE, Inner, Sandbox, resume_request};
use crate::template::training;
use crate::util::{random_bytes, since_1970};
use crate::{Language, Template};

pub(super) type Audit = Arc<dyn Fn(&Event) + Send + Sync>;

/// Settings for a [`Sandbox`], from [`Template::sandbox`].
#[must_use]
pub struct SandboxBuilder {
    template: Template,
    policy: Arc<Policy>,
    pub(super) audit: Option<Audit>,
    pub(super) network: Option<Arc<dyn Network>>,
    id: Option<String>,
    /// Whether the template's zygote boots its guests.
    boots: bool,
    pub(super) language: Option<Language>,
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
        let resume = channel::frame(&resume_request()?)?;
        Ok(Self::new(zygote.spawn(&resume, preparation)?, true))
    }

    /// Starts one that `template` hands down, or else its zygote's own.
    fn inherit(template: &Template, wake: &[u8], language: Option<Language>) -> Result<Self> {
        let preparation = Preparation::Inherit(training::set_for(language));
        let spawned = match template.heritage.files() {
            Some(files) => (template.zygote).spawn_with(wake, preparation, &files),
            None => template.zygote.spawn(wake, Preparation::Nothing),
        };
        Ok(Self::new(spawned?, !wake.is_empty()))
    }

    fn new((worker, stream, connections): (Worker, UnixStream, Link), resume_sent: bool) -> Self {
        Self {
            channel: Channel::new(worker, stream, resume_sent),
            connections,
        }
    }
}

impl SandboxBuilder {
    pub(crate) fn new(template: Template) -> Self {
        Self {
            template,
            policy: Arc::default(),
            audit: None,
            network: None,
            id: None,
            boots: false,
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
        self.audit = Some(Arc::new(sink));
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
        if self.boots {
            let sandbox = self.boot()?;
            return sandbox.resume().map(|()| sandbox);
        }
        if self.template.heritage.is_captured() {
            return self.inherit(requested_at);
        }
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

    /// Has it start from a template whose zygote boots.
    pub(crate) fn booting(mut self) -> Self {
        self.boots = true;
        self
    }

    /// Has a resumed sandbox keep its id.
    pub(crate) fn id(mut self, id: String) -> Self {
        self.id = Some(id);
        self
    }

    /// Starts a copy of a captured sandbox.
    pub(super) fn inherit(mut self, requested_at: Instant) -> Result<Sandbox> {
        let id = self.id.take().map_or_else(new_id, Ok)?;
        let wake = channel::frame(&Request::Wake {
            entropy: random_bytes()?,
            unix_nanos: since_1970().as_nanos() as u64,
            id: id.clone(),
        })?;
        let guest = Guest::inherit(&self.template, &wake, self.language)?;
        self.id(id).adopt(guest, requested_at)
    }

    /// Restores one that is prepared in a way of the caller's choosing.
    pub(crate) fn launch(self, preparation: Preparation) -> Result<Sandbox> {
        let requested_at = Instant::now();
        let guest = Guest::spawn(&self.template.zygote, preparation)?;
        self.adopt(guest, requested_at)
    }

    /// Starts one from a template whose zygote boots, and waits for guest-init.
    pub(crate) fn boot(self) -> Result<Sandbox> {
        let requested_at = Instant::now();
        let guest = Guest::inherit(&self.template, &[], None)?;
        let greeting = (guest.channel.turn()).receive_by(Instant::now() + BOOT_PATIENCE)?;
        if greeting != (Reply::Booted { version: VERSION }) {
            return Err(guest.channel.violation("did not introduce itself"));
        }
        self.adopt(guest, requested_at)
    }

    fn adopt(self, guest: Guest, requested_at: Instant) -> Result<Sandbox> {
        let id = self.id.map_or_else(new_id, Ok)?;
        let mut proxy = Proxy::builder(&id, self.policy);
        if let Some(authority) = &self.template.gateway.authority {
            proxy = proxy.authority(authority.clone());
        }
        if let Some(audit) = self.audit.clone() {
            proxy = proxy.audit(move |event| audit(event));
        }
        if let Some(network) = self.network.clone() {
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
            lineage: Lineage {
                heritage: Mutex::new(self.template.heritage),
                audit: self.audit,
                network: self.network,
                language: self.language,
                last_hold: Mutex::default(),
                is_capturing: false.into(),
            },
        }))
    }
}

fn new_id() -> Result<String> {
    Ok(format!("{:016x}", u64::from_ne_bytes(random_bytes()?)))
}

impl fmt::Debug for SandboxBuilder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("SandboxBuilder");
        fields.field("policy", &self.policy).finish_non_exhaustive()
    }
}
