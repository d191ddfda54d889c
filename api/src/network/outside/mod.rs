//! The real machine's network, as a proxy on the emulated host reaches it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use spacelet_vmm::proxy::{GuardedNetwork, IoFuture, Network, Policy, Stream};
use tokio::select;

use super::relay::{Delivery, End, Spawner, splice};
use super::tunnel::{Channel, Opener, Request};

/// The inner half: asks the outer process for everything.
pub struct Outside(pub Opener);

impl Outside {
    fn ask(&self, request: Request) -> IoFuture<'_, Vec<IpAddr>> {
        Box::pin(async { self.0.open(request).answered().await })
    }
}

impl Network for Outside {
    fn resolve<'a>(&'a self, name: &'a str) -> IoFuture<'a, Vec<IpAddr>> {
        self.ask(Request::Resolve(name.into()))
    }

    fn dial(&self, address: SocketAddr) -> IoFuture<'_, Box<dyn Stream>> {
        Box::pin(async move {
            let channel = self.0.open(Request::Dial(address));
            channel.answered().await?;
            Ok(Box::new(channel.reset_unless_shut_down()) as Box<dyn Stream>)
        })
    }

    fn own_addresses(&self) -> IoFuture<'_, Vec<IpAddr>> {
        self.ask(Request::OwnAddresses)
    }
}

pub struct SystemNetwork;

impl Network for SystemNetwork {}

/// This machine's network, as far as one of `policies` allows. The emulated host may have been
/// taken over by its guest, so the verdicts of the proxy there can't be relied on.
pub fn guarded(policies: Vec<Arc<Policy>>) -> Arc<dyn Network> {
    Arc::new(GuardedNetwork::new(Arc::new(SystemNetwork), policies))
}

/// The outer half: carries out the tunnel's requests on `network`.
pub fn handler(network: Arc<dyn Network>, spawner: Spawner) -> impl Fn(Request, Channel) {
    move |request, channel| {
        let network = network.clone();
        spawner.spawn(|delivery| async move { serve(&*network, request, channel, delivery).await });
    }
}

/// Carries out one request, unless the proxy gives up on it first.
async fn serve(network: &dyn Network, request: Request, channel: Channel, delivery: Delivery) {
    let work = async {
        Ok(match request {
            Request::Resolve(name) => (network.resolve(&name).await?, None),
            Request::OwnAddresses => (network.own_addresses().await?, None),
            Request::Dial(address) => (Vec::new(), Some(network.dial(address).await?)),
            Request::Guest(_) | Request::Client => return Err(io::ErrorKind::Unsupported.into()),
        })
    };
    let outcome: io::Result<_> = select! {
        outcome = work => outcome,
        () = channel.abandoned() => return,
    };
    match outcome {
        Ok((addresses, server)) => {
            channel.answer(addresses);
            if let Some(server) = server {
                splice(channel, server, delivery).await;
            }
        }
        Err(error) => channel.reset(&error),
    }
}

#[cfg(test)]
mod tests;
