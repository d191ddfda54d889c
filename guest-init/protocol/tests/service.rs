//! The service's bytes on the wire. Saved sandboxes depend on them, so the golden files may
//! only be added to. Each line is a frame in hexadecimal, and then what it means.

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;
use spacelet_protocol::service::{Request, Response};
use spacelet_protocol::{FrameReader, encode};

/// Also fails if the file lacks one of the message's variants.
fn check<T: Serialize + DeserializeOwned + Debug>(golden: &str) {
    let mut variants = Vec::new();
    for line in golden.lines() {
        let (hex, meaning) = line.split_once(' ').unwrap();
        let byte = |index| u8::from_str_radix(&hex[index..index + 2], 16).unwrap();
        let frame = Vec::from_iter((0..hex.len()).step_by(2).map(byte));
        let message: T = FrameReader::default().read(&frame[..]).unwrap();
        assert_eq!(format!("{message:?}"), meaning);
        let mut encoded = Vec::new();
        encode(&message, &mut encoded).unwrap();
        assert_eq!(encoded, frame, "{meaning}");
        variants.push(frame[4]);
    }
    for variant in (0..127).filter(|variant| !variants.contains(variant)) {
        let zeroed = [&[variant][..], &[0; 64]].concat();
        let message = postcard::from_bytes::<T>(&zeroed);
        assert!(message.is_err(), "no golden line for {message:?}");
    }
}

#[test]
fn requests_keep_their_bytes() {
    check::<Request>(include_str!("service-requests.golden"));
}

#[test]
fn responses_keep_their_bytes() {
    check::<Response>(include_str!("service-responses.golden"));
}
