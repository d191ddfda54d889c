//! One rule: a pattern of hosts and a set of ports.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use rangemap::RangeInclusiveSet;

use crate::PolicyError;
use crate::address::unwrap_ipv4;
use crate::destination::{Destination, Host, parse_port, split_port};

const EVERY_PORT: RangeInclusive<u16> = 1..=u16::MAX;

/// Whether a rule allows or restricts. A rule that restricts matches more: every port if it names
/// none, and also the IPv6 addresses that embed its IPv4 addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Effect {
    Allow,
    Restrict,
}

#[derive(Clone, Debug, PartialEq)]
enum Pattern {
    Any,
    Name(String),
    /// Holds the suffix with its leading dot, so that only whole labels match.
    Subdomains(String),
    Range(IpNet),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rule {
    /// As the operator wrote it.
    pub text: String,
    /// Written with `tcp://`: the bytes pass unchecked.
    pub is_raw: bool,
    effect: Effect,
    pattern: Pattern,
    ports: Vec<RangeInclusive<u16>>,
}

impl Rule {
    pub(crate) fn parse(text: &str, effect: Effect) -> Result<Self, PolicyError> {
        let text = text.trim();
        Self::parse_trimmed(text, effect).map_err(|cause| PolicyError::invalid(text, cause))
    }

    fn parse_trimmed(text: &str, effect: Effect) -> Result<Self, &'static str> {
        let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
        if rest.contains('@') {
            return Err("holds credentials; name only the host");
        }
        let scheme = scheme.to_ascii_lowercase();
        let default_ports = match scheme.as_str() {
            "" => vec![80..=80, 443..=443],
            "http" | "ws" => vec![80..=80],
            "https" | "wss" => vec![443..=443],
            "tcp" => Vec::new(),
            _ => return Err("has an unknown scheme; write HOST:PORT"),
        };
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        if has_path(rest, !matches!(scheme.as_str(), "" | "tcp")) {
            return Err("has a path; name only the host, and limit paths with [[inspect]]");
        }
        let (hosts, ports) = split_port(rest);
        let pattern = Pattern::parse(hosts)?;
        let ports = match ports {
            Some(ports) => parse_ports(ports)
                .ok_or("has invalid ports; write them like 443, 80,443, 8000-8099 or *")?,
            None if effect == Effect::Restrict => vec![EVERY_PORT],
            None if default_ports.is_empty() => return Err("needs a port"),
            None => default_ports,
        };
        Ok(Self {
            text: text.to_owned(),
            is_raw: scheme == "tcp",
            effect,
            pattern,
            ports,
        })
    }

    pub(crate) fn matches(&self, destination: &Destination) -> bool {
        self.has_port(destination.port)
            && match (&self.pattern, &destination.host) {
                (Pattern::Any, _) => true,
                (Pattern::Name(rule_name), Host::Name(name)) => rule_name == name,
                (Pattern::Subdomains(suffix), Host::Name(name)) => name.ends_with(suffix),
                (Pattern::Range(range), Host::Address(address)) => {
                    range.contains(address)
                        || self.effect == Effect::Restrict && range.contains(&unwrap_ipv4(*address))
                }
                _ => false,
            }
    }

    /// Whether the rule names this address or a range with it. `*` and `/0` don't count, since they
    /// stand for the public internet.
    pub(crate) fn explicitly_matches(&self, address: IpAddr, port: u16) -> bool {
        self.has_port(port)
            && matches!(&self.pattern, Pattern::Range(range) if range.prefix_len() > 0 && range.contains(&address))
    }

    /// Whether, on each of this rule's ports, one of `others` matches all of its hosts. Only
    /// `tcp://` rules cover a `tcp://` rule.
    pub(crate) fn is_covered_by(&self, others: &[Self]) -> bool {
        if self.pattern == Pattern::Any && !self.is_raw {
            return true;
        }
        let covered_ports: RangeInclusiveSet<u16> = others
            .iter()
            .filter(|other| other.pattern.contains(&self.pattern) && (other.is_raw || !self.is_raw))
            .flat_map(|other| other.ports.iter().cloned())
            .collect();
        // The set merges adjacent ranges, so a covered range lies within a single one of them.
        self.ports.iter().all(|range| {
            covered_ports
                .get(range.start())
                .is_some_and(|covered| covered.contains(range.end()))
        })
    }

    /// The ports at which the rule starts and stops matching `host`.
    pub(crate) fn port_bounds(&self, host: &Host) -> Vec<u16> {
        let mut bounds = Vec::new();
        for range in &self.ports {
            let first = Destination {
                host: host.clone(),
                port: *range.start(),
            };
            if self.matches(&first) {
                bounds.push(first.port);
                bounds.extend(range.end().checked_add(1));
            }
        }
        bounds
    }

