//! How connections end: nothing sent is lost, and nothing cut short looks complete.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;

use spacelet_proxy::{IoFuture, Network, Outcome, Proxy, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::task::yield_now;

use crate::support::{Fixture, Identity, assert_relayed, policy, read_head, request};

const POLICY: &str =
    "allow = ['a.test:9,80,443', 'tcp://b.test:9']\n[[inspect]]\nhost = 'a.test:443'";
const GET: &str = "GET / HTTP/1.1\r\nHost: a.test\r\n";

/// The guest's and the server's ends of a plain or an inspected HTTP/1 connection.
async fn http_ends(is_inspected: bool) -> (Box<dyn Stream>, Box<dyn Stream>) {
    let identity = Identity::new(&["a.test"]);
    let fixture = Fixture::trusting(POLICY, &identity).await;
    fixture.recorded().uses_default_dialer = true;
    if !is_inspected {
        return (
            Box::new(fixture.open("a.test", 80).0),
            Box::new(fixture.accept().await),
        );
    }
    let accepting = async {
        identity
            .acceptor
            .accept(fixture.accept().await)
            .await
            .unwrap()
    };
    let (guest, server) = tokio::join!(fixture.inspected_tls("a.test", "http/1.1"), accepting);
    (Box::new(guest), Box::new(server))
}

/// Counts the bytes up to the end, letting the proxy run ahead between small reads.
async fn read_slowly(stream: &mut impl Stream) -> usize {
    let mut total = 0;
    while let Ok(length @ 1..) = stream.read(&mut [0; 2048]).await {
        total += length;
        yield_now().await;
    }
    total
}

#[tokio::test]
async fn a_slow_reader_gets_all_of_a_response_whose_server_has_closed() {
    const LENGTH: usize = 1_000_000;
    let closing = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 1000000\r\n\r\n";
    let keep_alive = "HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n";
    let without_length = "HTTP/1.0 200 OK\r\n\r\n";
    let options = [
        "",
        "Connection: close\r\n",
        "Upgrade: websocket\r\nConnection: Upgrade\r\n",
    ];
    for is_inspected in [false, true] {
        for (option, head) in options.into_iter().flat_map(|option| {
            [
                (option, closing),
                (option, keep_alive),
                (option, without_length),
            ]
        }) {
            let (mut guest, mut server) = http_ends(is_inspected).await;
            assert_relayed(
                &mut guest,
                &mut server,
                format!("{GET}{option}\r\n").as_bytes(),
            )
            .await;
            tokio::spawn(async move {
                server.write_all(head.as_bytes()).await.unwrap();
                server.write_all(&vec![0; LENGTH]).await.unwrap();
                server.shutdown().await.unwrap();
            });
            read_head(&mut guest).await;
            assert_eq!(
                read_slowly(&mut guest).await,
                LENGTH,
                "{is_inspected} {option:?} {head:?}"
            );
        }
    }
}

/// The error, if any, that ends the stream.
async fn final_error(stream: &mut impl Stream) -> Option<ErrorKind> {
    let result = stream.read_to_end(&mut Vec::new()).await;
    result.err().map(|error| error.kind())
}

#[tokio::test]
async fn a_server_sees_a_reset_unless_the_guest_finished() {
    let whole_request = format!("{GET}\r\n");
    for (host, sent) in [
        ("a.test", ""),
        ("a.test", "word"),
        ("a.test", "line\n"),
        ("b.test", "raw"),
    ] {
        for cause in ["guest", "policy", "drop", "finished"] {
            let fixture = Fixture::new(POLICY).await;
            fixture.recorded().uses_default_dialer = true;
            let (mut guest, serving) = fixture.open_over_tcp(host, 9).await;
            let mut server = fixture.accept().await;
            assert_relayed(&mut server, &mut guest, b"hello\n").await;
            assert_relayed(&mut guest, &mut server, sent.as_bytes()).await;
            match cause {
                "guest" => drop(guest),
                "policy" => fixture.proxy.set_policy(policy("")),
                "drop" => serving.abort(),
                _ => guest.shutdown().await.unwrap(),
            }
            let expected = if cause == "finished" {
                None
            } else {
                Some(ErrorKind::ConnectionReset)
            };
            assert_eq!(final_error(&mut server).await, expected, "{sent:?} {cause}");
        }
    }
    for is_inspected in [false, true] {
        let (mut guest, mut server) = http_ends(is_inspected).await;
        assert_relayed(&mut guest, &mut server, whole_request.as_bytes()).await;
        assert_relayed(&mut server, &mut guest, b"HTTP/1.1 204 No Content\r\n\r\n").await;
        guest.shutdown().await.unwrap();
        assert_eq!(final_error(&mut server).await, None);
    }
}

#[tokio::test]
async fn a_finished_http2_connection_is_closed_rather_than_reset() {
    let identity = Identity::new(&["a.test"]);
    let fixture = Fixture::trusting(POLICY, &identity).await;
    fixture.recorded().uses_default_dialer = true;
    let guest = async {
        let mut client = fixture.client("a.test", "h2").await;
        client
            .send(request("GET", "https://a.test/", &[]))
            .await
            .status()
    };
    let server = async {
        let stream = identity
            .acceptor
            .accept(fixture.accept().await)
            .await
            .unwrap();
        let answer = |_| async { hyper::Response::builder().body(String::new()) };
        hyper::server::conn::http2::Builder::new(hyper_util::rt::TokioExecutor::new())
            .serve_connection(
                hyper_util::rt::TokioIo::new(stream),
                hyper::service::service_fn(answer),
            )
            .await
    };
    let (status, served) = tokio::join!(guest, server);
    assert_eq!(status, 200);
    served.unwrap();
}

#[tokio::test]
async fn a_request_that_the_guest_abandons_is_cancelled() {
    for answer_so_far in ["", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart"] {
        let fixture = Fixture::new(POLICY).await;
        fixture.recorded().uses_default_dialer = true;
        let (mut guest, outcome) = fixture.open_over_tcp("a.test", 80).await;
        let mut server = fixture.accept().await;
        assert_relayed(&mut guest, &mut server, format!("{GET}\r\n").as_bytes()).await;
        assert_relayed(&mut server, &mut guest, answer_so_far.as_bytes()).await;
        drop(guest);
        assert_eq!(outcome.await.unwrap(), Outcome::Reset);
        assert_eq!(
            final_error(&mut server).await,
            Some(ErrorKind::ConnectionReset)
        );
    }
}

#[tokio::test]
async fn what_a_guest_sends_while_it_waits_is_kept() {
    let (mut guest, mut server) = http_ends(false).await;
    let handshake = format!("{GET}Upgrade: websocket\r\nConnection: Upgrade\r\n\r\n");
    assert_relayed(&mut guest, &mut server, handshake.as_bytes()).await;
    let early: Vec<u8> = (0..10_000).map(|index| (index % 251) as u8).collect();
    guest.write_all(&early).await.unwrap();
    guest.shutdown().await.unwrap();
    let switch = b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n";
    assert_relayed(&mut server, &mut guest, switch).await;
    let mut arrived = Vec::new();
    server.read_to_end(&mut arrived).await.unwrap();
    assert_eq!(arrived, early);
}

/// Sends until the stream fails, and counts what comes back meanwhile.
async fn upload_without_end(guest: impl Stream) -> usize {
    let (mut reader, mut writer) = tokio::io::split(guest);
    let sending = async { while writer.write_all(&[0; 8192]).await.is_ok() {} };
    let mut reader = tokio::io::join(&mut reader, tokio::io::sink());
    tokio::join!(sending, read_slowly(&mut reader)).1
}

/// Connects to a server that sends these bytes and disconnects, so that writes to it fail before
/// all of the bytes are read.
struct DisconnectingNetwork(Vec<u8>);

impl Network for DisconnectingNetwork {
    fn dial(&self, _: SocketAddr) -> IoFuture<'_, Box<dyn Stream>> {
        let (proxy_end, mut server_end) = duplex(1 << 20);
        let answer = self.0.clone();
        tokio::spawn(async move {
            server_end.read_u8().await.unwrap();
            server_end.write_all(&answer).await.unwrap();
        });
        Box::pin(async { Ok(Box::new(proxy_end) as Box<dyn Stream>) })
    }
}

