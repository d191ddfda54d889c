//! The network that judges a proxy's own lookups and connections.

use std::io::ErrorKind;

use spacelet_proxy::{GuardedNetwork, IoFuture, Network};

use crate::support::{Bench, OWN, PUBLIC, policy};

async fn guarded(policies: &[&str]) -> (Bench, GuardedNetwork) {
    let bench = Bench::new("").await;
    let policies = policies.iter().map(|toml| policy(toml).into()).collect();
    let network = GuardedNetwork::new(bench.network.clone(), policies);
    (bench, network)
}

async fn is_allowed<T>(request: IoFuture<'_, T>) -> bool {
    let outcome = request.await.map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(_) | Err(ErrorKind::PermissionDenied)));
    outcome.is_ok()
}

/// Asks for each of `servers`, and returns those that the recording network was told to dial.
async fn dialled(bench: &Bench, network: &GuardedNetwork, servers: &str) -> Vec<String> {
    for server in servers.split_whitespace() {
        is_allowed(network.dial(server.parse().unwrap())).await;
    }
    std::mem::take(&mut bench.recorded().dials)
}

#[tokio::test]
async fn a_name_is_looked_up_only_if_some_port_of_it_is_allowed() {
    let (bench, network) = guarded(&[
        "allow = ['*.a.test:20-22']\ndeny = ['x.a.test', 'y.a.test:20-21', 'z.a.test:20-22']",
        "allow = ['b.test', '10.0.0.1']",
    ])
    .await;
    let names = "w.a.test x.a.test y.a.test z.a.test a.test B.test. c.test 10.0.0.1 a..test";
    for name in names.split(' ') {
        is_allowed(network.resolve(name)).await;
    }
    assert_eq!(bench.recorded().queries, ["w.a.test", "y.a.test", "b.test"]);
}

#[tokio::test]
async fn an_address_is_dialled_only_for_an_allowed_name_that_led_to_it() {
    let (bench, network) = guarded(&["allow = ['a.test:443']\ndeny = ['11.0.0.3']"]).await;
    let servers = format!(
        "{PUBLIC}:443 {PUBLIC}:22 11.0.0.2:443 11.0.0.3:443 {OWN}:443 10.0.0.1:443 \
         [::ffff:10.0.0.1]:443"
    );
    assert!(dialled(&bench, &network, &servers).await.is_empty());
    bench.answer(&[PUBLIC, "11.0.0.3", OWN, "10.0.0.1"]);
    assert!(is_allowed(network.resolve("a.test")).await);
    let expected = [format!("{PUBLIC}:443")];
    assert_eq!(dialled(&bench, &network, &servers).await, expected);
}

#[tokio::test]
async fn a_private_address_needs_a_rule_or_an_allowed_name_that_is_mapped_to_it() {
    let (bench, network) = guarded(&[
        "allow = ['*:*', '10.0.0.1:22']",
        "allow = ['a.test:23']\nhosts = { 'a.test' = '10.0.0.2', 'b.test' = '10.0.0.3' }",
    ])
    .await;
    let servers =
        format!("{PUBLIC}:9 {OWN}:9 10.0.0.1:22 10.0.0.1:23 10.0.0.2:22 10.0.0.2:23 10.0.0.3:23");
    let expected = [&format!("{PUBLIC}:9"), "10.0.0.1:22", "10.0.0.2:23"];
    assert_eq!(dialled(&bench, &network, &servers).await, expected);
}

#[tokio::test]
async fn with_an_upstream_proxy_nothing_else_is_dialled() {
    let (bench, network) = guarded(&["allow = ['*']\nupstream.url = 'proxy.test:3128'"]).await;
    bench.answer(&["10.0.0.1"]);
    assert!(is_allowed(network.resolve("proxy.test")).await);
    let servers = format!("{PUBLIC}:443 10.0.0.1:3128 10.0.0.1:443 10.0.0.2:3128");
    assert_eq!(dialled(&bench, &network, &servers).await, ["10.0.0.1:3128"]);
}
