//! Settings for one sandbox, and the ways to start it.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use spacelet_error::Result;
use spacelet_protocol::VERSION;
use spacelet_protocol::control::{Request, Response};
use spacelet_proxy::{Event, Network, Policy, Proxy};
use spacelet_worker::messages::Preparation;
use tracing::debug;

use super::call::ControlCall;
use super::guest::{ConnectionFault, NewGuest, new_id, resume_copy_request, resume_request};
use super::handle::{InheritedSettings, Sandbox, SandboxState};
use super::mode::{Wait, block_on};
use super::mounting;
use super::pool::Pools;
use super::program::Language;
use super::timeouts::BOOT_TIMEOUT;
use super::working_sets::Workload;
use crate::mount::Mount;
use crate::saving::SandboxSource;

/// Settings for a [`Sandbox`], from [`Template::sandbox`](crate::Template::sandbox).
#[must_use]
pub struct SandboxBuilder {
    source: SandboxSource,
    pools: Arc<Pools>,
    policy: Arc<Policy>,
    pub(super) settings: InheritedSettings,
    id: Option<String>,
    /// Whether the template's zygote boots its guests.
    boots: bool,
    will_rewind: bool,
}

impl SandboxBuilder {
    pub(crate) fn new(source: SandboxSource) -> Self {
        Self {
            source,
            pools: Arc::default(),
            policy: Arc::default(),
            settings: InheritedSettings::default(),
            id: None,
            boots: false,
            will_rewind: false,
        }
    }

    /// Sets where the sandbox may connect, which by default is nowhere.
    pub fn policy(mut self, policy: impl Into<Arc<Policy>>) -> Self {
        self.policy = policy.into();
        self
    }

    /// Passes each of the proxy's verdicts to `sink`. It is called on the threads that carry the
    /// connections and deadlines of all sandboxes in this process, so it must not block.
    pub fn audit(mut self, sink: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.settings.audit = Some(Arc::new(sink));
        self
    }

    /// Replaces the system's resolver and dialer. Like an [audit](Self::audit) sink, it must not
    /// block.
    pub fn network(mut self, network: Arc<dyn Network>) -> Self {
        self.settings.network = Some(network);
        self
    }

    /// Lets the sandbox use a folder of the host. It replaces an earlier mount at the same path.
    ///
    /// Forks have the same mounts. A save records no path of the host, so give a resumed sandbox its
    /// mounts again: its open files then continue, and a mount that is left out only gives errors.
    pub fn mount(mut self, mount: Mount) -> Self {
        let mounts = &mut self.settings.mounts;
        match mounts.binary_search_by_key(&mount.guest_path(), Mount::guest_path) {
            Ok(index) => mounts[index] = mount,
            Err(index) => mounts.insert(index, mount),
        }
        self
    }

    /// Says which language the first program will be in, so that it finds its memory mapped and
    /// finishes sooner. Any language still works.
    pub fn language(mut self, language: Language) -> Self {
        self.settings.language = Some(language);
        self
    }

    /// Says that the sandbox will be [rewound](Sandbox::rewind) between many programs. It then
    /// prepares more memory at its start, as a sandbox in a pool does, and those programs run sooner.
    pub fn will_rewind(mut self, will_rewind: bool) -> Self {
        self.will_rewind = will_rewind;
        self
    }

    /// Starts the sandbox, as [`Template::start`](crate::Template::start) does.
    pub fn start(self) -> Result<Sandbox> {
        let requested_at = Instant::now();
        if self.boots {
            return self.boot_and_resume();
        }
        if self.source.chain.is_captured() {
            return self.start_copy(requested_at);
        }
        let language = self.settings.language;
        let zygote = &self.source.zygote;
        let guest = match self.pools.take(language) {
            Some(guest) => guest,
            None if self.will_rewind => NewGuest::restore(zygote, Workload::largest(language))?,
            None => NewGuest::restore(zygote, Workload::smallest(language))?,
        };
        let sandbox = self.into_sandbox(guest, requested_at);
        let state = &sandbox.state;
        block_on(mounting::attach(&state.guest, &state.settings.mounts))?;
        Ok(sandbox)
    }

    /// Lets the sandbox take a guest that waits in one of `pools`.
    pub(crate) fn pools(mut self, pools: Arc<Pools>) -> Self {
        self.pools = pools;
        self
    }

