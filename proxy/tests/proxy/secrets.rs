//! Where a secret goes, and where it must not.

use http_body_util::{BodyExt, Full};
use spacelet_proxy::{Policy, Secret};

use crate::inspection::HTTP_VERSIONS;
use crate::support::{Fixture, RequestLog, assert_contains, request, text};

const TOKEN: &str = "s3cr3t";

fn add_secret(fixture: &Fixture) {
    let mut policy = Policy::clone(&fixture.proxy.policy());
    policy
        .secret(
            "a.test",
            "Authorization",
            &Secret::new(TOKEN).with_prefix("Bearer "),
        )
        .unwrap();
    fixture.proxy.set_policy(policy);
}

async fn fixture() -> (Fixture, RequestLog) {
    let (fixture, received) =
        Fixture::with_https("allow = ['*.test']\n[[inspect]]\nhost = 'b.test'").await;
    add_secret(&fixture);
    (fixture, received)
}

#[tokio::test]
async fn a_secret_replaces_its_header_and_leaves_the_body_alone() {
    let (fixture, received) = fixture().await;
    for version in HTTP_VERSIONS {
        let headers = [("authorization", "one"), ("authorization", "two")];
        let post = request("POST", "https://a.test/", &headers)
            .map(|_| Full::from("Authorization: one").boxed());
        let response = fixture.client("a.test", version).await.send(post).await;
        assert_eq!(received.header("authorization"), ["Bearer s3cr3t"]);
        assert!(!format!("{:?}", response.headers()).contains(TOKEN));
        assert_eq!(text(response).await, "Authorization: one");
    }
    let events = serde_json::to_string(&fixture.recorded().events).unwrap();
    let policy = fixture.proxy.policy();
    let shown = format!(
        "{events} {policy:?} {:?} {:?}",
        policy.check("a.test"),
        Secret::new(TOKEN)
    );
    assert!(!shown.contains(TOKEN), "{shown}");
}

#[tokio::test]
async fn a_later_secret_does_not_replace_an_earlier_one() {
    let (fixture, received) = fixture().await;
    let mut policy = Policy::clone(&fixture.proxy.policy());
    policy
        .secret("a.test", "authorization", &Secret::new("other"))
        .unwrap();
    fixture.proxy.set_policy(policy);
    fixture
        .status("h2", request("GET", "https://a.test/", &[]))
        .await;
    assert_eq!(received.header("authorization"), ["Bearer s3cr3t"]);
}

#[tokio::test]
async fn a_redirect_is_not_followed_and_the_next_host_gets_no_secret() {
    let (fixture, received) = fixture().await;
    for version in HTTP_VERSIONS {
        assert_eq!(
            fixture
                .status(version, request("GET", "https://a.test/redirect", &[]))
                .await,
            302
        );
    }
    assert_eq!(fixture.recorded().queries, ["a.test"; 2]);
    fixture
        .client("b.test", "h2")
        .await
        .send(request("GET", "https://b.test/", &[]))
        .await;
    assert!(received.header("authorization").is_empty());
}

#[tokio::test]
async fn no_request_can_send_a_secret_elsewhere_or_have_it_echoed() {
    let (fixture, received) = fixture().await;
    for version in HTTP_VERSIONS {
        for (method, url, headers) in [
            ("GET", "https://b.test/", &[][..]),
            ("GET", "https://a.test/", &[("host", "b.test")]),
            ("TRACE", "https://a.test/", &[]),
            ("track", "https://a.test/", &[]),
            ("POST", "https://a.test/", &[("x-http-method", "TRACE")]),
        ] {
            assert_eq!(
                fixture.status(version, request(method, url, headers)).await,
                403
            );
        }
        let response = fixture
            .client("b.test", version)
            .await
            .send(request("GET", "https://a.test/", &[]))
            .await;
        assert_eq!(response.status(), 403);
    }
    assert!(received.lines().is_empty());
}

#[tokio::test]
async fn plain_http_gets_no_secret() {
    let fixture = Fixture::new("allow = ['a.test']").await;
    add_secret(&fixture);
    let received = fixture.serve_web(None);
    for port in [80, 443] {
        assert_contains(&fixture.get("a.test", port).await, "200 OK");
        assert!(received.header("authorization").is_empty());
    }
}

