//! TLS that is passed through, once its SNI agrees with the destination.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{advance, pause, resume};

use crate::support::{Bench, Identity, PUBLIC, assert_has, client_hello, passes, read_all};

const ACCESS_DENIED: &str = "\x15\x03\x03\x00\x02\x02\x31";

/// The same ClientHello in records of 7 bytes.
fn fragmented(hello: &[u8]) -> Vec<u8> {
    hello[5..]
        .chunks(7)
        .flat_map(|part| [&[22, 3, 1, 0, part.len() as u8], part].concat())
        .collect()
}

#[tokio::test]
async fn tls_passes_from_end_to_end() {
    let identity = Identity::new(&["a.test"]);
    let bench = Bench::new("allow = ['a.test']").await;
    let (mut guest, mut server) = tokio::join!(bench.tls("a.test", &identity.pem, "h2"), async {
        identity
            .acceptor
            .accept(bench.accept().await)
            .await
            .unwrap()
    });
    passes(&mut guest, &mut server, b"up").await;
    passes(&mut server, &mut guest, b"down").await;
}

#[tokio::test]
async fn a_denied_destination_gets_an_alert() {
    let bench = Bench::new("").await;
    assert_eq!(
        bench.exchange("a.test", 443, client_hello("a.test")).await,
        ACCESS_DENIED
    );
}

#[tokio::test]
async fn another_name_never_reaches_the_server() {
    let bench = Bench::new("allow = ['*.test:*', '11.0.0.1']").await;
    let other = client_hello("b.test");
    let after_alert = [&[21, 3, 3, 0, 2, 1, 90], &other[..]].concat();
    for (host, port) in [
        ("a.test", 443),
        ("a.test", 80),
        ("a.test", 8443),
        (PUBLIC, 443),
    ] {
        for hello in [&other[..], &fragmented(&other), &after_alert, &other[..40]] {
            assert_eq!(bench.exchange(host, port, hello).await, ACCESS_DENIED);
            assert_eq!(read_all(&mut bench.accept().await).await, "");
        }
    }
    assert_has(
        &bench.proxy.denials()[0].reason,
        "server name is \"b.test\"",
    );
}

#[tokio::test]
async fn a_hello_can_arrive_in_pieces() {
    let bench = Bench::new("allow = ['a.test']").await;
    let hello = fragmented(&client_hello("A.Test"));
    let (mut guest, _) = bench.open("a.test", 443);
    let mut server = bench.accept().await;
    for byte in &hello {
        guest.write_u8(*byte).await.unwrap();
        tokio::task::yield_now().await;
    }
    let mut arrived = vec![0; hello.len()];
    server.read_exact(&mut arrived).await.unwrap();
    assert_eq!(arrived, hello);
}

#[tokio::test]
async fn waiting_is_no_way_around_the_checks() {
    let bench = Bench::new("allow = ['a.test:8443']").await;
    let hello = client_hello("b.test");
    let request = b"GET / HTTP/1.1\r\nHost: b.test\r\n\r\n";
    for (bytes, split, most) in [
        (&hello[..], 0, ""),
        (&hello, 1, ""),
        (request, 0, ""),
        (request, 9, "GET / HTT"),
    ] {
        let (mut guest, _) = bench.open("a.test", 8443);
        let mut server = bench.accept().await;
        guest.write_all(&bytes[..split]).await.unwrap();
        passes(&mut server, &mut guest, b"!").await;
        pause();
        advance(Duration::from_secs(60)).await;
        resume();
        passes(&mut server, &mut guest, b"!").await;
        guest.write_all(&bytes[split..]).await.unwrap();
        assert!(most.starts_with(&read_all(&mut server).await));
    }
}

#[tokio::test]
async fn web_ports_need_a_server_name_unless_the_rule_is_raw() {
    let bench = Bench::new("allow = ['a.test:443,6379', '11.0.0.1', 'tcp://b.test:443']").await;
    let nameless = client_hello(PUBLIC);
    assert_eq!(
        bench.exchange("a.test", 443, &nameless).await,
        ACCESS_DENIED
    );
    assert_eq!(read_all(&mut bench.accept().await).await, "");
    assert_has(&bench.last_denial(), "--allow tcp://a.test:443");
    for (host, port) in [("a.test", 6379), (PUBLIC, 443), ("b.test", 443)] {
        let (mut guest, _) = bench.open(host, port);
        passes(&mut guest, &mut bench.accept().await, &nameless).await;
    }
}
