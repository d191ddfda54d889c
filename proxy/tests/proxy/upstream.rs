//! Going out through another proxy, whose side the tests write and read directly.

use tokio::io::AsyncWriteExt;

use crate::support::{Fixture, assert_contains, assert_relayed, read_all, read_head};

const UPSTREAM_POLICY: &str =
    "allow = ['a.test:22,80']\n[upstream]\nurl = 'http://me:p%40ss@10.0.0.2:3128/'\n";
const CREDENTIALS: &str = "Basic bWU6cEBzcw==";

#[tokio::test]
async fn the_upstream_proxy_is_given_the_checked_address_or_else_the_name() {
    for (option, target, queries) in [
        ("", "11.0.0.1:22", 1),
        ("resolves_names = true", "a.test:22", 0),
    ] {
        let fixture = Fixture::new(&format!("{UPSTREAM_POLICY}{option}")).await;
        let (mut guest, _) = fixture.open("a.test", 22);
        let mut upstream = fixture.accept().await;
        assert_eq!(
            read_head(&mut upstream).await,
            format!(
                "CONNECT {target} HTTP/1.1\r\nHost: {target}\r\nProxy-Authorization: {CREDENTIALS}\r\n\r\n"
            )
        );
        upstream
            .write_all(b"HTTP/1.0 200 OK\r\nVia: x\r\n\r\ngreeting")
            .await
            .unwrap();
        upstream.shutdown().await.unwrap();
        assert_eq!(read_all(&mut guest).await, "greeting");
        assert_relayed(&mut guest, &mut upstream, b"reply\n").await;
        assert_eq!(fixture.recorded().dials, ["10.0.0.2:3128"]);
        assert_eq!(fixture.recorded().queries.len(), queries);
        assert!(!format!("{:?}", fixture.proxy.policy()).contains(CREDENTIALS));
    }
}

#[tokio::test]
async fn port_80_is_forwarded_by_name_and_takes_nothing_but_checked_http() {
    let fixture = Fixture::new(&format!("{UPSTREAM_POLICY}resolves_names = true")).await;
    let (mut guest, _) = fixture.open("a.test", 80);
    guest
        .write_all(b"GET /x?y HTTP/1.1\r\nHost: a.test:22\r\n\r\n")
        .await
        .unwrap();
    let head = read_head(&mut fixture.accept().await).await;
    assert!(
        head.starts_with("GET http://a.test/x?y HTTP/1.1\r\n"),
        "{head}"
    );
    assert_contains(&head, CREDENTIALS);
    for bytes in [
        b"CONNECT b.test:22 HTTP/1.1\r\n\r\n".to_vec(),
        b"\0\n".to_vec(),
        crate::support::client_hello("a.test"),
    ] {
        fixture.exchange("a.test", 80, bytes).await;
        assert_eq!(read_all(&mut fixture.accept().await).await, "");
    }
}

#[tokio::test]
async fn the_upstream_proxys_refusal_is_reported() {
    let fixture = Fixture::new(UPSTREAM_POLICY).await;
    let (reply, ()) = tokio::join!(fixture.get("a.test", 80), async {
        let mut upstream = fixture.accept().await;
        read_head(&mut upstream).await;
        upstream
            .write_all(b"HTTP/1.1 407 Who\r\n\r\n")
            .await
            .unwrap();
    });
    assert_contains(&reply, "the upstream proxy answered 407");
}

#[tokio::test]
async fn no_request_can_echo_the_upstream_proxys_credentials() {
    let fixture = Fixture::new(&format!("{UPSTREAM_POLICY}resolves_names = true")).await;
    let received = fixture.serve_web(None);
    for method in ["TRACE", "TRACK", "trace"] {
        let request = format!("{method} / HTTP/1.1\r\nHost: a.test\r\n\r\n");
        assert_contains(&fixture.exchange("a.test", 80, request).await, "403");
    }
    let disguised = "POST / HTTP/1.1\r\nHost: a.test\r\nX-HTTP-Method: TRACE\r\n\r\n";
    assert_contains(&fixture.exchange("a.test", 80, disguised).await, "403");
    assert!(received.lines().is_empty());
}
