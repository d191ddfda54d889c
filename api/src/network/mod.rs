//! A sandbox's network as the command line sets it up: the policy, published ports and the audit log.
//!
//! The proxy always runs beside the VM. On the emulated host, the outer process lends it the real
//! machine's network, files and variables through three sockets.

mod arguments;
mod audit;
pub mod outside;
mod publish;
pub mod relay;
pub mod tunnel;

use std::io::{self, BufRead, BufReader};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spacelet_vmm::proxy::{Policy, PolicyInputs};
use spacelet_vmm::{Sandbox, SandboxBuilder};

pub use self::arguments::Arguments;
use self::audit::AuditLog;
use self::outside::Outside;
use self::publish::{Guest, Listener};
use self::relay::Relays;
use self::tunnel::{Request, Side, Tunnel};
use crate::emulated::{self, Extras};
use crate::failure::{Failure, OUR_FAULT, Result};

const POLICY_SOCKET: &str = "policy";
const AUDIT_SOCKET: &str = "audit";
const TUNNEL_SOCKET: &str = "tunnel";

/// Dropping it sends and writes what is left, so it must outlive its sandbox.
pub struct Networking {
    policy: Arc<Policy>,
    inputs: PolicyInputs,
    listeners: Vec<Listener>,
    guest: Guest,
    relays: Relays,
    /// To the outer process, if this is the inner one.
    tunnel: Option<Tunnel>,
    audit: Option<AuditLog>,
}

/// A sandbox whose published ports are served.
pub struct Connected<'a> {
    pub sandbox: Arc<Sandbox>,
    relays: &'a Relays,
}

impl Drop for Connected<'_> {
    /// A program's last answer may still be on its way out.
    fn drop(&mut self) {
        self.relays.wait_for_deliveries();
    }
}

impl Networking {
    /// Refuses a bad policy, a busy port or an unwritable log now, ahead of anything slow.
    pub fn open(arguments: &Arguments) -> Result<Self> {
        raise_open_files();
        if emulated::has_sockets() {
            return Self::inside(arguments);
        }
        let mut networking = Self::new(arguments, PolicyInputs::default())?;
        networking.listeners = publish::listen(&arguments.publish)?;
        networking.audit = arguments.audit.as_deref().map(AuditLog::open).transpose()?;
        networking.listeners.iter().for_each(Listener::announce);
        Ok(networking)
    }

    fn new(arguments: &Arguments, mut inputs: PolicyInputs) -> Result<Self> {
        Ok(Self {
            policy: arguments.policy(&mut inputs)?.into(),
            inputs,
            listeners: Vec::new(),
            guest: Guest::default(),
            relays: Relays::new().map_err(failure)?,
            tunnel: None,
            audit: None,
        })
    }

    fn inside(arguments: &Arguments) -> Result<Self> {
        let connect = |name| emulated::connect(name).map_err(failure);
        let inputs = emulated::read_frame(&mut connect(POLICY_SOCKET)?).map_err(failure)?;
        let mut networking = Self::new(arguments, inputs)?;
        if arguments.audit.is_some() {
            networking.audit = Some(AuditLog::to(connect(AUDIT_SOCKET)?));
        }
        let (guest, spawner) = (networking.guest.clone(), networking.relays.spawner());
        let serve = move |request, channel| {
            if let Request::Guest(port) = request {
                spawner.spawn(|delivery| guest.clone().serve(port, channel, delivery));
            }
        };
        let tunnel = Tunnel::start(connect(TUNNEL_SOCKET)?, Side::Inner, serve);
        networking.tunnel = Some(tunnel.map_err(failure)?);
        Ok(networking)
    }

