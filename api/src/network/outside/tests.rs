//! Both halves in one process, against servers on loopback.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;

use tokio::io::{AsyncReadExt, AsyncWriteExt, split};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::{join, test};

use super::*;
use crate::network::relay::Relays;
use crate::network::tunnel::{Side, Tunnel};

const ADDRESS: [u8; 4] = [192, 0, 2, 7];

/// Dials for real, but looks nothing up.
struct OneName;

impl Network for OneName {
    fn resolve<'a>(&'a self, name: &'a str) -> IoFuture<'a, Vec<IpAddr>> {
        let found = (name == "a.test").then(|| vec![ADDRESS.into()]);
        Box::pin(async { found.ok_or_else(|| io::Error::other("no such name")) })
    }
}

struct Pair {
    network: Outside,
    inner: Option<Tunnel>,
    _outer: Tunnel,
    _relays: Relays,
}

impl Pair {
    fn new() -> Self {
        Self::on(Arc::new(OneName))
    }

    fn on(network: Arc<dyn Network>) -> Self {
        let (near, far) = UnixStream::pair().unwrap();
        let relays = Relays::new().unwrap();
        let outer = Tunnel::start(far, Side::Outer, handler(network, relays.spawner()));
        let inner = Tunnel::start(near, Side::Inner, |_, _| {}).unwrap();
        Self {
            network: Outside(inner.opener()),
            inner: Some(inner),
            _outer: outer.unwrap(),
            _relays: relays,
        }
    }

    /// The proxy's end and the server's.
    async fn connection(&self) -> (Box<dyn Stream>, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = self.network.dial(listener.local_addr().unwrap()).await;
        (client.unwrap(), listener.accept().await.unwrap().0)
    }
}

async fn rest(mut stream: impl AsyncReadExt + Unpin) -> (Vec<u8>, Option<ErrorKind>) {
    let mut bytes = Vec::new();
    let error = stream.read_to_end(&mut bytes).await.err();
    (bytes, error.map(|error| error.kind()))
}

#[test]
async fn answers_and_errors_come_back_as_they_are() {
    let pair = Pair::new();
    let network = &pair.network;
    let found = network.resolve("a.test").await.unwrap();
    assert_eq!(found, [IpAddr::from(ADDRESS)]);
    let missing = network.resolve("b.test").await.unwrap_err();
    assert_eq!(missing.to_string(), "no such name");
    let own = network.own_addresses().await.unwrap();
    assert!(own.iter().any(IpAddr::is_loopback));

    let not_listening = TcpSocket::new_v4().unwrap();
    not_listening.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let refused = network.dial(not_listening.local_addr().unwrap()).await;
    assert_eq!(refused.err().unwrap().kind(), ErrorKind::ConnectionRefused);
}

#[test]
async fn the_outer_half_dials_only_what_the_policy_allows() {
    let allowed = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let other = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = allowed.local_addr().unwrap();
    let mut policy = Policy::default();
    policy.allow(&address.to_string()).unwrap();
    let pair = Pair::on(guarded(vec![policy.into()]));

    assert!(pair.network.dial(address).await.is_ok());
    let refused = pair.network.dial(other.local_addr().unwrap()).await;
    assert_eq!(refused.err().unwrap().to_string(), "no policy allows it");
    other.set_nonblocking(true).unwrap();
    assert_eq!(other.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
async fn many_streams_pass_exactly_beside_a_stalled_one() {
    let pair = Pair::new();
    let (_unread, mut flood) = pair.connection().await;
    let flooding = tokio::spawn(async move {
        for _ in 0..128 {
            flood.write_all(&vec![0; 1 << 20]).await.unwrap();
        }
    });
    let mut tasks = JoinSet::new();
    for seed in 0..100_u32 {
        let (client, mut server) = pair.connection().await;
        // It answers only after the client's half-close.
        tasks.spawn(async move {
            let (bytes, _) = rest(&mut server).await;
            server.write_all(&bytes).await.unwrap();
        });
        tasks.spawn(async move {
            let sent = Vec::from_iter((0..seed * 7919).map(|n| (n ^ (n >> 9) ^ seed) as u8));
            let (reader, mut writer) = split(client);
            let sending = async {
                writer.write_all(&sent).await.unwrap();
                writer.shutdown().await.unwrap();
            };
            let ((), echo) = join!(sending, rest(reader));
            assert!(echo == (sent, None));
        });
    }
    tasks.join_all().await;
    assert!(!flooding.is_finished());
}

#[test]
async fn a_server_that_half_closes_still_hears_the_client() {
    let pair = Pair::new();
    let (mut client, mut server) = pair.connection().await;
    server.shutdown().await.unwrap();
    assert_eq!(rest(&mut client).await, (Vec::new(), None));
    client.write_all(b"late").await.unwrap();
    client.shutdown().await.unwrap();
    drop(client);
    assert_eq!(rest(server).await, (b"late".into(), None));
}

#[test]
async fn a_reset_follows_the_bytes_before_it() {
    let pair = Pair::new();
    let (client, mut server) = pair.connection().await;
    server.write_all(b"goodbye").await.unwrap();
    server.reset(&ErrorKind::Other.into());
    let expected = (b"goodbye".into(), Some(ErrorKind::ConnectionReset));
    assert_eq!(rest(client).await, expected);
}

#[test]
async fn a_cut_connection_is_reset_at_the_server() {
    let pair = Pair::new();
    let (client, server) = pair.connection().await;
    drop(client);
    assert_eq!(rest(server).await.1, Some(ErrorKind::ConnectionReset));
}

#[test]
async fn the_last_bytes_outlive_the_inner_process() {
    let mut pair = Pair::new();
    let (mut client, server) = pair.connection().await;
    client.write_all(&[7; 200_000]).await.unwrap();
    client.shutdown().await.unwrap();
    drop((client, pair.inner.take()));
    assert!(rest(server).await == (vec![7; 200_000], None));
}