    fn has_port(&self, port: u16) -> bool {
        self.ports.iter().any(|range| range.contains(&port))
    }

    /// Of two rules that match one destination, the one with fewer hosts ranks higher, and then
    /// the one with fewer ports.
    pub(crate) fn specificity(&self) -> (usize, Reverse<usize>) {
        let host_rank = match &self.pattern {
            Pattern::Any => 0,
            Pattern::Name(_) => usize::MAX,
            Pattern::Subdomains(suffix) => suffix.len(),
            Pattern::Range(range) => 1 + usize::from(range.prefix_len()),
        };
        (host_rank, Reverse(self.port_count()))
    }

    /// A port that is listed twice counts once.
    fn port_count(&self) -> usize {
        let merged = RangeInclusiveSet::from_iter(self.ports.iter().cloned());
        merged.iter().map(|range| range.len()).sum()
    }

    pub(crate) fn is_for_any_host(&self) -> bool {
        self.pattern == Pattern::Any
    }

    pub(crate) fn single_host(&self) -> Option<Host> {
        match &self.pattern {
            Pattern::Name(name) => Some(Host::Name(name.clone())),
            Pattern::Range(range) if range.prefix_len() == range.max_prefix_len() => {
                Some(Host::Address(range.addr()))
            }
            _ => None,
        }
    }

    /// The destination, if the rule names exactly one. A rule without a port means port 443.
    pub(crate) fn single_destination(&self) -> Option<Destination> {
        let port = match self.ports.as_slice() {
            [only] if only.start() == only.end() => *only.start(),
            ports if ports == [80..=80, 443..=443] => 443,
            _ => return None,
        };
        Some(Destination {
            host: self.single_host()?,
            port,
        })
    }
}

/// Tells `host/path` from `address/length`. In a URL, a slash always starts a path.
fn has_path(text: &str, is_url: bool) -> bool {
    text.split_once('/').is_some_and(|(before, after)| {
        is_url
            || before.trim_matches(['[', ']']).parse::<IpAddr>().is_err()
            || !after.starts_with(|first: char| first.is_ascii_digit())
    })
}

impl Pattern {
    fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _) => true,
            (Self::Subdomains(suffix), Self::Name(name) | Self::Subdomains(name)) => {
                name.ends_with(suffix)
            }
            (Self::Range(range), Self::Range(part)) => range.contains(part),
            _ => self == other,
        }
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        if text == "*" {
            return Ok(Self::Any);
        }
        if text.contains('/') {
            return parse_range(text).map(Self::Range);
        }
        let parent = text.strip_prefix("*.");
        let host = parent.unwrap_or(text);
        if host.contains('*') || host.starts_with('.') {
            return Err("is no pattern; write NAME, or *.NAME for its subdomains");
        }
        match (Host::parse(host)?, parent) {
            (Host::Name(name), None) => Ok(Self::Name(name)),
            (Host::Name(name), Some(_)) => Ok(Self::Subdomains(format!(".{name}"))),
            (Host::Address(address), None) => Ok(Self::Range(address.into())),
            (Host::Address(_), Some(_)) => Err("puts * before an address; write a CIDR range"),
        }
    }
}

fn parse_range(text: &str) -> Result<IpNet, &'static str> {
    let range: IpNet = text
        .replace(['[', ']'], "")
        .parse()
        .map_err(|_| "is no CIDR range")?;
    if range.addr() != range.network() {
        return Err("has bits set past its prefix; write the range's first address, or no prefix");
    }
    // Addresses are matched in canonical form, so a range of mapped ones must be IPv4 too.
    let first = range.addr().to_canonical();
    let dropped_bits = if first == range.addr() { 0 } else { 96 };
    IpNet::new(first, range.prefix_len().saturating_sub(dropped_bits))
        .map_err(|_| "is no CIDR range")
}

