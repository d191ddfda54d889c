//! Going out through another proxy, which the tests play by hand.

use tokio::io::AsyncWriteExt;

use crate::support::{Bench, assert_has, passes, read_all, read_head};

const THROUGH: &str =
    "allow = ['a.test:22,80']\n[upstream]\nurl = 'http://me:p%40ss@10.0.0.2:3128/'\n";
const CREDENTIALS: &str = "Basic bWU6cEBzcw==";

#[tokio::test]
async fn it_is_given_the_judged_address_or_else_the_name() {
    for (option, target, queries) in [
        ("", "11.0.0.1:22", 1),
        ("resolves_names = true", "a.test:22", 0),
    ] {
        let bench = Bench::new(&format!("{THROUGH}{option}")).await;
        let (mut guest, _) = bench.open("a.test", 22);
        let mut upstream = bench.accept().await;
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
        passes(&mut guest, &mut upstream, b"reply\n").await;
        assert_eq!(bench.recorded().dials, ["10.0.0.2:3128"]);
        assert_eq!(bench.recorded().queries.len(), queries);
        assert!(!format!("{:?}", bench.proxy.policy()).contains(CREDENTIALS));
    }
}

#[tokio::test]
async fn port_80_is_forwarded_by_name_and_takes_nothing_but_checked_http() {
    let bench = Bench::new(&format!("{THROUGH}resolves_names = true")).await;
    let (mut guest, _) = bench.open("a.test", 80);
    guest
        .write_all(b"GET /x?y HTTP/1.1\r\nHost: a.test:22\r\n\r\n")
        .await
        .unwrap();
    let head = read_head(&mut bench.accept().await).await;
    assert!(
        head.starts_with("GET http://a.test/x?y HTTP/1.1\r\n"),
        "{head}"
    );
    assert_has(&head, CREDENTIALS);
    for bytes in [
        b"CONNECT b.test:22 HTTP/1.1\r\n\r\n".to_vec(),
        b"\0\n".to_vec(),
        crate::support::client_hello("a.test"),
    ] {
        bench.exchange("a.test", 80, bytes).await;
        assert_eq!(read_all(&mut bench.accept().await).await, "");
    }
}

#[tokio::test]
async fn its_refusal_is_named() {
    let bench = Bench::new(THROUGH).await;
    let (reply, ()) = tokio::join!(bench.get("a.test", 80), async {
        let mut upstream = bench.accept().await;
        read_head(&mut upstream).await;
        upstream
            .write_all(b"HTTP/1.1 407 Who\r\n\r\n")
            .await
            .unwrap();
    });
    assert_has(&reply, "the upstream proxy answered 407");
}

#[tokio::test]
async fn no_request_can_echo_its_credentials() {
    let bench = Bench::new(&format!("{THROUGH}resolves_names = true")).await;
    let seen = bench.serve_web(None);
    for method in ["TRACE", "TRACK", "trace"] {
        let request = format!("{method} / HTTP/1.1\r\nHost: a.test\r\n\r\n");
        assert_has(&bench.exchange("a.test", 80, request).await, "403");
    }
    let disguised = "POST / HTTP/1.1\r\nHost: a.test\r\nX-HTTP-Method: TRACE\r\n\r\n";
    assert_has(&bench.exchange("a.test", 80, disguised).await, "403");
    assert!(seen.lines().is_empty());
}
