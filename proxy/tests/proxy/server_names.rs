//! TLS that is passed through, once its SNI agrees with the destination.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{advance, pause, resume};

use crate::support::{
    Fixture, Identity, PUBLIC_ADDRESS, assert_contains, assert_relayed, client_hello, read_all,
};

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
    let fixture = Fixture::new("allow = ['a.test']").await;
    let (mut guest, mut server) = tokio::join!(fixture.tls("a.test", &identity.pem, "h2"), async {
        identity
            .acceptor
            .accept(fixture.accept().await)
            .await
            .unwrap()
    });
    assert_relayed(&mut guest, &mut server, b"up").await;
    assert_relayed(&mut server, &mut guest, b"down").await;
}

#[tokio::test]
async fn a_denied_destination_gets_an_alert() {
    let fixture = Fixture::new("").await;
    assert_eq!(
        fixture
            .exchange("a.test", 443, client_hello("a.test"))
            .await,
        ACCESS_DENIED
    );
}

#[tokio::test]
async fn another_name_never_reaches_the_server() {
    let fixture = Fixture::new("allow = ['*.test:*', '11.0.0.1']").await;
    let other = client_hello("b.test");
    let after_alert = [&[21, 3, 3, 0, 2, 1, 90], &other[..]].concat();
    for (host, port) in [
        ("a.test", 443),
        ("a.test", 80),
        ("a.test", 8443),
        (PUBLIC_ADDRESS, 443),
    ] {
        for hello in [&other[..], &fragmented(&other), &after_alert, &other[..40]] {
            assert_eq!(fixture.exchange(host, port, hello).await, ACCESS_DENIED);
            assert_eq!(read_all(&mut fixture.accept().await).await, "");
        }
    }
    assert_contains(
        &fixture.proxy.denials()[0].reason,
        "server name is \"b.test\"",
    );
}

#[tokio::test]
async fn a_hello_can_arrive_in_pieces() {
    let fixture = Fixture::new("allow = ['a.test']").await;
    let hello = fragmented(&client_hello("A.Test"));
    let (mut guest, _) = fixture.open("a.test", 443);
    let mut server = fixture.accept().await;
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
    let fixture = Fixture::new("allow = ['a.test:8443']").await;
    let hello = client_hello("b.test");
    let request = b"GET / HTTP/1.1\r\nHost: b.test\r\n\r\n";
    for (bytes, split, may_arrive) in [
        (&hello[..], 0, ""),
        (&hello, 1, ""),
        (request, 0, ""),
        (request, 9, "GET / HTT"),
    ] {
        let (mut guest, _) = fixture.open("a.test", 8443);
        let mut server = fixture.accept().await;
        guest.write_all(&bytes[..split]).await.unwrap();
        assert_relayed(&mut server, &mut guest, b"!").await;
        pause();
        advance(Duration::from_secs(60)).await;
        resume();
        assert_relayed(&mut server, &mut guest, b"!").await;
        guest.write_all(&bytes[split..]).await.unwrap();
        assert!(may_arrive.starts_with(&read_all(&mut server).await));
    }
}

#[tokio::test]
async fn web_ports_need_a_server_name_unless_the_rule_is_raw() {
    let fixture = Fixture::new("allow = ['a.test:443,6379', '11.0.0.1', 'tcp://b.test:443']").await;
    let nameless = client_hello(PUBLIC_ADDRESS);
    assert_eq!(
        fixture.exchange("a.test", 443, &nameless).await,
        ACCESS_DENIED
    );
    assert_eq!(read_all(&mut fixture.accept().await).await, "");
    assert_contains(&fixture.last_denial(), "--allow tcp://a.test:443");
    for (host, port) in [("a.test", 6379), (PUBLIC_ADDRESS, 443), ("b.test", 443)] {
        let (mut guest, _) = fixture.open(host, port);
        assert_relayed(&mut guest, &mut fixture.accept().await, &nameless).await;
    }
}
