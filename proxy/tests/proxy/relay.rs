//! Other protocols, bulk data, and replacing the policy under open connections.

use spacelet_proxy::{Outcome, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use crate::support::{Fixture, assert_contains, assert_relayed, policy, read_all};

#[tokio::test]
async fn a_server_can_speak_first_on_any_port() {
    let fixture = Fixture::new("allow = ['a.test:*']").await;
    for port in [25, 80, 443] {
        let (mut guest, mut server, _) = fixture.established("a.test", port).await;
        assert_relayed(&mut server, &mut guest, b"250 ok\r\n").await;
    }
}

#[tokio::test]
async fn a_client_can_speak_first_even_without_ending_its_line() {
    let fixture = Fixture::new("allow = ['a.test:6379']").await;
    for first_bytes in [&b"\0\0\0\x08"[..], b"GET key\r\n", b"ping", b"\n"] {
        let (mut guest, _) = fixture.open("a.test", 6379);
        let mut server = fixture.accept().await;
        assert_relayed(&mut guest, &mut server, first_bytes).await;
        assert_relayed(&mut server, &mut guest, b"pong").await;
        assert_relayed(&mut guest, &mut server, b"more").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_client_that_waits_for_a_greeting_is_reset() {
    let fixture = Fixture::new("").await;
    let (_guest, outcome) = fixture.open("a.test", 3306);
    assert_eq!(outcome.await.unwrap(), Outcome::Reset);
    assert_contains(&fixture.last_denial(), "--allow a.test:3306");
}

#[tokio::test(start_paused = true)]
async fn a_refused_web_client_that_says_nothing_is_reset_after_a_second() {
    let fixture = Fixture::new("").await;
    let start = tokio::time::Instant::now();
    let (mut guest, _) = fixture.open("a.test", 443);
    assert!(read_all(&mut guest).await.is_empty());
    assert_eq!(start.elapsed().as_secs(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_refused_web_client_can_be_given_longer_to_speak() {
    let fixture = Fixture::new("limits.refusal_wait_seconds = 30").await;
    let (mut guest, _) = fixture.open("a.test", 80);
    tokio::time::sleep(std::time::Duration::from_secs(10)).await;
    guest.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    assert_contains(&read_all(&mut guest).await, "--allow a.test");
}

async fn half_close(first: &mut impl Stream, second: &mut impl Stream, sent: &str) {
    first.write_all(sent.as_bytes()).await.unwrap();
    first.shutdown().await.unwrap();
    assert_eq!(read_all(second).await, sent);
    assert_relayed(second, first, b"still here\n").await;
    second.shutdown().await.unwrap();
    assert_eq!(read_all(first).await, "");
}

#[tokio::test]
async fn a_half_close_passes_both_ways_at_every_stage() {
    let fixture = Fixture::new("allow = ['a.test:9', 'tcp://b.test:9']").await;
    for host in ["a.test", "b.test"] {
        for (sent, guest_first) in ["", "word", "line\n"]
            .into_iter()
            .flat_map(|sent| [(sent, true), (sent, false)])
        {
            let (mut guest, outcome) = fixture.open(host, 9);
            let mut server = fixture.accept().await;
            if guest_first {
                half_close(&mut guest, &mut server, sent).await;
            } else {
                half_close(&mut server, &mut guest, sent).await;
            }
            assert_eq!(outcome.await.unwrap(), Outcome::Closed);
        }
    }
}

#[tokio::test]
async fn a_servers_reset_is_passed_on() {
    let fixture = Fixture::new("allow = ['a.test:9']").await;
    let (_guest, server, outcome) = fixture.established("a.test", 9).await;
    server.set_zero_linger().unwrap();
    drop(server);
    assert_eq!(outcome.await.unwrap(), Outcome::Reset);
}

#[tokio::test]
async fn two_hundred_connections_carry_their_own_bytes_at_once() {
    let fixture = Fixture::new("allow = ['a.test:9']").await;
    let mut connections = Vec::new();
    for _ in 0..200 {
        connections.push(fixture.established("a.test", 9).await);
    }
    let mut transfers = JoinSet::new();
    for (seed, (guest, server, _)) in connections.into_iter().enumerate() {
        transfers.spawn(async move {
            let data: Vec<u8> = (0..200_000)
                .map(|index| (index % 251 + seed) as u8)
                .collect();
            let (mut from_server, mut to_server) = tokio::io::split(guest);
            let (mut from_guest, mut to_guest) = server.into_split();
            let mut echoed = vec![0; data.len()];
            tokio::spawn(async move { tokio::io::copy(&mut from_guest, &mut to_guest).await });
            tokio::try_join!(
                to_server.write_all(&data),
                from_server.read_exact(&mut echoed)
            )
            .unwrap();
            echoed == data
        });
    }
    assert_eq!(transfers.join_all().await, [true; 200]);
}

#[tokio::test]
async fn a_new_policy_closes_just_what_it_no_longer_allows() {
    let before = "allow = ['*.test:9']\n[hosts]\n'a.test' = '10.0.0.1'";
    for after in [
        "allow = ['b.test:9']",
        "allow = ['*.test:9']",
        "allow = ['*.test:9', '10.0.0.1:9']\ndeny = ['10.0.0.0/8']",
        "allow = ['*.test:9', '10.0.0.1:9']\n[[inspect]]\nhost = 'a.test'",
    ] {
        let fixture = Fixture::new(before).await;
        let (_guest, mut server, outcome) = fixture.established("a.test", 9).await;
        let (mut kept_guest, mut kept_server, _) = fixture.established("b.test", 9).await;
        fixture.proxy.set_policy(policy(after));
        assert_eq!(outcome.await.unwrap(), Outcome::Reset);
        assert_eq!(read_all(&mut server).await, "");
        assert_relayed(&mut kept_guest, &mut kept_server, b"kept").await;
        assert_eq!(fixture.proxy.denials().len(), 1);
    }
}
