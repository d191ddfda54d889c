//! The network that checks a proxy's own lookups and connections.

use std::io::ErrorKind;

use spacelet_proxy::{GuardedNetwork, IoFuture, Network};

use crate::support::{Fixture, HOST_ADDRESS, PUBLIC_ADDRESS, policy};

async fn guarded(policies: &[&str]) -> (Fixture, GuardedNetwork) {
    let fixture = Fixture::new("").await;
    let policies = policies.iter().map(|toml| policy(toml).into()).collect();
    let network = GuardedNetwork::new(fixture.network.clone(), policies);
    (fixture, network)
}

async fn is_allowed<T>(request: IoFuture<'_, T>) -> bool {
    let outcome = request.await.map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(_) | Err(ErrorKind::PermissionDenied)));
    outcome.is_ok()
}

/// Asks for each of `servers`, and returns those that the recording network was told to dial.
async fn dialled(fixture: &Fixture, network: &GuardedNetwork, servers: &str) -> Vec<String> {
    for server in servers.split_whitespace() {
        is_allowed(network.dial(server.parse().unwrap())).await;
    }
    std::mem::take(&mut fixture.recorded().dials)
}

#[tokio::test]
async fn a_name_is_looked_up_only_if_some_port_of_it_is_allowed() {
    let (fixture, network) = guarded(&[
        "allow = ['*.a.test:20-22']\ndeny = ['x.a.test', 'y.a.test:20-21', 'z.a.test:20-22']",
        "allow = ['b.test', '10.0.0.1']",
    ])
    .await;
    let names = "w.a.test x.a.test y.a.test z.a.test a.test B.test. c.test 10.0.0.1 a..test";
    for name in names.split(' ') {
        is_allowed(network.resolve(name)).await;
    }
    assert_eq!(
        fixture.recorded().queries,
        ["w.a.test", "y.a.test", "b.test"]
    );
}

#[tokio::test]
async fn an_address_is_dialled_only_for_an_allowed_name_that_led_to_it() {
    let (fixture, network) = guarded(&["allow = ['a.test:443']\ndeny = ['11.0.0.3']"]).await;
    let servers = format!(
        "{PUBLIC_ADDRESS}:443 {PUBLIC_ADDRESS}:22 11.0.0.2:443 11.0.0.3:443 {HOST_ADDRESS}:443 10.0.0.1:443 \
         [::ffff:10.0.0.1]:443"
    );
    assert!(dialled(&fixture, &network, &servers).await.is_empty());
    fixture.resolve_to(&[PUBLIC_ADDRESS, "11.0.0.3", HOST_ADDRESS, "10.0.0.1"]);
    assert!(is_allowed(network.resolve("a.test")).await);
    let expected = [format!("{PUBLIC_ADDRESS}:443")];
    assert_eq!(dialled(&fixture, &network, &servers).await, expected);
}

#[tokio::test]
async fn a_private_address_needs_a_rule_or_an_allowed_name_that_is_mapped_to_it() {
    let (fixture, network) = guarded(&[
        "allow = ['*:*', '10.0.0.1:22']",
        "allow = ['a.test:23']\nhosts = { 'a.test' = '10.0.0.2', 'b.test' = '10.0.0.3' }",
    ])
    .await;
    let servers = format!(
        "{PUBLIC_ADDRESS}:9 {HOST_ADDRESS}:9 10.0.0.1:22 10.0.0.1:23 10.0.0.2:22 10.0.0.2:23 10.0.0.3:23"
    );
    let expected = [&format!("{PUBLIC_ADDRESS}:9"), "10.0.0.1:22", "10.0.0.2:23"];
    assert_eq!(dialled(&fixture, &network, &servers).await, expected);
}

#[tokio::test]
async fn with_an_upstream_proxy_nothing_else_is_dialled() {
    let (fixture, network) = guarded(&["allow = ['*']\nupstream.url = 'proxy.test:3128'"]).await;
    fixture.resolve_to(&["10.0.0.1"]);
    assert!(is_allowed(network.resolve("proxy.test")).await);
    let servers = format!("{PUBLIC_ADDRESS}:443 10.0.0.1:3128 10.0.0.1:443 10.0.0.2:3128");
    assert_eq!(
        dialled(&fixture, &network, &servers).await,
        ["10.0.0.1:3128"]
    );
}
