//! TLS that the proxy terminates.

use bytes::Bytes;
use http_body_util::BodyExt;
use http_body_util::channel::Channel;
use hyper::HeaderMap;
use spacelet_proxy::{CertificateAuthority, InspectOptions, Proxy, Stream};
use tokio::io::AsyncWriteExt;

use crate::support::{
    Fixture, Identity, PUBLIC_ADDRESS, assert_contains, assert_relayed, client_hello, policy,
    read_all, read_head, request, text,
};

pub const HTTP_VERSIONS: [&str; 2] = ["http/1.1", "h2"];
const INSPECT_ALL: &str = "allow = ['*']\n[[inspect]]\nhost = '*'\n";

#[tokio::test]
async fn bodies_stream_both_ways_at_once() {
    let (fixture, _) = Fixture::with_https(INSPECT_ALL).await;
    for version in HTTP_VERSIONS {
        let (mut upload, body) = Channel::new(1);
        let mut client = fixture.client("a.test", version).await;
        let mut echo = client
            .send(request("POST", "https://a.test/", &[]).map(|_| body.boxed()))
            .await;
        // Each piece comes back before the next is sent, so nothing can be waiting for the end.
        for round in 0..50 {
            let piece: Bytes = (0..40_000)
                .map(|index| (index % 251 + round) as u8)
                .collect();
            upload.send_data(piece.clone()).await.unwrap();
            let mut echoed = Vec::new();
            while echoed.len() < piece.len() {
                echoed.extend(echo.frame().await.unwrap().unwrap().into_data().unwrap());
            }
            assert_eq!(echoed, piece);
        }
        drop(upload);
        assert_eq!(text(echo).await, "");
    }
}

#[tokio::test]
async fn http2_carries_trailers_and_streams_side_by_side() {
    let (fixture, _) = Fixture::with_https(INSPECT_ALL).await;
    let mut client = fixture.client("a.test", "h2").await;
    let (mut upload, body) = Channel::new(1);
    let open = client
        .send(request("POST", "https://a.test/", &[]).map(|_| body.boxed()))
        .await;
    assert_eq!(
        client
            .send(request("GET", "https://b.test/", &[]))
            .await
            .status(),
        403
    );
    assert_eq!(
        client
            .send(request("GET", "https://a.test/", &[]))
            .await
            .status(),
        200
    );
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    upload.send_trailers(trailers.clone()).await.unwrap();
    drop(upload);
    assert_eq!(open.collect().await.unwrap().trailers(), Some(&trailers));
}

/// Both ends of an inspected HTTP/1 connection.
async fn both_ends() -> (Fixture, impl Stream, impl Stream) {
    let identity = Identity::new(&["a.test"]);
    let fixture = Fixture::trusting(INSPECT_ALL, &identity).await;
    let (guest, server) = tokio::join!(fixture.inspected_tls("a.test", "http/1.1"), async {
        identity
            .acceptor
            .accept(fixture.accept().await)
            .await
            .unwrap()
    });
    (fixture, guest, server)
}

#[tokio::test]
async fn a_websocket_passes_until_its_path_is_no_longer_allowed() {
    let (fixture, mut guest, mut server) = both_ends().await;
    let handshake =
        b"GET /chat HTTP/1.1\r\nHost: a.test\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n";
    assert_relayed(&mut guest, &mut server, handshake).await;
    let switch = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n\x81\x02hi";
    assert_relayed(&mut server, &mut guest, switch).await;
    assert_relayed(&mut guest, &mut server, b"\x81\x82\0\0\0\0yo").await;
    fixture.proxy.set_policy((*fixture.proxy.policy()).clone());
    assert_relayed(&mut server, &mut guest, b"\x81\x02ok").await;
    let mut narrower = (*fixture.proxy.policy()).clone();
    let elsewhere = InspectOptions::default().paths(["/other"]);
    narrower.inspect("a.test", elsewhere).unwrap();
    fixture.proxy.set_policy(narrower);
    assert!(tokio::io::AsyncReadExt::read_u8(&mut server).await.is_err());
}

