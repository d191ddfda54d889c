//! Registries that are busy, unreliable or gone, and their mirrors.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::Importer;
use crate::sample::{Sample, digest, gzip, plain_layer};
use crate::server::{Server, reply};

#[track_caller]
fn assert_imports(importer: &Importer, reference: &str) {
    let image = importer.import(reference).unwrap();
    assert_eq!(fs::read(&image.layers[0].path).unwrap(), plain_layer());
}

#[test]
fn a_busy_registry_costs_only_time() {
    let sample = Sample::new();
    let count = AtomicUsize::new(0);
    let server = Server::start(move |request| match count.fetch_add(1, SeqCst) {
        3 => reply("429 Too Many Requests", &[("Retry-After", "1")], ""),
        number if number % 3 == 0 => reply("429 Too Many Requests", &[], ""),
        number if number % 3 == 1 => reply("503 Service Unavailable", &[], ""),
        _ => sample.answer(request),
    });
    let start = Instant::now();
    assert_imports(&Importer::new(), &server.reference());
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_layer_that_is_dropped_halfway_is_resumed() {
    for takes_ranges in [true, false] {
        let blob = gzip(&plain_layer());
        let half = blob.len() / 2;
        let sample = Sample::with(&plain_layer(), &blob, |_| {});
        let has_dropped = AtomicBool::new(false);
        let server = Server::start(move |request| {
            let mut response = sample.answer(request);
            if !request.path.ends_with(&digest(&blob)) {
                return response;
            }
            if !has_dropped.swap(true, SeqCst) {
                response.truncate(response.len() - blob.len() + half);
            } else if takes_ranges {
                let range = format!("bytes {half}-{}/{}", blob.len() - 1, blob.len());
                response = reply(
                    "206 Partial Content",
                    &[("Content-Range", &range)],
                    &blob[half..],
                );
            }
            response
        });
        assert_imports(&Importer::new(), &server.reference());
        assert_eq!(
            server.requests().last().unwrap().header("range"),
            format!("bytes={half}-")
        );
    }
}

#[test]
fn the_cache_stands_in_for_a_registry_that_is_down_and_not_for_one_that_refuses() {
    let sample = Sample::new();
    let status = Arc::new(AtomicUsize::new(200));
    let server = Server::start({
        let status = status.clone();
        move |request| match status.load(SeqCst) {
            200 => sample.answer(request),
            other => reply(&format!("{other} No"), &[], ""),
        }
    });
    let mut importer = Importer::new();
    assert_imports(&importer, &server.reference());
    status.store(403, SeqCst);
    assert!(importer.import(&server.reference()).is_err());
    status.store(503, SeqCst);
    assert_imports(&importer, &server.reference());
    importer.options.cache_scope = "another key".into();
    assert!(importer.import(&server.reference()).is_err());
}

#[test]
fn mirrors_are_tried_in_order_before_their_registry() {
    let registry = Server::start(|_| reply("404 Not Found", &[], ""));
    let empty = Server::start(|_| reply("404 Not Found", &[], ""));
    let sample = Sample::new();
    let full = Server::start(move |request| sample.answer(request));
    let mut importer = Importer::new();
    importer.options.credentials = Some(("me".into(), "password".into()));
    for mirror in [&empty, &full] {
        let text = format!("{}={}/copies", registry.address, mirror.address);
        importer.options.mirrors.push(text.parse().unwrap());
    }
    assert_imports(&importer, &registry.reference());
    assert!(registry.requests().is_empty() && !empty.requests().is_empty());
    let requests = full.requests();
    assert!(
        requests
            .last()
            .unwrap()
            .path
            .starts_with("/v2/copies/team/app/blobs/")
    );
    assert!(
        requests
            .iter()
            .all(|request| request.header("authorization").is_empty())
    );
}
