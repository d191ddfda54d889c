//! A sandbox's network as the command line sets it up: the policy, published ports and the audit log.
//!
//! The proxy always runs beside the VM. On the emulated host it gets the real machine's network, and
//! the files and variables that the policy names, through the [`link`] to the outer process.

mod arguments;
mod audit;
pub mod link;
mod publish;
mod relay;

use std::path::Path;
use std::sync::{Arc, Mutex};

use rustix::process::{Resource, getrlimit, setrlimit};
use spacelet_emulator::{Channel, Launch, encode_frame};
use spacelet_server::report::EXIT_INTERNAL;
use spacelet_vmm::proxy::{Policy, PolicyInputs};
use spacelet_vmm::{Mount, Sandbox, SandboxBuilder};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

pub use self::arguments::Arguments;
use self::audit::AuditLog;
use self::link::{InnerLink, OuterLink, Services, guarded_network};
use self::publish::{Listener, relay_to_guest};
use self::relay::Relays;
use crate::failure::{Context, Result};
use crate::host::EmulatedHost;

const SET_UP: &str = "set up the sandbox's network";

/// Dropping it writes the rest of the audit log, so it must outlive its sandbox.
pub struct Networking {
    pub policy: Arc<Policy>,
    policy_inputs: PolicyInputs,
    listeners: Vec<Listener>,
    /// In the inner process: clients that the outer one has accepted, each with its port in the guest.
    forwarded_clients: Option<UnboundedReceiver<(u16, Channel)>>,
    audit: Option<AuditLog>,
    /// In the inner process. It is dropped after `audit`, which writes to it.
    link: Option<InnerLink>,
}

/// Drop it before the sandbox: it waits for a program's last response to reach its client.
pub struct PublishGuard(Relays);

impl Drop for PublishGuard {
    fn drop(&mut self) {
        self.0.wait_for_deliveries();
    }
}

impl Networking {
    /// Refuses a bad policy, a busy port or an unwritable log now, ahead of anything slow.
    pub fn open(arguments: &Arguments) -> Result<Self> {
        raise_open_files_limit();
        if spacelet_emulator::has_link() {
            return Self::open_inner(arguments);
        }
        let mut policy_inputs = PolicyInputs::default();
        let networking = Self {
            policy: arguments.policy(&mut policy_inputs)?.into(),
            policy_inputs,
            listeners: arguments
                .publish
                .iter()
                .map(Listener::bind)
                .collect::<Result<_>>()?,
            forwarded_clients: None,
            audit: arguments.audit.as_deref().map(AuditLog::open).transpose()?,
            link: None,
        };
        networking.listeners.iter().for_each(Listener::announce);
        Ok(networking)
    }

    fn open_inner(arguments: &Arguments) -> Result<Self> {
        let (sender, clients) = unbounded_channel();
        let link = InnerLink::connect(move |port, client| _ = sender.send((port, client)))
            .context(SET_UP)?;
        let mut policy_inputs = link.settings().context(SET_UP)?;
        let audit_channel = arguments.audit.as_ref().map(|_| link.audit_log());
        Ok(Self {
            policy: arguments.policy(&mut policy_inputs)?.into(),
            policy_inputs,
            listeners: Vec::new(),
            forwarded_clients: Some(clients),
            audit: audit_channel
                .transpose()
                .context(SET_UP)?
                .map(AuditLog::new),
            link: Some(link),
        })
    }

    /// The files from which the policy has read secrets.
    pub fn secret_files(&self) -> impl Iterator<Item = &Path> {
        self.policy_inputs.secret_files()
    }

    /// In the inner process, the link to the outer one.
    pub fn link(&self) -> Option<&InnerLink> {
        self.link.as_ref()
    }

    /// Gives a sandbox the policy, the audit log and, on the emulated host, the real machine's network.
    pub fn configure(&self, builder: SandboxBuilder) -> SandboxBuilder {
        let mut builder = builder.policy(self.policy.clone());
        if let Some(queue) = self.audit.as_ref().map(AuditLog::queue) {
            builder = builder.audit(move |event| queue.push(event.to_string()));
        }
        if let Some(link) = &self.link {
            builder = builder.network(link.network());
        }
        builder
    }

    /// Starts relaying the clients of the published ports to `sandbox`.
    pub fn publish_ports(&mut self, sandbox: &Arc<Sandbox>) -> Result<Option<PublishGuard>> {
        if self.listeners.is_empty() && self.forwarded_clients.is_none() {
            return Ok(None);
        }
        let relays = Relays::start().context(SET_UP)?;
        for listener in self.listeners.drain(..) {
            let sandbox = Arc::downgrade(sandbox);
            let tasks = relays.clone();
            relays.spawn(listener.accept(move |port, client| {
                relay_to_guest(sandbox.clone(), port, client, tasks.begin_delivery())
            }));
        }
        if let Some(mut clients) = self.forwarded_clients.take() {
            let sandbox = Arc::downgrade(sandbox);
            let tasks = relays.clone();
            relays.spawn(async move {
                while let Some((port, client)) = clients.recv().await {
                    tasks.spawn(relay_to_guest(
                        sandbox.clone(),
                        port,
                        client,
                        tasks.begin_delivery(),
                    ));
                }
            });
        }
        Ok(Some(PublishGuard(relays)))
    }

    /// Runs `launch` on the emulated host, with a link to this machine's network and to `mounts`.
    pub fn run_emulated(
        mut self,
        emulated: &EmulatedHost,
        mut launch: Launch,
        mounts: Vec<Mount>,
    ) -> Result<u8> {
        if self.policy.inspects() {
            self.policy_inputs.keep_system_roots();
        }
        let services = Services {
            cluster: None,
            network: guarded_network(vec![self.policy.clone()]),
            settings: Mutex::new(Some(encode_frame(&self.policy_inputs).context(SET_UP)?)),
            audit: self.audit.as_ref().map(AuditLog::queue),
            mounts,
            templates: Default::default(),
        };
        let (link, inner_end) = OuterLink::start(services).context(SET_UP)?;
        for listener in self.listeners.drain(..) {
            let forwarder = link.clone();
            link.relays
                .spawn(listener.accept(move |port, client| forwarder.forward(port, client)));
        }
        launch.link = Some(inner_end);
        // Otherwise the inner proxy would also trust any certificates that it found under /usr.
        launch
            .env
            .push(("SSL_CERT_FILE".into(), "/dev/null".into()));
        let status = emulated.run(launch);
        link.finish();
        Ok(self.finish(status?))
    }

    /// The command's exit status: `status`, unless the audit log has lost events.
    pub fn finish(mut self, status: u8) -> u8 {
        if self.audit.as_mut().is_none_or(AuditLog::finish) {
            status
        } else {
            EXIT_INTERNAL
        }
    }
}

/// Each connection takes two descriptors, and the usual soft limit is 1024.
pub fn raise_open_files_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    _ = setrlimit(Resource::Nofile, limit);
}
