//! Lets the blocking registry client connect through an embedder's [`Network`].

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use spacelet_error::Result;
use spacelet_proxy::{Network, Stream};

use crate::runtime::SharedRuntime;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

type Dial = Arc<dyn Fn(&str, u16) -> io::Result<UnixStream> + Send + Sync>;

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
