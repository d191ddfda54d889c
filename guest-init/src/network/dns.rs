//! The DNS stub. It forwards no query: every name gets an address that leads to the relay.

use std::net::Ipv4Addr;

use super::names::Names;

const HEADER_BYTES: usize = 12;
const MAX_NAME_BYTES: usize = 253;
const TYPE_A_CLASS_IN: [u8; 4] = [0, 1, 0, 1];
const TTL_SECONDS: u8 = 60;

const NO_ERROR: u8 = 0;
const FORMAT_ERROR: u8 = 1;
const NO_SUCH_NAME: u8 = 3;

/// The reply to one datagram, unless that is not a query.
pub fn answer(query: &[u8], names: &mut Names) -> Option<Vec<u8>> {
    let (header, body) = query.split_first_chunk::<HEADER_BYTES>()?;
    if header[2] & 0x80 != 0 {
        return None;
    }
    let is_one_standard_query = header[2] & 0x78 == 0 && header[4..6] == [0, 1];
    let Some((labels, question)) = question(body).filter(|_| is_one_standard_query) else {
        return Some(reply(header, FORMAT_ERROR, &[], None));
    };
    let Some(name) = host_name(&labels) else {
        return Some(reply(header, NO_SUCH_NAME, question, None));
    };
    // With no IPv6 address on offer, clients use the IPv4 one. The host can still dial IPv6.
    let address = question
        .ends_with(&TYPE_A_CLASS_IN)
        .then(|| match name.rsplit('.').next() {
            Some("localhost") => Ipv4Addr::LOCALHOST,
            _ => names.address_of(&name),
        });
    Some(reply(header, NO_ERROR, question, address))
}

/// The labels of the name, and the bytes of the whole question.
fn question(body: &[u8]) -> Option<(Vec<&[u8]>, &[u8])> {
    let mut labels = Vec::new();
    let mut rest = body;
    loop {
        match *rest.split_off_first()? {
            0 => return Some((labels, body.get(..body.len() - rest.len() + 4)?)),
            length @ ..64 => labels.push(rest.split_off(..usize::from(length))?),
            _ => return None,
        }
    }
}

fn host_name(labels: &[&[u8]]) -> Option<String> {
    let is_name_byte = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
    let name = String::from_utf8(labels.join(&b'.'))
        .ok()?
        .to_ascii_lowercase();
    let fits = (1..=MAX_NAME_BYTES).contains(&name.len());
    if !fits || !labels.iter().copied().flatten().all(is_name_byte) {
        return None;
    }
    Some(name)
}

fn reply(
    query: &[u8; HEADER_BYTES],
    code: u8,
    question: &[u8],
    address: Option<Ipv4Addr>,
) -> Vec<u8> {
    // A response, with the opcode and "recursion desired" echoed, and "recursion available".
    let flags = [0x80 | query[2] & 0x79, 0x80 | code];
    let counts = [
        0,
        u8::from(!question.is_empty()),
        0,
        u8::from(address.is_some()),
        0,
        0,
        0,
        0,
    ];
    let mut reply = [&query[..2], &flags, &counts, question].concat();
    if let Some(address) = address {
        let name_pointer = [0xc0, HEADER_BYTES as u8];
        let ttl_and_length = [0, 0, 0, TTL_SECONDS, 0, 4];
        reply.extend(
            [
                &name_pointer[..],
                &TYPE_A_CLASS_IN,
                &ttl_and_length,
                &address.octets(),
            ]
            .concat(),
        );
    }
    reply
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const QUERY: &[u8] = b"id\x01\x00\0\x01\0\0\0\0\0\0";

    fn ask(question: &[u8]) -> Vec<u8> {
        answer(&[QUERY, question].concat(), &mut Names::default()).unwrap()
    }

    #[test]
    fn a_name_gets_an_address_that_leads_back_to_it() {
        let mut names = Names::default();
        let question = b"\x01A\x04test\0\0\x01\0\x01";
        let with_edns = [QUERY, question, b"\0\0\x29\x04\xd0\0\0\0\0\0\0"].concat();
        let record = b"\xc0\x0c\0\x01\0\x01\0\0\0\x3c\0\x04\xc6\x12\0\x01";
        let expected = [b"id\x81\x80\0\x01\0\x01\0\0\0\0", &question[..], record].concat();
        assert_eq!(answer(&with_edns, &mut names).unwrap(), expected);
        assert_eq!(names.name_of(Ipv4Addr::new(198, 18, 0, 1)), Some("a.test"));
    }

    #[test]
    fn other_questions_get_a_prompt_answer() {
        let code_and_answers = |question| (ask(question)[3] & 0xf, ask(question)[7]);
        assert_eq!(code_and_answers(b"\x04test\0\0\x1c\0\x01"), (NO_ERROR, 0));
        assert_eq!(
            code_and_answers(b"\x03a.b\x04test\0\0\x01\0\x01"),
            (NO_SUCH_NAME, 0)
        );
        assert_eq!(code_and_answers(b"\0\0\x01\0\x01"), (NO_SUCH_NAME, 0));
        assert_eq!(code_and_answers(b"\xc0\x0c\0\x01\0\x01"), (FORMAT_ERROR, 0));
        assert_eq!(code_and_answers(b"\x04test\0\0"), (FORMAT_ERROR, 0));
        assert!(ask(b"\x03app\x09localhost\0\0\x01\0\x01").ends_with(&[127, 0, 0, 1]));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn queries_are_answered_and_responses_are_ignored(body in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..40)) {
            let reply = ask(&body);
            prop_assert!(reply.starts_with(b"id"));
            prop_assert_eq!(answer(&reply, &mut Names::default()), None);
        }
    }
}
