//! Checks the lookups and connections of a proxy that runs where it can't be trusted, such as
//! inside an emulated host.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use crate::address::non_public_kind;
use crate::destination::{Destination, Host};
use crate::{IoFuture, Network, Policy, Stream, lock};

/// How many resolved addresses are remembered. A proxy dials right after its lookup, so it never
/// needs older ones.
const MAX_RESOLVED: usize = 1 << 16;

/// A [`Network`] that makes only the lookups and connections that a proxy with one of the given
/// policies would make. It serves a proxy that runs where it can't be trusted.
pub struct GuardedNetwork {
    network: Arc<dyn Network>,
    policies: Vec<Arc<Policy>>,
    /// The latest addresses that lookups gave, each with its name, newest first.
    resolved: Mutex<VecDeque<(Host, IpAddr)>>,
}

impl GuardedNetwork {
    /// Wraps `network`. Whatever none of `policies` allows fails with `PermissionDenied`.
    pub fn new(network: Arc<dyn Network>, policies: Vec<Arc<Policy>>) -> Self {
        Self {
            network,
            policies,
            resolved: Mutex::default(),
        }
    }

    fn may_dial(&self, server: SocketAddr, own_addresses: &[IpAddr]) -> bool {
        let allows = |host: &Host| {
            let destination = Destination {
                host: host.clone(),
                port: server.port(),
            };
            self.policies
                .iter()
                .any(|policy| policy.may_dial(&destination, server.ip(), own_addresses))
        };
        let resolved = lock(&self.resolved);
        let mut mapped = self
            .policies
            .iter()
            .flat_map(|policy| policy.names_mapped_to(server.ip()));
        allows(&Host::Address(server.ip()))
            || mapped.any(|host| allows(&host))
            || resolved
                .iter()
                .any(|(host, address)| *address == server.ip() && allows(host))
    }
}

impl Network for GuardedNetwork {
    fn resolve<'a>(&'a self, name: &'a str) -> IoFuture<'a, Vec<IpAddr>> {
        Box::pin(async move {
            let host = Host::parse(name).map_err(|_| permission_denied())?;
            if !self.policies.iter().any(|policy| policy.may_resolve(&host)) {
                return Err(permission_denied());
            }
            let addresses = self.network.resolve(&host.to_string()).await?;
            let mut resolved = lock(&self.resolved);
            for address in &addresses {
                resolved.push_front((host.clone(), address.to_canonical()));
            }
            resolved.truncate(MAX_RESOLVED);
            Ok(addresses)
        })
    }

    fn dial(&self, server: SocketAddr) -> IoFuture<'_, Box<dyn Stream>> {
        Box::pin(async move {
            let server = SocketAddr::new(server.ip().to_canonical(), server.port());
            let own_addresses = match non_public_kind(server.ip(), &[]) {
                Some(_) => Vec::new(),
                None => self.network.own_addresses().await?,
            };
            if !self.may_dial(server, &own_addresses) {
                return Err(permission_denied());
            }
            self.network.dial(server).await
        })
    }

    fn own_addresses(&self) -> IoFuture<'_, Vec<IpAddr>> {
        self.network.own_addresses()
    }
}

fn permission_denied() -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "no policy allows it")
}
