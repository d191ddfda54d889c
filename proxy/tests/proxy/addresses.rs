//! Which names are looked up, and which addresses are dialled.

use spacelet_proxy::{Policy, Proxy};
use tokio::io::duplex;
use tokio::net::TcpListener;

use crate::support::{
    Fixture, HOST_ADDRESS, PUBLIC_ADDRESS, assert_contains, assert_relayed, policy,
};

#[tokio::test]
async fn no_policy_and_an_empty_policy_deny() {
    for policy in [Policy::default(), policy(""), policy("allow = []")] {
        let fixture = Fixture::with_policy(policy).await;
        assert_contains(&fixture.get("a.test", 80).await, "403 Forbidden");
        assert_contains(&fixture.get(PUBLIC_ADDRESS, 80).await, "403 Forbidden");
        assert!(fixture.recorded().dials.is_empty());
    }
}

#[tokio::test]
async fn a_denied_name_causes_no_query() {
    let fixture = Fixture::new("allow = ['*.a.test', '11.0.0.0/8']\ndeny = ['x.a.test']").await;
    for (host, port) in [
        ("data.b.test", 80),
        ("a.test", 80),
        ("nota.test", 80),
        ("X.a.test.", 80),
        ("y.a.test", 81),
        ("y.a.test", 0),
        ("b.test\0.a.test", 80),
        ("184549377", 80),
    ] {
        assert_contains(&fixture.get(host, port).await, "403 Forbidden");
    }
    assert!(fixture.recorded().queries.is_empty());
    assert!(fixture.recorded().dials.is_empty());
}

#[tokio::test]
async fn an_allowed_name_that_resolves_to_a_non_public_address_is_refused() {
    let fixture = Fixture::new("allow = ['*', '0.0.0.0/0', '::/0', '10.0.0.1:22']").await;
    let wrapped = [
        "::ffff:10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
        "64:ff9b::b00:63",
    ];
    let plain = [
        "10.0.0.1",
        "127.0.0.1",
        "169.254.169.254",
        "100.64.0.1",
        "::1",
        "fd00::1",
        HOST_ADDRESS,
    ];
    for address in plain.into_iter().chain(wrapped) {
        fixture.resolve_to(&[address]);
        let reply = fixture.get("a.test", 80).await;
        assert_contains(&reply, "which no rule names");
        assert!(!reply.contains(address), "{reply}");
        assert_contains(&fixture.get(address, 80).await, "which no rule names");
    }
    assert!(fixture.recorded().dials.is_empty());
    assert_eq!(
        fixture.proxy.denials()[0].flag.as_deref(),
        Some("--allow 10.0.0.1")
    );
}

#[tokio::test]
async fn every_resolved_address_is_checked_and_only_one_that_passes_is_dialled() {
    let fixture = Fixture::new("allow = ['a.test']\ndeny = ['12.0.0.0/8']").await;
    fixture.resolve_to(&[
        "127.0.0.1",
        "12.0.0.1",
        "64:ff9b::c00:1",
        "2600::1",
        "10.0.0.1",
    ]);
    fixture.established("A.test.", 443).await;
    assert_eq!(fixture.recorded().queries, ["a.test"]);
    assert_eq!(fixture.recorded().dials, ["[2600::1]:443"]);
}

#[tokio::test]
async fn a_rule_or_a_mapping_opens_a_private_address() {
    let fixture =
        Fixture::new("allow = ['*.test', '10.0.0.0/8']\n[hosts]\ndb.test = '192.168.0.5'").await;
    fixture.resolve_to(&["10.0.0.1"]);
    fixture.established("a.test", 443).await;
    fixture.established("db.test", 443).await;
    assert_eq!(fixture.recorded().queries, ["a.test"]);
    assert_eq!(
        fixture.recorded().dials,
        ["10.0.0.1:443", "192.168.0.5:443"]
    );

    fixture.resolve_to(&["192.168.0.5"]);
    assert_contains(&fixture.get("b.test", 80).await, "403 Forbidden");
    assert_contains(&fixture.get("192.168.0.5", 80).await, "403 Forbidden");
}

#[tokio::test]
async fn a_dead_address_does_not_hold_up_the_next() {
    let fixture = Fixture::new("allow = ['a.test']").await;
    fixture.resolve_to(&["2600::1", "2600::2", PUBLIC_ADDRESS]);
    fixture.recorded().black_holes = vec!["2600::1".parse().unwrap(), "2600::2".parse().unwrap()];
    fixture.established("a.test", 443).await;
    assert_eq!(
        fixture.recorded().dials[..2],
        ["[2600::1]:443", "11.0.0.1:443"]
    );
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_listed_but_not_called_a_denial() {
    let fixture = Fixture::new("allow = ['a.test']").await;
    fixture.recorded().black_holes = vec![PUBLIC_ADDRESS.parse().unwrap()];
    let reply = fixture.get("a.test", 80).await;
    assert_contains(&reply, "502 Bad Gateway");
    assert_contains(
        &reply,
        "could not reach a.test:80: can't connect: timed out",
    );
    fixture.resolve_to(&[]);
    assert_contains(&fixture.get("a.test", 80).await, "has no address");
    let lines: Vec<_> = fixture
        .proxy
        .denials()
        .iter()
        .map(ToString::to_string)
        .collect();
    assert_eq!(
        lines,
        [
            "could not reach a.test:80: can't connect: timed out",
            "could not reach a.test:80: the name has no address"
        ]
    );
    assert_eq!(
        serde_json::json!(fixture.proxy.denials())[0]["unreachable"],
        true
    );
}

#[tokio::test]
async fn the_system_network_reaches_loopback_once_a_rule_names_it() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let proxy = Proxy::builder(
        "box",
        policy(&format!("allow = ['localhost:{port}', '127.0.0.1:{port}']")),
    )
    .build();
    let (mut guest, stream) = duplex(64);
    tokio::spawn(async move { proxy.serve("localhost", port, stream).await });
    assert_relayed(
        &mut listener.accept().await.unwrap().0,
        &mut guest,
        b"hello",
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_connection_under_way_tries_no_address_that_a_new_policy_denies() {
    let fixture = Fixture::new("allow = ['a.test:9']").await;
    fixture.resolve_to(&[PUBLIC_ADDRESS, "11.0.0.2"]);
    fixture.recorded().black_holes = vec![PUBLIC_ADDRESS.parse().unwrap()];
    let (_guest, outcome) = fixture.open("a.test", 9);
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    fixture.proxy.set_policy(crate::support::policy(""));
    assert_eq!(outcome.await.unwrap(), spacelet_proxy::Outcome::Reset);
    assert_eq!(fixture.recorded().dials, ["11.0.0.1:9"]);
}
