//! A key's profile: the limits on its sandboxes' timeouts, and the network that they may reach.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use spacelet_vmm::proxy::{Policy, PolicyInputs, Secret};
use spacelet_vmm::public_policy;

use super::egress::Egress;
use super::records::VmSize;
use crate::config::ProfileConfig;
use crate::{Code, Result, load_policy};

const MAX_RULES: usize = 1000;
const MAX_POLICY_BYTES: usize = 64 << 10;

/// The parts of a machine's size that a request chooses. Memory and disk are in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct SizeRequest {
    pub cpus: Option<u8>,
    pub memory: Option<u64>,
    pub disk: Option<u64>,
}

impl SizeRequest {
    pub fn applied_to(self, default: VmSize) -> VmSize {
        VmSize {
            cpus: self.cpus.unwrap_or(default.cpus),
            memory: self.memory.unwrap_or(default.memory),
            disk: self.disk.unwrap_or(default.disk),
        }
    }
}

pub struct Profile {
    pub settings: ProfileConfig,
    /// The most that any of the key's sandboxes may be allowed.
    pub ceiling: Policy,
    /// The most that any of its builds may reach.
    pub build_ceiling: Policy,
    default_policy: Arc<Policy>,
}

impl Profile {
    pub fn load(name: &str, settings: &ProfileConfig, inputs: &mut PolicyInputs) -> Result<Self> {
        let invalid = |cause: &dyn fmt::Display| {
            Code::Invalid.because(format!("the profile {name:?}: {cause}"))
        };
        let mut ceiling = Policy::default();
        match &settings.ceiling {
            Some(path) => ceiling = load_policy(path, inputs)?,
            None => _ = ceiling.allow("*:*").map_err(|error| invalid(&error))?,
        }
        let mut build_ceiling = settings
            .ceiling
            .as_ref()
            .map_or_else(public_policy, |_| ceiling.clone());
        for policy in [&mut ceiling, &mut build_ceiling] {
            policy.use_host_proxy(inputs);
        }
        if settings.timeout.0 > settings.max_timeout.0 {
            return Err(invalid(&"its timeout is over its max_timeout"));
        }
        let mut profile = Self {
            settings: settings.clone(),
            ceiling,
            build_ceiling,
            default_policy: Arc::default(),
        };
        let default = Egress {
            allow: Some(settings.allow.clone()),
            ..Egress::default()
        };
        profile.default_policy = profile
            .checked_policy(&default)
            .map_err(|error| invalid(&error))?;
        Ok(profile)
    }

    pub fn max_running(&self) -> u32 {
        self.settings.running.map_or(u32::MAX, NonZeroU32::get)
    }

    /// The requested size. Fails if a part is over both the key's maximum and `default`.
    pub fn size(&self, requested: SizeRequest, default: VmSize) -> Result<VmSize> {
        let size = requested.applied_to(default);
        let settings = &self.settings;
        for (unit, wanted, max) in [
            (
                "CPUs",
                size.cpus.into(),
                settings.max_cpus.max(default.cpus).into(),
            ),
            (
                "MiB of memory",
                size.memory >> 20,
                settings.max_memory.0.max(default.memory) >> 20,
            ),
            (
                "MiB of disk",
                size.disk >> 20,
                settings.max_disk.0.max(default.disk) >> 20,
            ),
        ] {
            if wanted > max {
                return Err(Code::Forbidden
                    .because(format!("{wanted} {unit} is over this key's limit of {max}")));
            }
        }
        Ok(size)
    }

    /// The requested timeout, or else the default. Fails if it is over the maximum.
    pub fn timeout_ms(&self, requested: Option<Duration>) -> Result<u64> {
        checked_millis(
            "timeout",
            requested.unwrap_or(self.settings.timeout.0),
            self.settings.max_timeout.0,
        )
    }

    /// Like [`timeout_ms`](Self::timeout_ms), but without the default.
    pub fn optional_timeout_ms(&self, requested: Option<Duration>) -> Result<Option<u64>> {
        requested
            .map(|timeout| self.timeout_ms(Some(timeout)))
            .transpose()
    }

    /// The requested retention, or else the maximum. Fails if it is over the maximum.
    pub fn retention_ms(&self, requested: Option<Duration>) -> Result<Option<u64>> {
        let max = self.settings.retention.map(|time| time.0);
        requested
            .or(max)
            .map(|time| checked_millis("retention", time, max.unwrap_or(Duration::MAX)))
            .transpose()
    }

    /// The policy for a request, which is refused if it asks for more than the ceiling allows.
    pub fn checked_policy(&self, egress: &Egress) -> Result<Arc<Policy>> {
        let allow = egress.allow.as_deref().unwrap_or_default();
        if allow.len() + egress.deny.len() + egress.secrets.len() > MAX_RULES {
            return Err(Code::Invalid.because(format!("a policy may have {MAX_RULES} rules")));
        }
        let secrets = egress
            .secrets
            .iter()
            .flat_map(|secret| [&secret.host, &secret.header, &secret.value]);
        let texts = allow.iter().chain(&egress.deny).chain(secrets);
        if texts.map(String::len).sum::<usize>() > MAX_POLICY_BYTES {
            return Err(
                Code::Invalid.because(format!("the policy is over {} KiB", MAX_POLICY_BYTES >> 10))
            );
        }
        for rule in allow {
            if !self.ceiling.covers(rule)? {
                return Err(Code::Forbidden
                    .because(format!("the rule {rule:?} goes beyond this key's ceiling")));
            }
        }
        self.policy(egress)
    }

    /// The policy for stored rules. The ceiling may have been lowered since they were checked, so
    /// whatever it no longer allows is left out.
    pub fn policy(&self, egress: &Egress) -> Result<Arc<Policy>> {
        if *egress == Egress::default() {
            return Ok(self.default_policy.clone());
        }
        let mut policy = self.ceiling.clone();
        policy.narrow(egress.allow.as_ref().unwrap_or(&self.settings.allow))?;
        for rule in &egress.deny {
            policy.deny(rule)?;
        }
        for secret in &egress.secrets {
            policy.secret(&secret.host, &secret.header, &Secret::new(&secret.value))?;
        }
        Ok(policy.into())
    }
}

fn checked_millis(what: &str, time: Duration, max: Duration) -> Result<u64> {
    if time > max {
        return Err(Code::Invalid.because(format!(
            "the {what} is {time:?}, but this key's may be at most {max:?}"
        )));
    }
    Ok(millis(time))
}

pub fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}