#[tokio::test]
async fn a_body_may_end_without_close_notify() {
    let (_fixture, mut guest, mut server) = both_ends().await;
    assert_relayed(
        &mut guest,
        &mut server,
        b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n",
    )
    .await;
    server
        .write_all(b"HTTP/1.0 200 OK\r\n\r\nall of it")
        .await
        .unwrap();
    server.flush().await.unwrap();
    drop(server);
    read_head(&mut guest).await;
    assert_eq!(read_all(&mut guest).await, "all of it");
}

#[tokio::test]
async fn the_inner_host_must_agree() {
    let (fixture, received) = Fixture::with_https(INSPECT_ALL).await;
    for version in HTTP_VERSIONS {
        assert_eq!(
            fixture
                .status(version, request("GET", "https://b.test/", &[]))
                .await,
            403
        );
        assert_eq!(
            fixture
                .status(
                    version,
                    request("GET", "https://a.test/", &[("host", "b.test")])
                )
                .await,
            403
        );
    }
    assert!(received.lines().is_empty());
}

#[tokio::test]
async fn an_address_can_be_inspected() {
    let (fixture, _) = Fixture::with_https(INSPECT_ALL).await;
    let response = fixture
        .client(PUBLIC_ADDRESS, "h2")
        .await
        .send(request("GET", "https://11.0.0.1/", &[]))
        .await;
    assert_eq!(response.status(), 200);
}

#[tokio::test]
async fn methods_and_paths_are_limited_by_the_most_specific_entries() {
    let limits = "[[inspect]]\nhost = 'a.test'\nmethods = ['GET']\npaths = ['/read']\n\
        [[inspect]]\nhost = 'a.test'\nmethods = ['POST']\npaths = ['/write/']";
    let (fixture, received) = Fixture::with_https(&format!("{INSPECT_ALL}{limits}")).await;
    for version in HTTP_VERSIONS {
        for (method, path, expected) in [
            ("GET", "/read/x?to=../y", 200),
            ("POST", "/write/x", 200),
            ("POST", "/read", 403),
            ("get", "/read", 403),
            ("GET", "/reader", 403),
            ("GET", "/read/../admin", 403),
            ("GET", "/read/%2e%2e%2fadmin", 403),
        ] {
            let request = request(method, &format!("https://a.test{path}"), &[]);
            assert_eq!(
                fixture.status(version, request).await,
                expected,
                "{method} {path}"
            );
        }
        let disguised = request(
            "POST",
            "https://a.test/write/",
            &[("x-http-method-override", "DELETE")],
        );
        assert_eq!(fixture.status(version, disguised).await, 403);
    }
    assert_eq!(received.lines(), ["GET /read/x", "POST /write/x"].repeat(2));
    assert_contains(
        &fixture.get("a.test", 80).await,
        "outside the allowed methods and paths",
    );
}

#[tokio::test]
async fn a_server_that_cant_prove_its_name_gets_no_request() {
    let right_name = Identity::new(&["a.test"]);
    let wrong_name = Identity::new(&["b.test"]);
    for served in [&right_name, &wrong_name] {
        let fixture = Fixture::trusting(INSPECT_ALL, &wrong_name).await;
        let received = fixture.serve_web(Some(served.acceptor.clone()));
        let response = fixture
            .client("a.test", "http/1.1")
            .await
            .send(request("GET", "https://a.test/", &[]))
            .await;
        assert_eq!(response.status(), 403);
        assert_contains(&text(response).await, "certificate is not trusted");
        assert!(received.lines().is_empty());
    }
}

#[tokio::test]
async fn an_inspected_host_takes_no_other_protocol_even_under_a_raw_rule() {
    let fixture = Fixture::new("allow = ['tcp://a.test:9']\n[[inspect]]\nhost = 'a.test'").await;
    fixture.exchange("a.test", 9, "hello\n").await;
    assert_eq!(read_all(&mut fixture.accept().await).await, "");
    assert_contains(&fixture.last_denial(), "neither HTTP nor HTTPS");
}

