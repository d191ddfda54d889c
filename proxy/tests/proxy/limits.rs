//! Limits, on a paused clock and in-memory streams, where time is exact.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use spacelet_proxy::{IoFuture, Network, Outcome, Proxy, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::support::{assert_contains, assert_relayed, policy, read_head};

struct InMemoryNetwork(mpsc::UnboundedSender<DuplexStream>);

impl Network for InMemoryNetwork {
    fn dial(&self, _: SocketAddr) -> IoFuture<'_, Box<dyn Stream>> {
        let (proxy_end, server_end) = duplex(4096);
        self.0.send(server_end).unwrap();
        Box::pin(async { Ok(Box::new(proxy_end) as Box<dyn Stream>) })
    }
}

struct LimitedProxy {
    proxy: Proxy,
    servers: mpsc::UnboundedReceiver<DuplexStream>,
}

impl LimitedProxy {
    fn new(limits: &str) -> Self {
        let (sender, servers) = mpsc::unbounded_channel();
        let policy = policy(&format!("allow = ['10.0.0.1:9']\n[limits]\n{limits}"));
        Self {
            proxy: Proxy::builder("box", policy)
                .network(Arc::new(InMemoryNetwork(sender)))
                .build(),
            servers,
        }
    }

    async fn connect(&mut self) -> (DuplexStream, DuplexStream, JoinHandle<Outcome>) {
        let (guest, stream) = duplex(4096);
        let proxy = self.proxy.clone();
        let outcome = tokio::spawn(async move { proxy.serve("10.0.0.1", 9, stream).await });
        (guest, self.servers.recv().await.unwrap(), outcome)
    }
}

#[tokio::test(start_paused = true)]
async fn connections_past_the_limit_are_refused_until_one_ends() {
    let mut limited = LimitedProxy::new("connections = 2");
    let (_first_guest, _first_server, first_task) = limited.connect().await;
    let _second = limited.connect().await;
    assert_eq!(
        limited.proxy.serve("10.0.0.1", 9, duplex(1).0).await,
        Outcome::Reset
    );
    assert_contains(
        &limited.proxy.denials()[0].reason,
        "limit of 2 open connections",
    );
    assert!(limited.servers.is_empty());
    first_task.abort();
    assert!(first_task.await.is_err());
    let (mut guest, mut server, _) = limited.connect().await;
    assert_relayed(&mut server, &mut guest, b"in").await;
}

#[tokio::test(start_paused = true)]
async fn connections_past_the_rate_are_delayed() {
    let mut limited = LimitedProxy::new("connections_per_second = 10");
    let start = Instant::now();
    for count in 1..=40u128 {
        limited.connect().await;
        assert_eq!(start.elapsed().as_millis(), count.saturating_sub(10) * 100);
    }
}

#[tokio::test(start_paused = true)]
async fn bandwidth_is_shared_by_connections_and_directions() {
    let mut limited = LimitedProxy::new("bytes_per_second = 1000\nidle_seconds = 1");
    let (up_from, up_to, _) = limited.connect().await;
    let (down_to, down_from, _) = limited.connect().await;
    let send = |mut from: DuplexStream, mut to: DuplexStream| async move {
        let mut arrived = [1; 10_500];
        tokio::try_join!(from.write_all(&[0; 10_500]), to.read_exact(&mut arrived)).unwrap();
    };
    let start = Instant::now();
    tokio::join!(send(up_from, up_to), send(down_from, down_to));
    assert_eq!(start.elapsed().as_secs_f64().round(), 20.0);
}

#[tokio::test(start_paused = true)]
async fn only_an_idle_connection_is_reset() {
    let mut limited = LimitedProxy::new("idle_seconds = 10");
    let (mut guest, mut server, outcome) = limited.connect().await;
    for _ in 0..3 {
        sleep(Duration::from_secs(9)).await;
        assert_relayed(&mut server, &mut guest, b"tick").await;
    }
    let start = Instant::now();
    assert_eq!(outcome.await.unwrap(), Outcome::Reset);
    assert_eq!(start.elapsed().as_secs(), 10);
    assert_contains(&limited.proxy.denials()[0].reason, "idle");
}

/// How much a stream takes before it blocks for good, up to 16 MiB.
async fn capacity(stream: &mut DuplexStream) -> usize {
    let mut taken = 0;
    while taken < 16 << 20
        && let Ok(written) = timeout(Duration::from_secs(5), stream.write(&[0; 4096])).await
    {
        taken += written.unwrap();
    }
    taken
}

#[tokio::test(start_paused = true)]
async fn little_is_buffered_for_a_reader_that_stalls() {
    let mut limited = LimitedProxy::new("");
    let (mut guest, mut server, _) = limited.connect().await;
    assert!(capacity(&mut guest).await < 128 << 10);
    assert!(capacity(&mut server).await < 128 << 10);

    let (mut guest, mut server, _) = limited.connect().await;
    guest
        .write_all(b"PUT / HTTP/1.1\r\nHost: 10.0.0.1\r\nContent-Length: 99999999\r\n\r\n")
        .await
        .unwrap();
    read_head(&mut server).await;
    server
        .write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 99999999\r\n\r\n")
        .await
        .unwrap();
    assert!(capacity(&mut guest).await < 512 << 10);
    assert!(capacity(&mut server).await < 512 << 10);
}

#[tokio::test(start_paused = true)]
async fn a_delayed_connection_is_dialled_under_the_new_policy() {
    let mut limited = LimitedProxy::new("connections_per_second = 1");
    let rules = "allow = ['a.test:9']\n[limits]\nconnections_per_second = 1\n[hosts]\n'a.test' = '10.0.0.1'";
    let _first = limited.connect().await;
    limited.proxy.set_policy(policy(rules));
    let replacing = async {
        sleep(Duration::from_millis(500)).await;
        limited
            .proxy
            .set_policy(policy(&format!("deny = ['10.0.0.1']\n{rules}")));
    };
    let (outcome, ()) = tokio::join!(limited.proxy.serve("a.test", 9, duplex(1).0), replacing);
    assert_eq!(outcome, Outcome::Reset);
    assert!(limited.servers.is_empty());
}
