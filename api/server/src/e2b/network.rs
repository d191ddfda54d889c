//! E2B's network settings as a policy.
//!
//! In E2B everything is allowed except what `denyOut` names, and `allowOut` overrides that. Here
//! the key's default rules stand in for "everything", and a deny rule overrides an allow rule.

use std::collections::BTreeMap;
use std::net::IpAddr;

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{E2bError, Result};
use super::extract::{JsonBody, OwnedSandbox};
use crate::core::{Egress, HeaderSecret, SandboxRecord};
use crate::http::guest_ports::masked_host;

const ALL_TRAFFIC: &str = "0.0.0.0/0";
const EVERYTHING: &str = "*:*";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    pub allow_public_traffic: Option<bool>,
    mask_request_host: Option<String>,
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
    pub fn host_mask(&self) -> Result<Option<String>> {
        match self.mask_request_host.as_deref() {
            None | Some("") => Ok(None),
            Some(mask) if masked_host(mask, u16::MAX).is_some() => Ok(Some(mask.into())),
            Some(_) => Err(E2bError::invalid(
                "maskRequestHost must be a host, in which ${PORT} may stand for the port",
            )),
        }
    }

    pub fn egress(self, allow_internet_access: Option<bool>) -> Result<Egress> {
        if self.expose_localhost_ports == Some(false) {
            return Err(E2bError::unsupported("turning off exposeLocalhostPorts"));
        }
        let allow = self.allow_out.unwrap_or_default();
        let mut deny = self.deny_out.unwrap_or_default();
        let denies_all = deny.iter().any(|rule| rule == ALL_TRAFFIC)
            || allow_internet_access.or(self.allow_internet_access) == Some(false);
        // An allow list already denies everything else, and must override the deny rules.
        let has_allow_list = denies_all || !allow.is_empty();
        if has_allow_list {
            deny.clear();
        }
        Ok(Egress {
            allow: has_allow_list.then(|| allow.iter().map(|entry| allow_rule(entry)).collect()),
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

/// The inverse of [`allow_rule`].
fn allow_entry(rule: &str) -> &str {
    let entry = match rule {
        EVERYTHING => Some(ALL_TRAFFIC),
        _ => rule
            .strip_suffix(":*")
            .map(|address| address.trim_matches(['[', ']'])),
    };
    entry
        .filter(|entry| allow_rule(entry) == rule)
        .unwrap_or(rule)
}

fn secrets(rules: BTreeMap<String, Vec<Rule>>) -> Result<Vec<HeaderSecret>> {
    let mut secrets = Vec::new();
    for (host, rules) in rules {
        let transforms = rules.into_iter().filter_map(|rule| rule.transform);
        for (header, value) in transforms.flat_map(|transform| transform.headers) {
            if value.contains("${e2b.") {
                return Err(E2bError::unsupported("placeholders in a rule's headers"));
            }
            secrets.push(HeaderSecret {
                host: host.clone(),
                header,
                value,
            });
        }
    }
    Ok(secrets)
}

/// The rules' headers are secrets, and are left out.
pub fn describe(record: &SandboxRecord) -> Value {
    let egress = &record.egress;
    let allow = egress.allow.iter().flatten().map(|rule| allow_entry(rule));
    let others = egress.allow.as_ref().map(|_| ALL_TRAFFIC);
    let deny = egress.deny.iter().map(String::as_str).chain(others);
    let rules = egress
        .secrets
        .iter()
        .map(|secret| (&secret.host, json!([{}])));
    let mut described = json!({
        "allowOut": Vec::from_iter(allow),
        "denyOut": Vec::from_iter(deny),
        "rules": BTreeMap::from_iter(rules),
        "allowPublicTraffic": record.has_public_ports,
    });
    if let Some(mask) = &record.host_mask {
        described["maskRequestHost"] = json!(mask);
    }
    described
}

pub async fn update(
    OwnedSandbox(server, entry): OwnedSandbox,
    JsonBody(network): JsonBody<Network>,
) -> Result<StatusCode> {
    let is_public = entry.read(|record| record.has_public_ports);
    if network
        .allow_public_traffic
        .is_some_and(|wanted| wanted != is_public)
    {
        return Err(E2bError::unsupported("changing allowPublicTraffic"));
    }
    let mask = network.host_mask()?;
    if mask.is_some() && entry.read(|record| record.host_mask != mask) {
        return Err(E2bError::unsupported("changing maskRequestHost"));
    }
    server
        .sandboxes
        .set_egress(&entry, network.egress(None)?)
        .await?;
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
            let mut policy = Policy::default();
            let rule = allow_rule(entry);
            policy.allow(&rule).unwrap();
            assert!(policy.check(open).unwrap().allowed, "{entry}");
            assert!(!policy.check(closed).unwrap().allowed, "{entry}");
            assert_eq!(allow_entry(&rule), entry);
        }
    }
}