#[tokio::test]
async fn a_withdrawn_secret_is_gone_from_the_next_request() {
    let (fixture, received) = Fixture::with_https("allow = ['a.test']").await;
    let without = fixture.proxy.policy();
    let mut with = (*without).clone();
    with.secret("a.test", "Authorization", &Secret::new("token"))
        .unwrap();
    fixture.proxy.set_policy(with);
    let mut client = fixture.client("a.test", "h2").await;
    client.send(request("GET", "https://a.test/", &[])).await;
    assert_eq!(received.header("authorization"), ["token"]);
    fixture.proxy.set_policy(without);
    client.send(request("GET", "https://a.test/", &[])).await;
    assert!(received.header("authorization").is_empty());
}

#[tokio::test]
async fn a_file_names_its_secrets_and_roots() {
    let identity = crate::support::Identity::new(&["a.test"]);
    let folder = tempfile::tempdir().unwrap();
    let toml = "allow = ['a.test']\nroots = ['root.pem']\n\
        [[secret]]\nhost = 'a.test'\nfile = 'token'\nbasic_user = 'git'\n\
        [[secret]]\nhost = 'a.test'\nheader = 'X-Key'\nenv = 'PATH'\nprefix = 'key '";
    for (name, content) in [
        ("policy.toml", toml),
        ("token", "\u{feff}s3cr3t\r\n"),
        ("root.pem", &identity.pem),
    ] {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    let fixture =
        Fixture::with_policy(Policy::from_file(folder.path().join("policy.toml")).unwrap()).await;
    let received = fixture.serve_web(Some(identity.acceptor));
    fixture
        .status("h2", request("GET", "https://a.test/", &[]))
        .await;
    assert_eq!(received.header("authorization"), ["Basic Z2l0OnMzY3IzdA=="]);
    assert_eq!(
        received.header("x-key"),
        [format!("key {}", std::env::var("PATH").unwrap())]
    );
}

#[test]
fn errors_never_quote_a_secret() {
    let mut errors = vec![
        Policy::default()
            .secret("a.test", "X", &Secret::new("s3cr3t\nx"))
            .unwrap_err(),
    ];
    for toml in [
        "allow = ['https://me:s3cr3t@a.test/']",
        "allow = ['https://a.test/?key=s3cr3t']",
        "upstream = 'http://me:s3cr3t@a.test:1'",
        "[upstream]\nurl = 'socks5://me:s3cr3t@a.test:1'",
        "[upstream]\nurl = \"http://me:s3cr3t@a.test:1",
        "[[secret]]\nhost = 'a.test'\nvalue = 's3cr3t'",
        "[[secret]]\nhost = 'a.test'\nenv = 's3cr3t'",
        "secret = 's3cr3t'",
        "[limits]\nconnections = 'a, expected s3cr3t'",
        "[upstream]\nurl = 'a.test:1'\nresolves_names = 's3cr3t'",
        "[[secret]]\nhost = 'a.test'\nenv = 'PATH'\nheader = 'X-Key: s3cr3t'",
    ] {
        errors.push(Policy::from_toml(toml).unwrap_err());
    }
    for error in errors {
        assert!(!format!("{error} {error:?}").contains(TOKEN), "{error}");
    }
}

#[tokio::test]
async fn a_login_is_added_only_to_reads_that_have_none() {
    let (fixture, received) =
        Fixture::with_https("allow = ['*.test']\n[[inspect]]\nhost = 'b.test'").await;
    let mut policy = Policy::clone(&fixture.proxy.policy());
    for (url, value) in [
        ("https://a.test/one", "first"),
        ("https://a.test/two/", "second"),
    ] {
        policy.login(url, &Secret::new(value)).unwrap();
    }
    fixture.proxy.set_policy(policy);
    for (method, host, path, own, expected) in [
        ("GET", "a.test", "/two/x", None, Some("second")),
        ("HEAD", "a.test", "/files/a.whl", None, Some("first")),
        ("GET", "a.test", "/twofold", None, None),
        ("GET", "a.test", "/two/%2E./tokens", None, None),
        ("GET", "a.test", "/one", Some("own"), Some("own")),
        ("PUT", "a.test", "/one", None, None),
        ("GET", "b.test", "/one", None, None),
    ] {
        let headers = Vec::from_iter(own.map(|value| ("authorization", value)));
        let mut client = fixture.client(host, HTTP_VERSIONS[0]).await;
        client
            .send(request(method, &format!("https://{host}{path}"), &headers))
            .await;
        assert_eq!(
            received.header("authorization"),
            expected.as_slice(),
            "{method} {host}{path}"
        );
    }
}
