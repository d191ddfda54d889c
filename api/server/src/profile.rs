//! What a key's sandboxes may reach.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use spacelet_vmm::proxy::{Policy, PolicyInputs, Secret};
use utoipa::ToSchema;

use super::config::ProfileConfig;
use super::{Code, Result};
use crate::user_files::load_policy;

const MOST_RULES: usize = 1000;
const MOST_BYTES: usize = 64 << 10;

/// Where a sandbox may connect, within its key's ceiling.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = Policy)]
pub struct Egress {
    /// Rules such as `example.com` or `*.example.com:22`. Without this, the key's default.
    /// `*:*` stands for all that the ceiling allows.
    pub allow: Option<Vec<String>>,
    /// Rules that beat those.
    pub deny: Vec<String>,
    /// Headers for the proxy to set, which the sandbox never sees.
    pub secrets: Vec<HeaderSecret>,
}

/// A header for HTTPS requests to one host, which still needs a rule that allows it.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Secret)]
pub struct HeaderSecret {
    pub host: String,
    pub header: String,
    pub value: String,
}

impl fmt::Debug for HeaderSecret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "a secret in {} for {}", self.header, self.host)
    }
}

pub struct Profile {
    pub settings: ProfileConfig,
    ceiling: Policy,
    default: Arc<Policy>,
}

impl Profile {
    pub fn load(name: &str, settings: &ProfileConfig, inputs: &mut PolicyInputs) -> Result<Self> {
        let bad = |cause: &dyn std::fmt::Display| {
            Code::Invalid.because(format!("the profile {name:?}: {cause}"))
        };
        let mut ceiling = Policy::default();
        match &settings.ceiling {
            Some(path) => ceiling = load_policy(path, inputs)?,
            None => _ = ceiling.allow("*:*").map_err(|error| bad(&error))?,
        }
        if settings.timeout.0 > settings.max_timeout.0 {
            return Err(bad(&"its timeout is over its max_timeout"));
        }
        let mut profile = Self {
            settings: settings.clone(),
            ceiling,
            default: Arc::default(),
        };
        let default = Egress {
            allow: Some(settings.allow.clone()),
            ..Egress::default()
        };
        profile.default = profile.grant(&default).map_err(|error| bad(&error))?;
        Ok(profile)
    }

    pub fn ceiling(&self) -> &Policy {
        &self.ceiling
    }

    /// The policy for a request, which is refused if it asks for more than the ceiling allows.
    pub fn grant(&self, egress: &Egress) -> Result<Arc<Policy>> {
        let allow = egress.allow.as_deref().unwrap_or_default();
        if allow.len() + egress.deny.len() + egress.secrets.len() > MOST_RULES {
            return Err(Code::Invalid.because(format!("a policy may have {MOST_RULES} rules")));
        }
        let secrets = egress
            .secrets
            .iter()
            .flat_map(|it| [&it.host, &it.header, &it.value]);
        let texts = allow.iter().chain(&egress.deny).chain(secrets);
        if texts.map(String::len).sum::<usize>() > MOST_BYTES {
            return Err(
                Code::Invalid.because(format!("the policy is over {} KiB", MOST_BYTES >> 10))
            );
        }
        for rule in allow {
            if !self.ceiling.covers(rule)? {
                let detail = format!("the rule {rule:?} goes beyond this key's ceiling");
                return Err(Code::Forbidden.because(detail));
            }
        }
        self.policy(egress)
    }

    /// Leaves out whatever the ceiling doesn't allow, which may have been lowered since.
    pub fn policy(&self, egress: &Egress) -> Result<Arc<Policy>> {
        if *egress == Egress::default() {
            return Ok(self.default.clone());
        }
        let mut policy = self.ceiling.clone();
        policy.narrow(egress.allow.as_ref().unwrap_or(&self.settings.allow))?;
        for rule in &egress.deny {
            policy.deny(rule)?;
        }
        for HeaderSecret {
            host,
            header,
            value,
        } in &egress.secrets
        {
            policy.secret(host, header, &Secret::new(value))?;
        }
        Ok(policy.into())
    }
}
