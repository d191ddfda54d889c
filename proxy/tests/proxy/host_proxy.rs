//! The proxy that `HTTPS_PROXY` names.

use serde_json::json;
use spacelet_proxy::PolicyInputs;

use crate::support::{Fixture, assert_contains, policy, read_head};

async fn fixture(url: &str) -> Fixture {
    let variables =
        json!({"https_proxy": "", "HTTPS_PROXY": url, "no_proxy": "localhost, .inside.test"});
    let inputs =
        json!({"files": {}, "secret_files": [], "variables": variables, "system_roots": []});
    let mut inputs: PolicyInputs = serde_json::from_value(inputs).unwrap();
    let mut policy = policy("allow = ['*:22,80', 'named.test:22', '10.0.0.7:22']");
    policy.use_host_proxy(&mut inputs);
    Fixture::with_policy(policy).await
}

#[tokio::test]
async fn it_is_given_a_name_only_if_a_rule_names_that() {
    for (host, target) in [
        ("named.test", "named.test:22"),
        ("other.test", "11.0.0.1:22"),
    ] {
        let fixture = fixture("http://10.0.0.2:3128").await;
        let _guest = fixture.open(host, 22);
        assert_contains(
            &read_head(&mut fixture.accept().await).await,
            &format!("CONNECT {target} "),
        );
        assert_eq!(fixture.recorded().dials, ["10.0.0.2:3128"]);
    }
}

#[tokio::test]
async fn exceptions_and_private_addresses_are_dialled_directly() {
    for (host, dialled) in [
        ("inside.test", "11.0.0.1:22"),
        ("a.inside.test", "11.0.0.1:22"),
        ("10.0.0.7", "10.0.0.7:22"),
    ] {
        let fixture = fixture("10.0.0.2").await;
        let _connection = fixture.established(host, 22).await;
        assert_eq!(fixture.recorded().dials, [dialled]);
        assert_eq!(fixture.proxy.take_reached(), [format!("{host}:22")]);
    }
}

#[tokio::test]
async fn it_opens_no_way_to_a_private_address() {
    let fixture = fixture("http://10.0.0.2:3128").await;
    fixture.resolve_to(&["10.0.0.9"]);
    assert_contains(&fixture.get("other.test", 80).await, "403");
    assert!(fixture.recorded().dials.is_empty() && fixture.proxy.take_reached().is_empty());
}

#[tokio::test]
async fn an_unusable_url_is_named_and_never_bypassed() {
    let fixture = fixture("socks5://10.0.0.2:1080").await;
    assert_contains(
        &fixture.get("other.test", 80).await,
        "HTTPS_PROXY is no proxy's URL",
    );
    assert!(fixture.recorded().dials.is_empty());
}
