//! Where a build's steps may connect.

use serde::{Deserialize, Serialize};
use spacelet_error::{Error, Result};
use spacelet_image::recipe::PackageSources;
use spacelet_image::source::Mirror;
use spacelet_proxy::{Policy, PolicyError, Secret};

/// Every public address, and the web ports of the ranges that RFC 5737 reserves for documentation.
/// No network routes those, so package caches that stand in for public hosts use them.
const PUBLIC_RULES: [&str; 4] = ["*:*", "192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24"];

/// What the steps of a build may reach by default: any public address.
pub fn public_policy() -> Policy {
    let mut policy = Policy::default();
    for rule in PUBLIC_RULES {
        let added = policy.allow(rule);
        debug_assert!(added.is_ok());
    }
    policy
}

/// What a build under `ceiling` may reach in order to pull from `mirrors`. Whoever set the ceiling chose
/// those too, so they may have private addresses.
pub fn mirror_policy(ceiling: &Policy, mirrors: &[Mirror]) -> Result<Policy> {
    const ALL_ADDRESSES: [&str; 4] = ["0.0.0.0/1:*", "128.0.0.0/1:*", "[::/1]:*", "[8000::/1]:*"];
    let servers = mirrors.iter().map(Mirror::server);
    let mut policy = ceiling.clone();
    for rule in ALL_ADDRESSES.into_iter().chain(servers.clone()) {
        policy.allow(rule).map_err(wrong_rule)?;
    }
    policy.narrow(servers).map_err(wrong_rule)?;
    Ok(policy)
}

/// The template keeps none of these settings.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct NetworkAccess {
    /// Those of the recipe.
    pub(super) rules: Vec<String>,
    pub(super) sources: PackageSources,
    pub(super) is_public: bool,
    /// Whether the policy that the build is given is the most that it may reach.
    pub(super) has_ceiling: bool,
}

impl NetworkAccess {
    /// The policy of steps, from the one that the build is given.
    pub(super) fn for_steps(&self, given: Policy) -> Result<Policy> {
        let mut policy = self.for_downloads(given)?;
        for login in &self.sources.logins {
            policy
                .login(&login.url, &Secret::new(&login.authorization))
                .map_err(wrong_rule)?;
        }
        if policy.inspects() && !self.sources.roots_pem.is_empty() {
            policy
                .trust(&String::from_utf8_lossy(&self.sources.roots_pem))
                .map_err(wrong_rule)?;
        }
        Ok(policy)
    }

    /// As [`for_steps`](Self::for_steps), without the logins.
    pub(super) fn for_downloads(&self, mut policy: Policy) -> Result<Policy> {
        let public = PUBLIC_RULES.into_iter().filter(|_| self.is_public);
        let rules = self
            .rules
            .iter()
            .chain(&self.sources.rules)
            .map(String::as_str);
        if self.has_ceiling {
            if !self.is_public {
                policy.narrow(rules).map_err(wrong_rule)?;
            }
            return Ok(policy);
        }
        for rule in rules.chain(public) {
            policy.allow(rule).map_err(wrong_rule)?;
        }
        for (name, address) in &self.sources.resolve {
            policy.resolve(name, address).map_err(wrong_rule)?;
        }
        policy.give_host_proxy_any_name();
        Ok(policy)
    }
}

fn wrong_rule(error: PolicyError) -> Error {
    Error::invalid("a rule of the recipe is wrong:", error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(is_public: bool, ceiling: Option<&str>, destination: &str) -> bool {
        let access = NetworkAccess {
            rules: vec!["named.test".into(), "10.0.0.1".into()],
            sources: PackageSources::default(),
            is_public,
            has_ceiling: ceiling.is_some(),
        };
        let mut given = Policy::default();
        if let Some(rule) = ceiling {
            given.allow(rule).unwrap();
        }
        access
            .for_steps(given)
            .unwrap()
            .check(destination)
            .unwrap()
            .allowed
    }

    #[test]
    fn private_addresses_need_a_rule() {
        assert!(allows(true, None, "example.com:9418"));
        assert!(allows(true, None, "10.0.0.1:443"));
        for private in [
            "10.0.0.2:443",
            "127.0.0.1:80",
            "169.254.169.254:80",
            "[fd00::1]:443",
        ] {
            assert!(!allows(true, None, private), "{private}");
        }
        assert!(!allows(false, None, "example.com:443"));
        assert!(allows(false, None, "named.test:443"));
    }

    #[test]
    fn a_recipe_cannot_widen_a_ceiling() {
        assert!(allows(true, Some("example.com"), "example.com:443"));
        assert!(!allows(true, Some("example.com"), "named.test:443"));
        assert!(!allows(true, Some("*"), "10.0.0.1:443"));
        assert!(!allows(false, Some("*"), "10.0.0.1:443"));
        assert!(!allows(false, Some("*"), "example.com:443"));
        assert!(allows(false, Some("*"), "named.test:443"));
    }
}
