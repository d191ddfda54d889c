//! E2B's network settings as a policy.
//!
//! There, all is allowed but what `denyOut` names, and `allowOut` beats that. Here the key's
//! default stands in for "all", and a deny rule beats an allow rule.

use std::collections::BTreeMap;
use std::net::IpAddr;

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::refusal::{Refusal, Result};
use super::request::{Message, Owned};
use crate::{Egress, HeaderSecret};

const ALL_TRAFFIC: &str = "0.0.0.0/0";
const EVERYTHING: &str = "*:*";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    transform: Option<Transform>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    #[serde(default)]
    headers: BTreeMap<String, String>,
}

impl Network {
    pub fn egress(self, allow_internet_access: Option<bool>) -> Result<Egress> {
        if self.allow_public_traffic == Some(true) {
            return Err(Refusal::unsupported(
                "allowPublicTraffic: a port needs the sandbox's token",
            ));
        } else if self.expose_localhost_ports == Some(false) {
            return Err(Refusal::unsupported("turning off exposeLocalhostPorts"));
        }
        let (allow, mut deny) = (
            self.allow_out.unwrap_or_default(),
            self.deny_out.unwrap_or_default(),
        );
        let denies_all = deny.iter().any(|rule| rule == ALL_TRAFFIC)
            || allow_internet_access.or(self.allow_internet_access) == Some(false);
        // With a list of what is allowed, whatever else is denied already, and the list wins.
        let is_listed = denies_all || !allow.is_empty();
        deny.retain(|_| !is_listed);
        Ok(Egress {
            allow: is_listed.then(|| allow.iter().map(|it| allow_rule(it)).collect()),
            deny,
            secrets: secrets(self.rules.unwrap_or_default())?,
        })
    }
}

/// In E2B an address is allowed on every port, and a name on 80 and 443.
fn allow_rule(entry: &str) -> String {
    let (address, length) = entry.split_once('/').unwrap_or((entry, ""));
    match address.parse() {
        _ if entry == ALL_TRAFFIC => EVERYTHING.into(),
        Ok(IpAddr::V4(_)) => format!("{entry}:*"),
        Ok(IpAddr::V6(_)) if length.is_empty() => format!("[{entry}]:*"),
        Ok(IpAddr::V6(_)) => format!("[{address}/{length}]:*"),
        Err(_) => entry.into(),
    }
}

fn allow_entry(rule: &str) -> &str {
    let bare = (rule.strip_suffix(":*")).map(|it| it.trim_matches(['[', ']']));
    let entry = if rule == EVERYTHING {
        Some(ALL_TRAFFIC)
    } else {
        bare
    };
    entry.filter(|it| allow_rule(it) == rule).unwrap_or(rule)
}

fn secrets(rules: BTreeMap<String, Vec<Rule>>) -> Result<Vec<HeaderSecret>> {
    let mut secrets = Vec::new();
    for (host, rules) in rules {
        let transforms = rules.into_iter().filter_map(|rule| rule.transform);
        for (header, value) in transforms.flat_map(|it| it.headers) {
            if value.contains("${e2b.") {
                return Err(Refusal::unsupported("placeholders in a rule's headers"));
            }
            let host = host.clone();
            secrets.push(HeaderSecret {
                host,
                header,
                value,
            });
        }
    }
    Ok(secrets)
}

/// The headers of rules are left out, being secrets.
pub fn describe(egress: &Egress) -> Value {
    let allow = egress.allow.iter().flatten().map(|rule| allow_entry(rule));
    let others = egress.allow.as_ref().map(|_| ALL_TRAFFIC);
    let deny = egress.deny.iter().map(String::as_str).chain(others);
    let rules = egress.secrets.iter().map(|it| (&it.host, json!([{}])));
    json!({
        "allowOut": Vec::from_iter(allow),
        "denyOut": Vec::from_iter(deny),
        "rules": BTreeMap::from_iter(rules),
        "allowPublicTraffic": false,
    })
}

pub async fn update(
    Owned(server, entry): Owned,
    Message(network): Message<Network>,
) -> Result<StatusCode> {
    server.set_egress(&entry, network.egress(None)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[cfg(test)]
mod tests {
    use spacelet_vmm::proxy::Policy;

    use super::*;

    #[test]
    fn an_allowed_entry_opens_the_ports_that_it_does_in_e2b() {
        for (entry, open, closed) in [
            ("example.com", "example.com:443", "example.com:22"),
            ("example.com:*", "example.com:22", "a.example.com:22"),
            ("10.0.0.5", "10.0.0.5:22", "10.0.0.6:22"),
            ("10.0.0.0/8", "10.1.2.3:5432", "192.168.0.1:5432"),
            ("fd00::5", "[fd00::5]:22", "[fd00::6]:22"),
            ("fd00::/8", "[fd00::5]:22", "[fc00::5]:22"),
            (ALL_TRAFFIC, "example.com:22", "10.0.0.5:22"),
        ] {
            let (mut policy, rule) = (Policy::default(), allow_rule(entry));
            policy.allow(&rule).unwrap();
            assert!(policy.check(open).unwrap().allowed, "{entry}");
            assert!(!policy.check(closed).unwrap().allowed, "{entry}");
            assert_eq!(allow_entry(&rule), entry);
        }
    }
}
