//! Lets the blocking HTTP client connect through an embedder's [`Network`], or under a policy.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use spacelet_error::Result;
use spacelet_image::source::Dial;
use spacelet_proxy::{Event, EventKind, Network, Policy, Proxy, Stream};

use crate::runtime::SharedRuntime;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn dialer(network: Arc<dyn Network>) -> Result<Dial> {
    let runtime = SharedRuntime::get()?;
    Ok(Arc::new(move |host, port| {
        let (ours, theirs) = UnixStream::pair()?;
        theirs.set_nonblocking(true)?;
        let network = network.clone();
        let host = host.to_ascii_lowercase();
        let (sender, receiver) = mpsc::channel::<io::Result<()>>();
        runtime.handle.spawn(async move {
            let streams = async {
                let server = connect(&*network, &host, port).await?;
                Ok((server, tokio::net::UnixStream::from_std(theirs)?))
            };
            match streams.await {
                Ok((mut server, mut client)) => {
                    let _ = sender.send(Ok(()));
                    let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
                }
                Err(error) => drop(sender.send(Err(error))),
            }
        });
        receiver
            .recv_timeout(CONNECT_TIMEOUT)
            .unwrap_or(Err(ErrorKind::TimedOut.into()))?;
        Ok(ours)
    }))
}

/// Each connection passes through a proxy with `policy`.
pub(super) fn checked_dialer(policy: Policy, network: Option<Arc<dyn Network>>) -> Result<Dial> {
    let runtime = SharedRuntime::get()?;
    let policy = Arc::new(policy);
    Ok(Arc::new(move |host, port| {
        let (ours, theirs) = UnixStream::pair()?;
        theirs.set_nonblocking(true)?;
        let (sender, verdicts) = mpsc::channel();
        let mut proxy = Proxy::builder("build", policy.clone())
            .audit(move |event| _ = sender.send(verdict(event)));
        if let Some(network) = &network {
            proxy = proxy.network(network.clone());
        }
        let host = host.to_owned();
        runtime.handle.spawn(async move {
            let stream = tokio::net::UnixStream::from_std(theirs)?;
            io::Result::Ok(proxy.build().serve(&host, port, stream).await)
        });
        verdicts
            .recv_timeout(CONNECT_TIMEOUT)
            .unwrap_or(Err(ErrorKind::TimedOut.into()))?;
        Ok(ours)
    }))
}

fn verdict(event: &Event) -> io::Result<()> {
    let reason = event.reason.clone().unwrap_or_default();
    match event.kind {
        EventKind::Deny => Err(io::Error::new(
            ErrorKind::PermissionDenied,
            format!("denied: {reason}"),
        )),
        EventKind::Fail => Err(io::Error::other(reason)),
        _ => Ok(()),
    }
}

async fn connect(network: &dyn Network, host: &str, port: u16) -> io::Result<Box<dyn Stream>> {
    let addresses = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => vec![address],
        Err(_) => network.resolve(host).await?,
    };
    let mut last_error = io::Error::new(ErrorKind::NotFound, "the name has no address");
    for address in addresses {
        match network.dial(SocketAddr::new(address, port)).await {
            Ok(stream) => return Ok(stream),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}
