//! Events, and the list of denials.

use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::support::{Fixture, assert_contains};

fn without_times(mut event: Value) -> Value {
    for key in ["time_ms", "duration_ms"] {
        assert!(event.as_object_mut().unwrap().remove(key).unwrap().is_u64());
    }
    event
}

#[tokio::test]
async fn a_connection_is_recorded_even_if_it_ends_with_its_sandbox() {
    let fixture = Fixture::new("allow = ['*.test:9']").await;
    let (_guest, _server, serving) = fixture.established("A.test", 9).await;
    serving.abort();
    assert!(serving.await.is_err());
    let expected = |event, sent, received| {
        json!({
            "sandbox": "box", "connection": 1, "event": event, "destination": "a.test:9", "rule": "*.test:9",
            "address": "11.0.0.1", "bytes_sent": sent, "bytes_received": received,
        })
    };
    let events: Vec<_> = fixture
        .recorded()
        .events
        .drain(..)
        .map(without_times)
        .collect();
    assert_eq!(events, [expected("allow", 0, 0), expected("close", 3, 6)]);
}

#[tokio::test]
async fn denials_and_requests_are_recorded() {
    let fixture = Fixture::new("allow = ['*']\ndeny = ['b.test']").await;
    fixture.serve_web(None);
    fixture.get("b.test", 80).await;
    fixture
        .exchange(
            "a.test",
            80,
            "GET /path?token=1 HTTP/1.1\r\nHost: a.test\r\n\r\n",
        )
        .await;
    let events = &fixture.recorded().events;
    assert_eq!(
        [&events[0]["event"], &events[0]["rule"]],
        ["deny", "b.test"]
    );
    assert_eq!(
        [&events[2]["event"], &events[2]["request"]],
        ["request", "GET /path"]
    );
}

#[tokio::test]
async fn a_guests_text_is_shortened_and_escaped() {
    let fixture = Fixture::new("").await;
    fixture
        .exchange(&"\x1b[2J\n\u{202e}".repeat(100_000), 80, "")
        .await;
    let denial = fixture.last_denial();
    assert!(
        denial.len() < 2000 && denial.bytes().all(|byte| matches!(byte, b' '..=b'~')),
        "{denial}"
    );
    fixture.exchange("2600::1", 22, "").await;
    assert_contains(&fixture.last_denial(), "--allow '[2600::1]:22'");
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_denials_is_counted_rather_than_kept() {
    let fixture = Fixture::new("").await;
    for round in 0..1500 {
        let (mut guest, outcome) = fixture.open(&format!("n{}.test", round % 150), 80);
        guest.shutdown().await.unwrap();
        let _ = outcome.await.unwrap();
    }
    let denials = fixture.proxy.take_denials();
    assert_eq!((denials.len(), denials[0].count), (100, 10));
    assert_eq!(fixture.proxy.denials(), []);

    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    fixture.exchange("a.test", 80, "").await;
    let events = &fixture.recorded().events;
    assert_eq!(
        (events.len(), &events[1001]["dropped"]),
        (1002, &json!(499))
    );
}

#[tokio::test]
async fn a_recorded_path_cannot_control_a_terminal() {
    let fixture = Fixture::new("allow = ['a.test']").await;
    fixture.serve_web(None);
    let request = "GET /\u{9b}2J\u{202e} HTTP/1.1\r\nHost: a.test\r\n\r\n";
    fixture.exchange("a.test", 80, request).await;
    let recorded = &fixture.recorded().events[1]["request"];
    assert_eq!(recorded, "GET /%C2%9B2J%E2%80%AE");
}