    /// Says that the template's zygote boots its guests, rather than restoring them.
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
    pub(super) fn start_copy(mut self, requested_at: Instant) -> Result<Sandbox> {
        let id = self.id.take().map_or_else(new_id, Ok)?;
        let language = self.settings.language;
        if self.settings.mounts.is_empty() {
            let resume = resume_copy_request(&id)?;
            let guest = self.spawn_from_layers(id, Some(resume), language)?;
            return Ok(self.into_sandbox(guest, requested_at));
        }
        let guest = self.spawn_from_layers(id, None, language)?;
        let sandbox = self.into_sandbox(guest, requested_at);
        mount_and_resume(sandbox, resume_copy_request)
    }

    /// Restores a sandbox whose worker is prepared as the caller chooses.
    pub(crate) fn restore_with(self, preparation: Preparation) -> Result<Sandbox> {
        let requested_at = Instant::now();
        let guest = NewGuest::restore_with(&self.source.zygote, preparation)?;
        Ok(self.into_sandbox(guest, requested_at))
    }

    /// Starts a sandbox from a template whose zygote boots, and waits for guest-init.
    pub(crate) fn boot(self) -> Result<Sandbox> {
        let requested_at = Instant::now();
        let new = self.spawn_from_layers(new_id()?, None, None)?;
        let mut call = block_on(ControlCall::begin(&new.guest, Wait::Block));
        call.timeouts.per_message = Some(BOOT_TIMEOUT);
        if block_on(call.receive())? != (Response::Booted { version: VERSION }) {
            let fault = ConnectionFault::Violation("did not introduce itself");
            return Err(block_on(call.end_guest(fault)));
        }
        Ok(self.into_sandbox(new, requested_at))
    }

    /// Boots a sandbox, and readies it for programs, with cold interpreters.
    fn boot_and_resume(self) -> Result<Sandbox> {
        mount_and_resume(self.boot()?, |_| resume_request())
    }

    /// Starts a guest from the source's layers. If it has none, the guest is the zygote's own.
    fn spawn_from_layers(
        &self,
        id: String,
        resume: Option<Request>,
        language: Option<Language>,
    ) -> Result<NewGuest> {
        let zygote = &self.source.zygote;
        let preparation = Workload::smallest(language).preparation();
        NewGuest::spawn(id, resume, |first_bytes| match self.source.chain.files() {
            Some(files) => zygote.spawn_from_layers(first_bytes, preparation, Some(files)),
            None => zygote.spawn(first_bytes, Preparation::Nothing),
        })
    }

    fn into_sandbox(
        self,
        NewGuest { guest, outbound }: NewGuest,
        requested_at: Instant,
    ) -> Sandbox {
        let _span = guest.span().clone().entered();
        debug!("starting a sandbox");
        let mut proxy = Proxy::builder(&guest.id, self.policy);
        if let Some(authority) = &self.source.gateway.authority {
            proxy = proxy.authority(authority.clone());
        }
        if let Some(audit) = self.settings.audit.clone() {
            proxy = proxy.audit(move |event| audit(event));
        }
        if let Some(network) = self.settings.network.clone() {
            proxy = proxy.network(network);
        }
        let origin = if self.boots {
            Weak::new()
        } else {
            Arc::downgrade(&self.source.chain)
        };
        Sandbox::new(SandboxState {
            guest,
            egress: self.source.gateway.attach(outbound, proxy.build()),
            settings: self.settings,
            requested_at,
            disk_size: self.source.chain.base.disk_size,
            origin,
            chain: Mutex::new(self.source.chain),
            is_capturing: false.into(),
            last_pause: Mutex::default(),
        })
    }
}

/// Lets a guest's programs run, once it has its mounts. `resume` gets the sandbox's id.
fn mount_and_resume(sandbox: Sandbox, resume: fn(&str) -> Result<Request>) -> Result<Sandbox> {
    sandbox.offload(async move |state| {
        mounting::attach(&state.guest, &state.settings.mounts).await?;
        let request = resume(&state.guest.id)?;
        state.control().await.perform(&request).await?;
        let _ = state.guest.control().resumed_at.set(Instant::now());
        state.guest.worker().wait_for_start()
    })?;
    Ok(sandbox)
}

impl fmt::Debug for SandboxBuilder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("SandboxBuilder")
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
