//! Hosts and destinations. Rules and requests share this parser and its canonical form.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// Longer text can't be a name, even before IDNA shortens it.
const MAX_TEXT_LEN: usize = 1024;
const MAX_NAME_LEN: usize = 253;
const MAX_LABEL_LEN: usize = 63;

/// A host in canonical form: two spellings of one host compare equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Host {
    /// Lower-case ASCII, with no trailing dot.
    Name(String),
    /// Never an IPv4-mapped IPv6 address.
    Address(IpAddr),
}

impl Host {
    /// The error completes a sentence that starts with the text.
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        if text.len() > MAX_TEXT_LEN {
            return Err("is too long for a host name");
        }
        if text.contains(':') {
            let bare = text
                .strip_prefix('[')
                .and_then(|rest| rest.strip_suffix(']'));
            return match bare.unwrap_or(text).parse::<Ipv6Addr>() {
                Ok(address) => Ok(Self::Address(address.to_canonical())),
                Err(_) => Err("is neither a host name nor an IPv6 address"),
            };
        }
        let ascii = idna::domain_to_ascii_cow(text.as_bytes(), idna::AsciiDenyList::URL)
            .map_err(|_| "has a character that host names can't have")?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        check_labels(name)?;
        if !ends_in_number(name) {
            return Ok(Self::Name(name.to_owned()));
        }
        // Resolvers read 2130706433, 0x7f.1 and 0177.0.0.1 as addresses, and not all alike.
        name.parse().map(Self::Address).map_err(
            |_| "is no plain IPv4 address; write four decimal numbers without leading zeros",
        )
    }
}

fn check_labels(name: &str) -> Result<(), &'static str> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if name.is_empty() {
        Err("names no host")
    } else if name.len() > MAX_NAME_LEN || name.split('.').any(|label| label.len() > MAX_LABEL_LEN)
    {
        Err("is too long for a host name")
    } else if name.split('.').any(str::is_empty) {
        Err("has an empty label")
    } else if name.starts_with('-') || !name.bytes().all(is_legal) {
        Err("has a character that host names can't have")
    } else {
        Ok(())
    }
}

fn ends_in_number(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    match last.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => last.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => write!(f, "{address}"),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

/// Where a connection is meant to go.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{host}:{port}")]
pub(crate) struct Destination {
    pub host: Host,
    pub port: u16,
}

impl Destination {
    pub(crate) fn parse(host: &str, port: u16) -> Result<Self, &'static str> {
        if port == 0 {
            return Err("can't be reached on port 0");
        }
        Ok(Self {
            host: Host::parse(host)?,
            port,
        })
    }

    /// Whether a `Host` header or a URL's authority names this destination's host.
    ///
    /// Any port is accepted: the port selects no other site, and port forwarding changes it.
    pub(crate) fn is_named_by(&self, authority: &str) -> bool {
        let (host, port) = split_port(authority);
        // Servers don't apply IDNA, and would answer a non-ASCII name from their default site.
        authority.is_ascii()
            && port.is_none_or(|port| parse_port(port).is_some())
            && Host::parse(host).is_ok_and(|host| host == self.host)
    }
}

/// Whether the port is one on which many sites share an address.
pub(crate) fn is_web_port(port: u16) -> bool {
    matches!(port, 80 | 443)
}

/// Splits off what follows the last colon, unless that colon belongs to an IPv6 address.
pub(crate) fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.contains([']', '/']) => {
            (host, Some(port))
        }
        _ => (text, None),
    }
}

pub(crate) fn parse_port(text: &str) -> Option<u16> {
    let is_digits = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|&port| is_digits && port != 0)
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    pub(crate) fn seeded_config() -> Config {
        Config {
            cases: 1000,
            rng_seed: RngSeed::Fixed(3),
            failure_persistence: None,
            ..Config::default()
        }
    }

    fn canonical(text: &str) -> String {
        Host::parse(text).unwrap().to_string()
    }

    #[test]
    fn spellings_of_one_host_agree() {
        for (text, expected) in [
            ("Example.COM.", "example.com"),
            ("Bücher.test", "xn--bcher-kva.test"),
            ("XN--BCHER-KVA.test", "xn--bcher-kva.test"),
            ("ｅxample。com。", "example.com"),
            ("_db.r3---a.test", "_db.r3---a.test"),
            ("１２７.0.0.1", "127.0.0.1"),
            ("127.0.0.1.", "127.0.0.1"),
            ("::FFFF:7f00:1", "127.0.0.1"),
            ("[0:0::1]", "[::1]"),
        ] {
            assert_eq!(canonical(text), expected);
        }
    }

    #[test]
    fn malformed_and_ambiguous_hosts_are_refused() {
        let long_label = "a".repeat(64);
        let long_name = "a.".repeat(127) + "a";
        let names = [
            "",
            ".",
            "a..test",
            ".a.test",
            "a.test..",
            "a.test\0.b.test",
            "a b",
            "a\r\nb",
        ];
        let punctuation = [
            "a/b",
            "a@b",
            "*.test",
            "a%2eb",
            "a;b",
            "-a",
            "xn--a.test",
            "a.test:80",
        ];
        let numbers = [
            "2130706433",
            "0177.0.0.1",
            "0x7f.0.0.1",
            "0X7F000001",
            "127.1",
            "1.2.3.256",
        ];
        let others = ["fe80::1%eth0", "[::1", "[1.2.3.4]", &long_label, &long_name];
        for text in [&names[..], &punctuation, &numbers, &others].concat() {
            assert!(Host::parse(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn an_authority_names_one_host() {
        let destination = Destination::parse("a.test", 80).unwrap();
        for text in ["a.test", "A.test.:8080"] {
            assert!(destination.is_named_by(text), "{text}");
        }
        for text in [
            "b.test",
            "a.test:80@b.test",
            "a.test:b.test",
            "b.test@a.test",
            "a.test,b",
            "ａ.test",
        ] {
            assert!(!destination.is_named_by(text), "{text}");
        }
    }

    proptest! {
        #![proptest_config(seeded_config())]

        #[test]
        fn the_canonical_form_is_plain_and_stable(text in "[a-cA-C0-2xßü。._:\\[\\]\\x00 -]{0,9}|\\PC{0,9}") {
            if let Ok(host) = Host::parse(&text) {
                let shown = host.to_string();
                prop_assert!(shown.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9') || b"-_.:[]".contains(&b)));
                prop_assert_eq!(Host::parse(&shown), Ok(host));
            }
        }

        #[test]
        fn case_and_a_trailing_dot_change_nothing(name in "([a-z0-9é]{1,8}\\.){0,3}[g-w]{1,5}") {
            prop_assert_eq!(canonical(&format!("{}.", name.to_uppercase())), canonical(&name));
        }

        #[test]
        fn no_spelling_of_an_address_passes_as_a_name(bits: u32) {
            let [a, b, c, d] = bits.to_be_bytes();
            let plain = format!("{a}.{b}.{c}.{d}");
            prop_assert_eq!(&canonical(&plain), &plain);
            prop_assert_eq!(&canonical(&format!("::ffff:{plain}")), &plain);
            for text in [
                format!("{bits}"),
                format!("{bits:#x}"),
                format!("0{bits:o}"),
                format!("0{a:o}.{b}.{c}.{d}"),
                format!("{a}.{b}.{c}.{d:#X}"),
                format!("{a}.{}", bits & 0xff_ffff),
            ] {
                prop_assert!(Host::parse(&text).is_err(), "{}", text);
            }
        }
    }
}
