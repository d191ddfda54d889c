//! A proxy on a made-up network, in which every address leads to one listener on loopback.

mod tls;
mod web;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use spacelet_proxy::{CertificateAuthority, IoFuture, Network, Outcome, Policy, Proxy, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tracing::{Instrument, Span};

pub use self::tls::{Identity, client_hello};
pub use self::web::{RequestLog, request, text};

/// Public addresses, which are recorded and never dialled.
pub const PUBLIC_ADDRESS: &str = "11.0.0.1";
/// The address that the fake network reports as the host's own.
pub const HOST_ADDRESS: &str = "11.0.0.99";

#[derive(Default)]
pub struct Recorded {
    /// What every name resolves to.
    pub answers: Vec<IpAddr>,
    /// Addresses to which an attempt to connect hangs.
    pub black_holes: Vec<IpAddr>,
    /// Whether the listener is reached through the default dialer. That dialer is async, so under a
    /// paused clock it would time out.
    pub uses_default_dialer: bool,
    pub queries: Vec<String>,
    pub dials: Vec<String>,
    pub events: Vec<serde_json::Value>,
}

struct SystemNetwork;

impl Network for SystemNetwork {}

struct FakeNetwork {
    recorded: Arc<Mutex<Recorded>>,
    listener: SocketAddr,
}

impl Network for FakeNetwork {
    fn resolve<'a>(&'a self, name: &'a str) -> IoFuture<'a, Vec<IpAddr>> {
        let mut recorded = self.recorded.lock().unwrap();
        recorded.queries.push(name.to_owned());
        Box::pin(std::future::ready(Ok(recorded.answers.clone())))
    }

    fn dial(&self, address: SocketAddr) -> IoFuture<'_, Box<dyn Stream>> {
        let mut recorded = self.recorded.lock().unwrap();
        recorded.dials.push(address.to_string());
        if recorded.black_holes.contains(&address.ip()) {
            return Box::pin(std::future::pending());
        }
        if recorded.uses_default_dialer {
            return SystemNetwork.dial(self.listener);
        }
        // A blocking connect, so that a paused clock can't run ahead of it.
        let stream = std::net::TcpStream::connect(self.listener).unwrap();
        stream.set_nonblocking(true).unwrap();
        stream.set_nodelay(true).unwrap();
        Box::pin(async { Ok(Box::new(TcpStream::from_std(stream)?) as Box<dyn Stream>) })
    }

    fn own_addresses(&self) -> IoFuture<'_, Vec<IpAddr>> {
        Box::pin(async { Ok(vec![HOST_ADDRESS.parse().unwrap()]) })
    }
}

/// A proxy, its fake network, and the listener that stands for every server.
pub struct Fixture {
    pub proxy: Proxy,
    pub authority: CertificateAuthority,
    pub network: Arc<dyn Network>,
    /// The span in which `open` serves its connections.
    pub span: Span,
    recorded: Arc<Mutex<Recorded>>,
    listener: Arc<TcpListener>,
}

pub fn policy(toml: &str) -> Policy {
    Policy::from_toml(toml).unwrap()
}

impl Fixture {
    pub async fn new(toml: &str) -> Self {
        Self::with_policy(policy(toml)).await
    }

    pub async fn with_policy(policy: Policy) -> Self {
        let listener = Arc::new(TcpListener::bind("127.0.0.1:0").await.unwrap());
        let answers = vec![PUBLIC_ADDRESS.parse().unwrap()];
        let recorded = Arc::new(Mutex::new(Recorded {
            answers,
            ..Recorded::default()
        }));
        let network = Arc::new(FakeNetwork {
            recorded: recorded.clone(),
            listener: listener.local_addr().unwrap(),
        });
        let saved = CertificateAuthority::generate().unwrap().to_pem();
        let authority = CertificateAuthority::from_pem(&saved).unwrap();
        let log = recorded.clone();
        let proxy = Proxy::builder("box", policy)
            .network(network.clone())
            .authority(authority.clone())
            .audit(move |event| {
                log.lock()
                    .unwrap()
                    .events
                    .push(event.to_string().parse().unwrap())
            })
            .build();
        Self {
            proxy,
            authority,
            network,
            span: Span::none(),
            recorded,
            listener,
        }
    }

    pub fn recorded(&self) -> std::sync::MutexGuard<'_, Recorded> {
        self.recorded.lock().unwrap()
    }

    /// Sets the addresses to which every name resolves.
    pub fn resolve_to(&self, addresses: &[&str]) {
        self.recorded().answers = addresses.iter().map(|text| text.parse().unwrap()).collect();
    }

    /// The guest's end of a new connection.
    pub fn open(&self, host: &str, port: u16) -> (DuplexStream, JoinHandle<Outcome>) {
        let (guest, stream) = duplex(1 << 16);
        let proxy = self.proxy.clone();
        let host = host.to_owned();
        (
            guest,
            tokio::spawn(
                async move { proxy.serve(&host, port, stream).await }.instrument(self.span.clone()),
            ),
        )
    }

    /// Like `open`, but dropping the guest's end resets it.
    pub async fn open_over_tcp(&self, host: &str, port: u16) -> (TcpStream, JoinHandle<Outcome>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let guest = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        guest.set_zero_linger().unwrap();
        let stream = listener.accept().await.unwrap().0;
        let proxy = self.proxy.clone();
        let host = host.to_owned();
        (
            guest,
            tokio::spawn(async move { proxy.serve(&host, port, stream).await }),
        )
    }

    /// The server's end of the next connection.
    pub async fn accept(&self) -> TcpStream {
        self.listener.accept().await.unwrap().0
    }

    /// A connection that has carried a line each way.
    pub async fn established(
        &self,
        host: &str,
        port: u16,
    ) -> (DuplexStream, TcpStream, JoinHandle<Outcome>) {
        let (mut guest, outcome) = self.open(host, port);
        let mut server = self.accept().await;
        assert_relayed(&mut server, &mut guest, b"hello\n").await;
        assert_relayed(&mut guest, &mut server, b"hi\n").await;
        (guest, server, outcome)
    }

    /// Sends the bytes, half-closes, and reads all that comes back.
    pub async fn exchange(&self, host: &str, port: u16, bytes: impl AsRef<[u8]>) -> String {
        let (mut guest, _) = self.open(host, port);
        guest.write_all(bytes.as_ref()).await.unwrap();
        guest.shutdown().await.unwrap();
        read_all(&mut guest).await
    }

    pub async fn get(&self, host: &str, port: u16) -> String {
        self.exchange(
            host,
            port,
            format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n"),
        )
        .await
    }

    pub fn last_denial(&self) -> String {
        self.proxy.denials().last().expect("a denial").to_string()
    }
}

/// Reads up to the end or a reset.
pub async fn read_all(stream: &mut impl Stream) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes).await {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

pub async fn read_head(stream: &mut impl Stream) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(stream.read_u8().await.unwrap().into());
    }
    head
}

/// Asserts that exactly these bytes get from one end to the other.
pub async fn assert_relayed(from: &mut impl Stream, to: &mut impl Stream, bytes: &[u8]) {
    from.write_all(bytes).await.unwrap();
    from.flush().await.unwrap();
    let mut arrived = vec![0; bytes.len()];
    to.read_exact(&mut arrived).await.unwrap();
    assert_eq!(arrived, bytes);
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
