//! guest-init's DNS stub. An input is a series of datagrams, each after a two-byte length.

#[path = "../../../guest-init/src/network/names.rs"]
mod names;
#[path = "../../../guest-init/src/network/dns.rs"]
mod stub;

use std::net::Ipv4Addr;

use self::names::Names;
use crate::Harness;
use crate::choices::Choices;

/// guest-init's DNS stub.
pub const DNS: Harness = Harness {
    check,
    seeds,
    heap: 4096,
};

const HEADER: usize = 12;
const RECORD: usize = 16;

fn check(bytes: &[u8]) -> bool {
    let mut input = Choices(bytes);
    let mut names = Names::default();
    let mut gave_an_address = false;
    while !input.is_empty() {
        let length = input.number(2) as usize;
        gave_an_address |= check_query(input.bytes(length), &mut names);
    }
    gave_an_address
}

fn check_query(query: &[u8], names: &mut Names) -> bool {
    let Some(reply) = stub::answer(query, names) else {
        assert!(query.len() < HEADER || query[2] & 0x80 != 0, "no answer");
        return false;
    };
    assert_eq!(reply[..2], query[..2], "its id");
    assert_eq!(stub::answer(&reply, names), None, "two stubs would loop");
    assert_eq!(stub::answer(query, names).as_ref(), Some(&reply));
    let has_address = reply[7] == 1;
    let question = &reply[HEADER..reply.len() - usize::from(has_address) * RECORD];
    assert!(query[HEADER..].starts_with(question));
    if has_address {
        let address = Ipv4Addr::from(*reply.last_chunk().unwrap());
        let name = name(question);
        match name.rsplit('.').next() {
            Some("localhost") => assert!(address.is_loopback()),
            _ => assert_eq!(names.name_of(address), Some(&*name)),
        }
    }
    has_address
}

/// The name that the relay should give the host, which must read as the same labels.
fn name(question: &[u8]) -> String {
    let mut rest = Choices(question);
    let mut labels = Vec::new();
    while let length @ 1.. = rest.byte() {
        let label = rest.bytes(length.into());
        assert!(label.iter().all(u8::is_ascii_graphic) && !label.contains(&b'.'));
        labels.push(String::from_utf8(label.to_ascii_lowercase()).unwrap());
    }
    let name = labels.join(".");
    assert!((1..=253).contains(&name.len()));
    name
}

fn seeds() -> Vec<Vec<u8>> {
    let long = [[&[62][..], &[b'a'; 62]].concat().repeat(4), b"\x01b".into()].concat();
    let names: [&[u8]; 3] = [b"\x07Example\x03com", b"\x01a\x09localhost", &long];
    let mut seeds = Vec::new();
    for (name, kind) in names.into_iter().flat_map(|name| [(name, 1), (name, 28)]) {
        let query = [b"id\x01\0\0\x01\0\0\0\0\0\0", name, &[0, 0, kind, 0, 1]].concat();
        seeds.push([&(query.len() as u16).to_le_bytes()[..], &query].concat());
    }
    seeds
}
