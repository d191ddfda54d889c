//! Settings for one sandbox.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use spacelet_error::Result;
use spacelet_protocol::{Reply, Request, VERSION};
use spacelet_proxy::{Event, Network, Policy, Proxy};
use spacelet_worker::messages::Preparation;

use super::guest::Guest;
use super::lineage::{Audit, Lineage};
use super::{BOOT_PATIENCE, Inner, Language, Pool, Sandbox, channel, working_sets};
use crate::saving::Origin;
use crate::util::{random_bytes, since_1970};

/// Settings for a [`Sandbox`], from [`Template::sandbox`](crate::Template::sandbox).
#[must_use]
pub struct SandboxBuilder {
    origin: Origin,
    pools: Arc<[Pool]>,
    policy: Arc<Policy>,
    pub(super) audit: Option<Audit>,
    pub(super) network: Option<Arc<dyn Network>>,
    id: Option<String>,
    /// Whether the template's zygote boots its guests.
    boots: bool,
    pub(super) language: Option<Language>,
}

impl SandboxBuilder {
    pub(crate) fn new(origin: Origin) -> Self {
        Self {
            origin,
            pools: Arc::default(),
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

    /// Starts the sandbox, as [`Template::start`](crate::Template::start) does.
    pub fn start(self) -> Result<Sandbox> {
        let requested_at = Instant::now();
        if self.boots {
            let sandbox = self.boot()?;
            return sandbox.resume().map(|()| sandbox);
        }
        if self.origin.heritage.is_captured() {
            return self.inherit(requested_at);
        }
        let pools = self.pools.iter();
        let pooled = pools
            .filter(|pool| self.language.is_none_or(|it| it == pool.language))
            .find_map(|pool| pool.take());
        let guest = match pooled {
            Some(guest) => guest,
            None => Guest::spawn(
                &self.origin.zygote,
                working_sets::preparation(self.language),
            )?,
        };
        self.adopt(guest, requested_at)
    }

    /// Lets it take a guest that waits in one of `pools`.
    pub(crate) fn pools(mut self, pools: Arc<[Pool]>) -> Self {
        self.pools = pools;
        self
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
        let guest = Guest::inherit(&self.origin, &wake, self.language)?;
        self.id(id).adopt(guest, requested_at)
    }

    /// Restores one that is prepared in a way of the caller's choosing.
    pub(crate) fn launch(self, preparation: Preparation) -> Result<Sandbox> {
        let requested_at = Instant::now();
        let guest = Guest::spawn(&self.origin.zygote, preparation)?;
        self.adopt(guest, requested_at)
    }

    /// Starts one from a template whose zygote boots, and waits for guest-init.
    pub(crate) fn boot(self) -> Result<Sandbox> {
        let requested_at = Instant::now();
        let guest = Guest::inherit(&self.origin, &[], None)?;
        let greeting = (guest.channel.turn()).receive_by(Instant::now() + BOOT_PATIENCE)?;
        if greeting != (Reply::Booted { version: VERSION }) {
            return Err(guest.channel.violation("did not introduce itself"));
        }
        self.adopt(guest, requested_at)
    }

    fn adopt(self, guest: Guest, requested_at: Instant) -> Result<Sandbox> {
        let id = self.id.map_or_else(new_id, Ok)?;
        let mut proxy = Proxy::builder(&id, self.policy);
        if let Some(authority) = &self.origin.gateway.authority {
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
            egress: self.origin.gateway.attach(guest.connections, proxy.build()),
            requested_at,
            disk_size: self.origin.heritage.base.disk_size,
            lineage: Lineage {
                heritage: Mutex::new(self.origin.heritage),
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
