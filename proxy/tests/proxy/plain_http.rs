//! HTTP without TLS, where every request is checked.

use spacelet_proxy::Outcome;
use tokio::io::AsyncWriteExt;

use crate::support::{Fixture, assert_contains, assert_relayed, read_all, read_head};

const GET: &[u8] = b"GET /one HTTP/1.1\r\nHost: a.test\r\nX-MiXed: 1\r\n\r\n";
const OK: &[u8] = b"HTTP/1.1 200 Fine\r\nContent-Length: 2\r\nX-MiXed: 2\r\n\r\nok";

async fn fixture() -> Fixture {
    Fixture::new("allow = ['a.test:80,8080']").await
}

#[tokio::test]
async fn a_denial_is_a_403_with_the_reason_and_the_flag() {
    let reply = fixture().await.get("b.test", 8080).await;
    assert!(reply.starts_with("HTTP/1.1 403 Forbidden\r\n"));
    assert!(reply.ends_with("\r\n\r\nSpacelet denied b.test:8080: no rule allows it; to allow it, add --allow b.test:8080\n"));
}

#[tokio::test]
async fn messages_pass_unchanged_and_the_servers_close_reaches_the_client() {
    let fixture = fixture().await;
    let (mut guest, outcome) = fixture.open("a.test", 80);
    let mut server = fixture.accept().await;
    for _ in 0..2 {
        assert_relayed(&mut guest, &mut server, GET).await;
        assert_relayed(&mut server, &mut guest, OK).await;
    }
    drop(server);
    assert_eq!(read_all(&mut guest).await, "");
    drop(guest);
    assert_eq!(outcome.await.unwrap(), Outcome::Closed);
}

#[tokio::test]
async fn every_request_on_a_connection_must_name_the_destination() {
    let fixture = fixture().await;
    let received = fixture.serve_web(None);
    for second in [
        "GET /two HTTP/1.1\r\nHost: b.test",
        "GET /two HTTP/1.1\r\nHost: a.test\r\nHost: b.test",
        "GET /two HTTP/1.1\r\nHost: a.test:80@b.test",
        "GET /two HTTP/1.1",
        "GET http://b.test/two HTTP/1.1\r\nHost: a.test",
        "GET http://a.test/two HTTP/1.1\r\nHost: b.test",
        "GET http://a.test@b.test/two HTTP/1.1\r\nHost: a.test",
        "CONNECT b.test:443 HTTP/1.1\r\nHost: a.test",
        "CONNECT a.test:22 HTTP/1.1\r\nHost: a.test",
    ] {
        for port in [80, 8080] {
            let reply = fixture
                .exchange(
                    "a.test",
                    port,
                    [GET, second.as_bytes(), b"\r\n\r\n"].concat(),
                )
                .await;
            assert!(reply.starts_with("HTTP/1.1 200 OK"), "{second}: {reply}");
            assert_contains(&reply, "403 Forbidden");
        }
    }
    assert_eq!(received.lines(), ["GET /one"; 18]);
}

#[tokio::test]
async fn what_only_a_lenient_server_would_take_never_reaches_it() {
    let fixture = fixture().await;
    for (port, start) in [
        (8080, "\r\n\r\nGET / HTTP/1.1\r\n"),
        (8080, "get\t/\thttp/1.1\r\n"),
        (8080, "GET / HTTP/1.1\r\nHost: a.test\r\nX: 1\r\n "),
        (8080, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
        (80, "GET http://b.test/\r\n"),
        (80, "\0GET / HTTP/1.1\r\n"),
    ] {
        fixture
            .exchange("a.test", port, format!("{start}Host: b.test\r\n\r\n"))
            .await;
        assert_eq!(read_all(&mut fixture.accept().await).await, "", "{start:?}");
        assert_eq!(fixture.proxy.take_denials().len(), 1, "{start:?}");
    }
}

#[tokio::test]
async fn the_server_can_read_a_request_in_only_one_way() {
    let fixture = fixture().await;
    for (sent, expected) in [
        (
            "GET http://a.test?q HTTP/1.1\r\n",
            "GET /?q HTTP/1.1\r\nhost: a.test\r\n",
        ),
        (
            "GET / HTTP/1.0\r\n",
            "GET / HTTP/1.0\r\nhost: a.test:80\r\n",
        ),
        (
            "GET / HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade, Host\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n",
            "GET / HTTP/1.1\r\nHost: a.test\r\n",
        ),
        (
            "PUT / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n",
            "PUT / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n",
        ),
    ] {
        let (mut guest, _) = fixture.open("a.test", 80);
        guest
            .write_all(format!("{sent}\r\n").as_bytes())
            .await
            .unwrap();
        assert_eq!(
            read_head(&mut fixture.accept().await).await,
            format!("{expected}\r\n")
        );
    }
}

#[tokio::test]
async fn a_declined_upgrade_opens_no_tunnel() {
    let fixture = fixture().await;
    let received = fixture.serve_web(None);
    let requests = "GET /one HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n\
        GET /two HTTP/1.1\r\nHost: b.test\r\n\r\n";
    assert_contains(
        &fixture.exchange("a.test", 80, requests).await,
        "403 Forbidden",
    );
    assert_eq!(received.lines(), ["GET /one"]);
}

#[tokio::test]
async fn a_server_can_switch_only_to_a_websocket_that_was_asked_for() {
    let fixture = fixture().await;
    let (mut guest, _) = fixture.open("a.test", 80);
    let mut server = fixture.accept().await;
    assert_relayed(&mut guest, &mut server, GET).await;
    server
        .write_all(b"HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n")
        .await
        .unwrap();
    assert_contains(&read_all(&mut guest).await, "403 Forbidden");
}

#[tokio::test]
async fn a_truncated_response_ends_in_a_reset() {
    let fixture = fixture().await;
    let (mut guest, outcome) = fixture.open("a.test", 80);
    let mut server = fixture.accept().await;
    assert_relayed(&mut guest, &mut server, GET).await;
    assert_relayed(&mut server, &mut guest, &OK[..OK.len() - 1]).await;
    drop(server);
    assert_eq!(outcome.await.unwrap(), Outcome::Reset);
}

#[tokio::test]
async fn an_override_header_is_refused_in_any_spelling() {
    let fixture =
        Fixture::new("allow = ['a.test']\n[[inspect]]\nhost = 'a.test'\nmethods = ['GET']").await;
    let received = fixture.serve_web(None);
    for name in ["X_HTTP_Method_Override", "x-original_url", "X.Rewrite.URL"] {
        let request = format!("GET / HTTP/1.1\r\nHost: a.test\r\n{name}: x\r\n\r\n");
        assert_contains(
            &fixture.exchange("a.test", 80, request).await,
            "would override",
        );
    }
    assert!(received.lines().is_empty());
}