    pub fn secret_files(&self) -> impl Iterator<Item = &Path> {
        self.inputs.secret_files()
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn set_policy(&mut self, policy: Policy) {
        self.policy = policy.into();
    }

    /// Gives a sandbox the policy, the audit log and the way out.
    pub fn equip(&self, builder: SandboxBuilder) -> SandboxBuilder {
        let mut builder = builder.policy(self.policy.clone());
        if let Some(queue) = self.audit.as_ref().map(AuditLog::queue) {
            builder = builder.audit(move |event| queue.push(event.to_string()));
        }
        if let Some(tunnel) = &self.tunnel {
            builder = builder.network(Arc::new(Outside(tunnel.opener())));
        }
        builder
    }

    /// Starts the one sandbox that this serves.
    pub fn start(&mut self, builder: SandboxBuilder) -> Result<Connected<'_>> {
        let sandbox = Arc::new(self.equip(builder).start()?);
        self.guest.set(&sandbox);
        for listener in self.listeners.drain(..) {
            let guest = self.guest.clone();
            listener.serve(&self.relays.spawner(), move |port, client, delivery| {
                guest.clone().serve(port, client, delivery)
            });
        }
        Ok(Connected {
            sandbox,
            relays: &self.relays,
        })
    }

    /// Serves the inner process, which `run` starts on the emulated host with the extras given.
    pub fn lend(mut self, run: impl FnOnce(Extras) -> Result<u8>) -> Result<u8> {
        let mut extras = Extras::default();
        self.lend_policy(&mut extras).map_err(failure)?;
        let log = self.collect_audit(&mut extras).map_err(failure)?;
        let tunnel = self.lend_network(&mut extras).map_err(failure)?;
        let status = run(extras);
        tunnel.wait_for_the_end();
        self.relays.wait_for_deliveries();
        _ = log.map(thread::JoinHandle::join);
        Ok(self.finish(status?))
    }

    /// The command's exit status: `status`, unless the audit log lacks events.
    pub fn finish(mut self, status: u8) -> u8 {
        let audit = self.audit.take();
        drop(self);
        if audit.is_none_or(|mut log| log.finish()) {
            status
        } else {
            OUR_FAULT
        }
    }

    fn lend_policy(&mut self, extras: &mut Extras) -> io::Result<()> {
        if self.policy.inspects() {
            self.inputs.keep_system_roots();
        }
        // Or it would also trust whatever it found under /usr.
        (extras.env).push(("SSL_CERT_FILE".into(), "/dev/null".into()));
        let frame = emulated::encode_frame(&self.inputs)?;
        let mut socket = extras.socket(POLICY_SOCKET)?;
        thread::spawn(move || io::Write::write_all(&mut socket, &frame));
        Ok(())
    }

    fn collect_audit(&self, extras: &mut Extras) -> io::Result<Option<thread::JoinHandle<()>>> {
        let Some(queue) = self.audit.as_ref().map(AuditLog::queue) else {
            return Ok(None);
        };
        let mut socket: BufReader<UnixStream> = BufReader::new(extras.socket(AUDIT_SOCKET)?);
        Ok(Some(thread::spawn(move || {
            let mut line = String::new();
            // A machine that is stopped can leave half a line.
            while socket.read_line(&mut line).is_ok() && line.pop() == Some('\n') {
                queue.push(std::mem::take(&mut line));
            }
        })))
    }

    fn lend_network(&mut self, extras: &mut Extras) -> io::Result<Tunnel> {
        let network = outside::guarded(vec![self.policy.clone()]);
        let serve = outside::handler(network, self.relays.spawner());
        let tunnel = Tunnel::start(extras.socket(TUNNEL_SOCKET)?, Side::Outer, serve)?;
        for listener in self.listeners.drain(..) {
            let opener = tunnel.opener();
            listener.serve(&self.relays.spawner(), move |port, client, delivery| {
                relay::splice(opener.open(Request::Guest(port)), client, delivery)
            });
        }
        Ok(tunnel)
    }
}

fn failure(error: io::Error) -> Failure {
    Failure::ours(format!("cannot set up the sandbox's network: {error}"))
}

/// Each connection takes two, and the usual soft limit is 1024.
pub fn raise_open_files() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}