#[tokio::test]
async fn an_early_answer_arrives_although_the_upload_fails() {
    let mut answer = b"HTTP/1.1 413 Too Large\r\nContent-Length: 500000\r\n\r\n".to_vec();
    answer.resize(answer.len() + 500_000, 0);
    let put = "PUT / HTTP/1.1\r\nHost: 10.0.0.1\r\nContent-Length: 99999999999\r\n\r\n";
    for (rule, first_bytes) in [
        ("tcp://10.0.0.1:9", put),
        ("10.0.0.1:9", "line\n"),
        ("10.0.0.1:9", put),
    ] {
        let proxy = Proxy::builder("box", policy(&format!("allow = ['{rule}']")))
            .network(Arc::new(DisconnectingNetwork(answer.clone())))
            .build();
        let (mut guest, stream) = duplex(4096);
        guest.write_all(first_bytes.as_bytes()).await.unwrap();
        let (outcome, length) = tokio::join!(
            proxy.serve("10.0.0.1", 9, stream),
            upload_without_end(guest)
        );
        assert_eq!(length, answer.len(), "{rule} {first_bytes:?}");
        // HTTP's own framing shows that the answer is whole.
        let is_http = rule == "10.0.0.1:9" && first_bytes == put;
        assert_eq!(outcome == Outcome::Closed, is_http);
    }
}
