//! The proxy's `tracing` spans and events.

use std::sync::Mutex;

use spacelet_proxy::{Policy, Secret};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::inspection::HTTP_VERSIONS;
use crate::support::{Fixture, assert_contains, request};

#[tokio::test]
async fn events_stay_in_the_callers_span_and_hold_no_secret_header_or_query() {
    // The subscriber is global, since `tracing` caches for all threads whether an event is wanted.
    let log = tempfile::NamedTempFile::new().unwrap();
    let layer = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(Mutex::new(log.reopen().unwrap()));
    let targets = Targets::new()
        .with_target("spacelet_proxy", Level::DEBUG)
        .with_target(module_path!(), Level::DEBUG);
    tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(layer).with(targets),
    )
    .unwrap();
    tracing::callsite::rebuild_interest_cache();

    let (mut fixture, _) = Fixture::with_https("allow = ['a.test']").await;
    fixture.span = tracing::debug_span!("sandbox");
    let mut policy = Policy::clone(&fixture.proxy.policy());
    policy
        .secret("a.test", "Authorization", &Secret::new("private-token"))
        .unwrap();
    fixture.proxy.set_policy(policy);
    for version in HTTP_VERSIONS {
        let url = "https://a.test/?private-query";
        assert_eq!(
            fixture
                .status(version, request("GET", url, &[("x-key", "private-value")]))
                .await,
            200
        );
        assert_eq!(
            fixture
                .status(
                    version,
                    request("GET", url, &[("host", "private-host.test")])
                )
                .await,
            403
        );
    }
    fixture.get("\x1b[2J\n", 80).await;
    fixture.get("b.test", 80).await;

    let log = std::fs::read_to_string(&log).unwrap();
    let lines: Vec<_> = log
        .lines()
        .filter(|line| line.contains("sandbox:connection{"))
        .collect();
    let events_of = |number: u32| {
        let span = format!("{{number={number} ");
        lines
            .iter()
            .filter(|line| line.contains(&span))
            .copied()
            .collect::<String>()
    };
    assert_contains(&events_of(1), "destination=\"a.test:443\"");
    assert_contains(&events_of(1), "allowed rule=\"a.test\"");
    // HTTP/2 requests run on tasks of their own.
    assert_contains(&events_of(4), "refused a request");
    assert_contains(&events_of(5), "ended outcome=");
    assert_contains(&events_of(6), "denied reason=\"no rule allows it\"");
    assert!(!log.contains("private-") && !log.contains('\x1b'), "{log}");
}