fn parse_ports(text: &str) -> Option<Vec<RangeInclusive<u16>>> {
    if text == "*" {
        return Some(vec![EVERY_PORT]);
    }
    let parse_one = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(parse_port(first.trim())?..=parse_port(last.trim())?).filter(|range| !range.is_empty())
    };
    text.split(',').map(parse_one).collect()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use proptest::prelude::*;

    use super::*;
    use crate::destination::tests::seeded_config;

    fn allows(rule: &str, host: &str, port: u16) -> bool {
        Rule::parse(rule, Effect::Allow)
            .unwrap()
            .matches(&Destination::parse(host, port).unwrap())
    }

    #[test]
    fn rules_carry_ports() {
        for (rule, host, expected) in [
            ("a.test", "a.test", &[80, 443][..]),
            (" HTTPS://A.test./ ", "a.test", &[443]),
            ("http://a.test", "a.test", &[80]),
            ("https://a.test:22/", "a.test", &[22]),
            ("a.test:22, 8000-8001", "a.test", &[22, 8000, 8001]),
            ("*:22", "::1", &[22]),
            ("::1", "::1", &[80, 443]),
            ("[::1]:22", "::1", &[22]),
            ("10.0.0.0/8:22", "10.1.1.1", &[22]),
            ("fd00::/8", "fd00::1", &[80, 443]),
            ("[fd00::/8]:22", "fd00::1", &[22]),
            ("::ffff:10.0.0.0/104", "10.1.1.1", &[80, 443]),
        ] {
            let open: Vec<_> = (1..=9000)
                .filter(|&port| allows(rule, host, port))
                .collect();
            assert_eq!(open, expected, "{rule}");
        }
    }

    #[test]
    fn ambiguous_rules_are_refused_with_their_cause() {
        for (rule, cause) in [
            ("", "names no host"),
            ("*a.test", "is no pattern"),
            ("a.*.test", "is no pattern"),
            (".a.test", "is no pattern"),
            ("*.1.2.3.4", "CIDR"),
            ("https://a.test/simple/", "has a path"),
            ("http://10.0.0.0/8", "has a path"),
            ("a.test/24", "has a path"),
            ("10.0.0.1/8", "bits set"),
            ("010.0.0.0/8", "has a path"),
            ("10.0.0.0/33", "no CIDR range"),
            ("ssh://a.test", "unknown scheme"),
            ("tcp://a.test", "needs a port"),
            ("a.test:0", "invalid ports"),
            ("a.test:", "invalid ports"),
            ("a.test:65536", "invalid ports"),
            ("a.test:9-1", "invalid ports"),
            ("a.test, b.test", "character"),
        ] {
            let error = Rule::parse(rule, Effect::Allow).unwrap_err().to_string();
            assert!(error.contains(cause), "{rule}: {error}");
        }
    }

    #[test]
    fn a_rule_is_covered_only_on_all_its_hosts_and_ports() {
        let parse = |rule| Rule::parse(rule, Effect::Allow).unwrap();
        let ceiling = [
            "*.a.test",
            "x.a.test:81-90",
            "10.0.0.0/8:*",
            "tcp://b.test:22",
        ]
        .map(parse);
        for (rule, expected) in [
            ("x.a.test:80-90", true),
            ("x.a.test:80-91", false),
            ("x.a.test:79-80", false),
            ("*.x.a.test", true),
            ("a.test", false),
            ("*.test", false),
            ("10.1.0.0/16:22", true),
            ("10.0.0.0/7", false),
            ("b.test:22", true),
            ("tcp://b.test:22", true),
            ("tcp://x.a.test:443", false),
            ("*:*", true),
            ("tcp://*:22", false),
        ] {
            assert_eq!(parse(rule).is_covered_by(&ceiling), expected, "{rule}");
        }
    }

    fn labels() -> impl Strategy<Value = Vec<String>> {
        prop::collection::vec("[ab]{1,2}", 1..4)
    }

    proptest! {
        #![proptest_config(seeded_config())]

        #[test]
        fn names_match_by_whole_labels(rule in labels(), host in labels()) {
            let is_below = host.len() > rule.len() && host.ends_with(&rule);
            let rule = rule.join(".");
            let host = host.join(".");
            prop_assert_eq!(allows(&format!("*.{rule}"), &host, 443), is_below);
            prop_assert_eq!(allows(&rule, &host, 443), rule == host);
        }

        #[test]
        fn ranges_match_by_leading_bits(bits: u32, length in 1..=32u32, flipped in 0..32u32) {
            let rule = format!("{}/{length}", Ipv4Addr::from(bits & u32::MAX << (32 - length)));
            let host = Ipv4Addr::from(bits ^ 1 << (31 - flipped));
            prop_assert_eq!(allows(&rule, &host.to_string(), 80), flipped >= length);
        }

        #[test]
        fn any_text_gives_a_rule_or_one_line(text in "(tcp://|https://)?[a1*.:/,\\[\\]é\\n-]{0,12}") {
            match Rule::parse(&text, Effect::Allow) {
                Ok(rule) => prop_assert!(!rule.ports.is_empty()),
                Err(error) => prop_assert!(!error.to_string().contains('\n')),
            }
        }
    }
}
