//! Where a secret goes, and where it must not.

use http_body_util::{BodyExt, Full};
use spacelet_proxy::{Policy, Secret};

use crate::inspection::VERSIONS;
use crate::support::{Bench, Seen, assert_has, request, text};

const TOKEN: &str = "s3cr3t";

fn add_secret(bench: &Bench) {
    let mut policy = Policy::clone(&bench.proxy.policy());
    policy
        .secret(
            "a.test",
            "Authorization",
            &Secret::new(TOKEN).with_prefix("Bearer "),
        )
        .unwrap();
    bench.proxy.set_policy(policy);
}

async fn bench() -> (Bench, Seen) {
    let (bench, seen) = Bench::with_https("allow = ['*.test']\n[[inspect]]\nhost = 'b.test'").await;
    add_secret(&bench);
    (bench, seen)
}

#[tokio::test]
async fn a_secret_replaces_its_header_and_leaves_the_body_alone() {
    let (bench, seen) = bench().await;
    for version in VERSIONS {
        let headers = [("authorization", "one"), ("authorization", "two")];
        let post = request("POST", "https://a.test/", &headers)
            .map(|_| Full::from("Authorization: one").boxed());
        let response = bench.client("a.test", version).await.send(post).await;
        assert_eq!(seen.header("authorization"), ["Bearer s3cr3t"]);
        assert!(!format!("{:?}", response.headers()).contains(TOKEN));
        assert_eq!(text(response).await, "Authorization: one");
    }
    let events = serde_json::to_string(&bench.recorded().events).unwrap();
    let policy = bench.proxy.policy();
    let shown = format!(
        "{events} {policy:?} {:?} {:?}",
        policy.check("a.test"),
        Secret::new(TOKEN)
    );
    assert!(!shown.contains(TOKEN), "{shown}");
}

#[tokio::test]
async fn a_later_secret_does_not_replace_an_earlier_one() {
    let (bench, seen) = bench().await;
    let mut policy = Policy::clone(&bench.proxy.policy());
    policy
        .secret("a.test", "authorization", &Secret::new("other"))
        .unwrap();
    bench.proxy.set_policy(policy);
    bench
        .status("h2", request("GET", "https://a.test/", &[]))
        .await;
    assert_eq!(seen.header("authorization"), ["Bearer s3cr3t"]);
}

#[tokio::test]
async fn a_redirect_is_not_followed_and_the_next_host_gets_no_secret() {
    let (bench, seen) = bench().await;
    for version in VERSIONS {
        assert_eq!(
            bench
                .status(version, request("GET", "https://a.test/redirect", &[]))
                .await,
            302
        );
    }
    assert_eq!(bench.recorded().queries, ["a.test"; 2]);
    bench
        .client("b.test", "h2")
        .await
        .send(request("GET", "https://b.test/", &[]))
        .await;
    assert!(seen.header("authorization").is_empty());
}

#[tokio::test]
async fn no_request_can_send_it_elsewhere_or_have_it_echoed() {
    let (bench, seen) = bench().await;
    for version in VERSIONS {
        for (method, url, headers) in [
            ("GET", "https://b.test/", &[][..]),
            ("GET", "https://a.test/", &[("host", "b.test")]),
            ("TRACE", "https://a.test/", &[]),
            ("track", "https://a.test/", &[]),
            ("POST", "https://a.test/", &[("x-http-method", "TRACE")]),
        ] {
            assert_eq!(
                bench.status(version, request(method, url, headers)).await,
                403
            );
        }
        let response = bench
            .client("b.test", version)
            .await
            .send(request("GET", "https://a.test/", &[]))
            .await;
        assert_eq!(response.status(), 403);
    }
    assert!(seen.lines().is_empty());
}

#[tokio::test]
async fn plain_http_gets_no_secret() {
    let bench = Bench::new("allow = ['a.test']").await;
    add_secret(&bench);
    let seen = bench.serve_web(None);
    for port in [80, 443] {
        assert_has(&bench.get("a.test", port).await, "200 OK");
        assert!(seen.header("authorization").is_empty());
    }
}

#[tokio::test]
async fn a_withdrawn_secret_is_gone_from_the_next_request() {
    let (bench, seen) = Bench::with_https("allow = ['a.test']").await;
    let without = bench.proxy.policy();
    let mut with = (*without).clone();
    with.secret("a.test", "Authorization", &Secret::new("token"))
        .unwrap();
    bench.proxy.set_policy(with);
    let mut client = bench.client("a.test", "h2").await;
    client.send(request("GET", "https://a.test/", &[])).await;
    assert_eq!(seen.header("authorization"), ["token"]);
    bench.proxy.set_policy(without);
    client.send(request("GET", "https://a.test/", &[])).await;
    assert!(seen.header("authorization").is_empty());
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
    let bench =
        Bench::with_policy(Policy::from_file(folder.path().join("policy.toml")).unwrap()).await;
    let seen = bench.serve_web(Some(identity.acceptor));
    bench
        .status("h2", request("GET", "https://a.test/", &[]))
        .await;
    assert_eq!(seen.header("authorization"), ["Basic Z2l0OnMzY3IzdA=="]);
    assert_eq!(
        seen.header("x-key"),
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
        "[[secret]]\nhost = 'a.test'\nenv = 'PATH'\nheader = 'X-Key: s3cr3t'",
    ] {
        errors.push(Policy::from_toml(toml).unwrap_err());
    }
    for error in errors {
        assert!(!format!("{error} {error:?}").contains(TOKEN), "{error}");
    }
}