#[test]
fn an_authority_loads_only_with_its_own_key_and_never_shows_it() {
    let one = CertificateAuthority::generate().unwrap();
    let other = CertificateAuthority::generate().unwrap();
    let loaded = CertificateAuthority::from_pem(&one.to_pem().replace('\n', "\r\n")).unwrap();
    assert_eq!(loaded.certificate_pem(), one.certificate_pem());
    assert!(!loaded.certificate_pem().contains("KEY"));
    assert_eq!(format!("{loaded:?}"), "CertificateAuthority { .. }");
    let mismatched = one
        .to_pem()
        .replace(one.certificate_pem(), other.certificate_pem());
    for pem in ["", one.certificate_pem(), &one.to_pem()[..700], &mismatched] {
        assert_contains(
            &CertificateAuthority::from_pem(pem).unwrap_err().to_string(),
            "delete it",
        );
    }
}

#[tokio::test]
async fn a_new_policy_ends_http2_on_both_sides() {
    let identity = Identity::new(&["a.test"]);
    let fixture = Fixture::trusting(INSPECT_ALL, &identity).await;
    let (_client, mut server) = tokio::join!(fixture.client("a.test", "h2"), async {
        identity
            .acceptor
            .accept(fixture.accept().await)
            .await
            .unwrap()
    });
    assert_eq!(read_head(&mut server).await, "PRI * HTTP/2.0\r\n\r\n");
    fixture.proxy.set_policy(policy(""));
    read_all(server.get_mut().0).await;
    assert_contains(&fixture.last_denial(), "no rule allows it");
}

#[tokio::test]
async fn without_an_authority_an_inspected_host_is_refused() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let toml = "allow = ['127.0.0.1:*']\n[[inspect]]\nhost = '*'";
    let proxy = Proxy::builder("box", policy(toml)).build();
    let (mut guest, stream) = tokio::io::duplex(4096);
    guest.write_all(&client_hello("127.0.0.1")).await.unwrap();
    guest.shutdown().await.unwrap();
    let _ = proxy.serve("127.0.0.1", port, stream).await;
    assert_eq!(read_all(&mut listener.accept().await.unwrap().0).await, "");
    assert_contains(&proxy.denials()[0].reason, "no certificate authority");
}

#[tokio::test]
async fn of_entries_for_one_host_the_one_with_fewer_ports_counts() {
    for (broad, narrow) in [
        ("a.test", "a.test:443"),
        ("a.test:80,443", "a.test:443,443,443"),
        ("*.test:443", "a.test"),
    ] {
        let toml = format!(
            "allow = ['*']\n[[inspect]]\nhost = '{broad}'\n[[inspect]]\nhost = '{narrow}'\nmethods = ['GET']"
        );
        let (fixture, _) = Fixture::with_https(&toml).await;
        for (method, expected) in [("GET", 200), ("POST", 403)] {
            let request = request(method, "https://a.test/", &[]);
            assert_eq!(fixture.status("h2", request).await, expected, "{narrow}");
        }
    }
}

#[tokio::test]
async fn withdrawing_a_root_cuts_inspected_connections_and_adding_one_does_not() {
    let (fixture, mut guest, mut server) = both_ends().await;
    let mut wider = (*fixture.proxy.policy()).clone();
    wider.trust(&Identity::new(&["b.test"]).pem).unwrap();
    fixture.proxy.set_policy(wider);
    assert_relayed(
        &mut guest,
        &mut server,
        b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n",
    )
    .await;
    fixture.proxy.set_policy(policy(INSPECT_ALL));
    assert!(tokio::io::AsyncReadExt::read_u8(&mut server).await.is_err());
    assert_contains(&fixture.last_denial(), "more strictly");
}
