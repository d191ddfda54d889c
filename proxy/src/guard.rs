//! Judges the lookups and connections of a proxy that runs where it can't be trusted.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use crate::address::non_public_kind;
use crate::name::{Destination, Host};
use crate::{IoFuture, Network, Policy, Stream, lock};

/// A proxy dials right after its lookup, so older answers are of no use to it.
const MAX_ANSWERS: usize = 1 << 16;

/// A [`Network`] that does only what a proxy with one of the policies could ask of it.
pub struct GuardedNetwork {
    network: Arc<dyn Network>,
    policies: Vec<Arc<Policy>>,
    /// The latest addresses that lookups gave, each with its name, newest first.
    answers: Mutex<VecDeque<(Host, IpAddr)>>,
}

impl GuardedNetwork {
    /// Whatever none of `policies` allows fails with `PermissionDenied`.
    pub fn new(network: Arc<dyn Network>, policies: Vec<Arc<Policy>>) -> Self {
        Self {
            network,
            policies,
            answers: Mutex::default(),
        }
    }

    fn may_dial(&self, server: SocketAddr, own: &[IpAddr]) -> bool {
        let allows = |host: &Host| {
            let destination = Destination {
                host: host.clone(),
                port: server.port(),
            };
            (self.policies.iter()).any(|policy| policy.may_dial(&destination, server.ip(), own))
        };
        let answers = lock(&self.answers);
        let mut mapped = (self.policies.iter()).flat_map(|policy| policy.names_of(server.ip()));
        allows(&Host::Address(server.ip()))
            || mapped.any(|host| allows(&host))
            || (answers.iter()).any(|(host, address)| *address == server.ip() && allows(host))
    }
}

impl Network for GuardedNetwork {
    fn resolve<'a>(&'a self, name: &'a str) -> IoFuture<'a, Vec<IpAddr>> {
        Box::pin(async move {
            let host = Host::parse(name).map_err(|_| refusal())?;
            if !self.policies.iter().any(|policy| policy.may_resolve(&host)) {
                return Err(refusal());
            }
            let addresses = self.network.resolve(&host.to_string()).await?;
            let mut answers = lock(&self.answers);
            for address in &addresses {
                answers.push_front((host.clone(), address.to_canonical()));
            }
            answers.truncate(MAX_ANSWERS);
            Ok(addresses)
        })
    }

    fn dial(&self, server: SocketAddr) -> IoFuture<'_, Box<dyn Stream>> {
        Box::pin(async move {
            let server = SocketAddr::new(server.ip().to_canonical(), server.port());
            let own = match non_public_kind(server.ip(), &[]) {
                Some(_) => Vec::new(),
                None => self.network.own_addresses().await?,
            };
            if !self.may_dial(server, &own) {
                return Err(refusal());
            }
            self.network.dial(server).await
        })
    }

    fn own_addresses(&self) -> IoFuture<'_, Vec<IpAddr>> {
        self.network.own_addresses()
    }
}

fn refusal() -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "no policy allows it")
}
