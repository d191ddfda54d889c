//! Both ends of the link in one process, against servers on loopback.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use spacelet_emulator::encode_frame;
use spacelet_vmm::proxy::{IoFuture, Network, Policy, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, split};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::{join, test};

use super::*;
use crate::network::relay::Endpoint;

const ADDRESS: [u8; 4] = [192, 0, 2, 7];

/// Dials for real, but knows only the name `a.test`.
struct FakeResolver;

impl Network for FakeResolver {
    fn resolve<'a>(&'a self, name: &'a str) -> IoFuture<'a, Vec<IpAddr>> {
        let found = (name == "a.test").then(|| vec![ADDRESS.into()]);
        Box::pin(async { found.ok_or_else(|| io::Error::other("no such name")) })
    }
}

struct TestLink {
    network: Arc<dyn Network>,
    inner: Option<InnerLink>,
}

impl TestLink {
    fn new() -> Self {
        Self::with_network(Arc::new(FakeResolver))
    }

    fn with_network(network: Arc<dyn Network>) -> Self {
        let services = Services {
            cluster: None,
            network,
            settings: Mutex::new(Some(encode_frame(&7_u8).unwrap())),
            audit: None,
            mounts: Vec::new(),
            templates: Default::default(),
        };
        let (_, inner_end) = OuterLink::start(services).unwrap();
        let inner = InnerLink::start(inner_end, |(), _| {}).unwrap();
        Self {
            network: inner.network(),
            inner: Some(inner),
        }
    }

    /// The proxy's end and the server's.
    async fn connection(&self) -> (Box<dyn Stream>, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = self.network.dial(listener.local_addr().unwrap()).await;
        (client.unwrap(), listener.accept().await.unwrap().0)
    }
}

async fn read_rest(mut stream: impl AsyncReadExt + Unpin) -> (Vec<u8>, Option<ErrorKind>) {
    let mut bytes = Vec::new();
    let error = stream.read_to_end(&mut bytes).await.err();
    (bytes, error.map(|error| error.kind()))
}

#[test]
async fn answers_and_errors_come_back_as_they_are() {
    let link = TestLink::new();
    let network = &link.network;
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
async fn the_settings_are_handed_over_once() {
    let inner = TestLink::new().inner.unwrap();
    assert_eq!(inner.settings::<u8>().unwrap(), 7);
    let refused = inner.settings::<u8>().unwrap_err();
    assert_eq!(refused.to_string(), "the settings were sent already");
}

#[test]
async fn the_outer_half_dials_only_what_the_policy_allows() {
    let allowed = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let other = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = allowed.local_addr().unwrap();
    let mut policy = Policy::default();
    policy.allow(&address.to_string()).unwrap();
    let link = TestLink::with_network(guarded_network(vec![policy.into()]));

    assert!(link.network.dial(address).await.is_ok());
    let refused = link.network.dial(other.local_addr().unwrap()).await;
    assert_eq!(refused.err().unwrap().to_string(), "no policy allows it");
    other.set_nonblocking(true).unwrap();
    assert_eq!(other.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
async fn many_streams_pass_exactly_beside_a_stalled_one() {
    let link = TestLink::new();
    let (_unread, mut flood) = link.connection().await;
    let flooding = tokio::spawn(async move {
        for _ in 0..128 {
            flood.write_all(&vec![0; 1 << 20]).await.unwrap();
        }
    });
    let mut tasks = JoinSet::new();
    for seed in 0..100_u32 {
        let (client, mut server) = link.connection().await;
        // It answers only after the client's half-close.
        tasks.spawn(async move {
            let (bytes, _) = read_rest(&mut server).await;
            server.write_all(&bytes).await.unwrap();
        });
        tasks.spawn(async move {
            let sent = Vec::from_iter((0..seed * 7919).map(|n| (n ^ (n >> 9) ^ seed) as u8));
            let (reader, mut writer) = split(client);
            let sending = async {
                writer.write_all(&sent).await.unwrap();
                writer.shutdown().await.unwrap();
            };
            let ((), echo) = join!(sending, read_rest(reader));
            assert!(echo == (sent, None));
        });
    }
    tasks.join_all().await;
    assert!(!flooding.is_finished());
}

#[test]
async fn a_server_that_half_closes_still_hears_the_client() {
    let link = TestLink::new();
    let (mut client, mut server) = link.connection().await;
    server.shutdown().await.unwrap();
    assert_eq!(read_rest(&mut client).await, (Vec::new(), None));
    client.write_all(b"late").await.unwrap();
    client.shutdown().await.unwrap();
    drop(client);
    assert_eq!(read_rest(server).await, (b"late".into(), None));
}

#[test]
async fn a_reset_follows_the_bytes_before_it() {
    let link = TestLink::new();
    let (client, mut server) = link.connection().await;
    server.write_all(b"goodbye").await.unwrap();
    server.reset(&ErrorKind::Other.into());
    let expected = (b"goodbye".into(), Some(ErrorKind::ConnectionReset));
    assert_eq!(read_rest(client).await, expected);
}

#[test]
async fn a_cut_connection_is_reset_at_the_server() {
    let link = TestLink::new();
    let (client, server) = link.connection().await;
    drop(client);
    assert_eq!(read_rest(server).await.1, Some(ErrorKind::ConnectionReset));
}

#[test]
async fn the_last_bytes_outlive_the_inner_process() {
    let mut link = TestLink::new();
    let (mut client, server) = link.connection().await;
    client.write_all(&[7; 200_000]).await.unwrap();
    client.shutdown().await.unwrap();
    drop((client, link.inner.take()));
    assert!(read_rest(server).await == (vec![7; 200_000], None));
}
