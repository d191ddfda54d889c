//! The network's flags, and the policy that they describe.

use std::path::PathBuf;

use clap::Args;
use spacelet_server::load_policy;
use spacelet_vmm::proxy::{Policy, PolicyInputs};

use super::publish::PortMapping;
use crate::failure::{Failure, Result};

#[derive(Args)]
#[group(id = "network")]
#[command(next_help_heading = "Network")]
pub struct Arguments {
    /// Allow NAME, *.NAME, an address, a range or *, on ports 80 and 443 or on :PORTS; may be repeated
    #[arg(long, value_name = "RULE")]
    pub allow: Vec<String>,
    /// Deny these, whatever allows them; may be repeated
    #[arg(long, value_name = "RULE")]
    pub deny: Vec<String>,
    /// Use this address for a name, which must be allowed too; may be repeated
    #[arg(long, value_name = "NAME=ADDRESS", value_parser = name_and_address)]
    resolve: Vec<(String, String)>,
    /// Read rules, secrets and limits from a TOML file, to which the flags add
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Pass connections to a port here, on loopback by default, into the sandbox; may be repeated
    #[arg(long, value_name = "[[ADDRESS:]HOST_PORT:]GUEST_PORT")]
    pub publish: Vec<PortMapping>,
    /// Append every verdict to a file, as lines of JSON
    #[arg(long, value_name = "FILE")]
    pub(super) audit: Option<PathBuf>,
}

fn name_and_address(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, address)| (name.into(), address.into()))
        .ok_or("give a name and an address, such as db.test=10.0.0.5")
}

impl Arguments {
    pub fn policy(&self, inputs: &mut PolicyInputs) -> Result<Policy> {
        let mut policy = match &self.policy {
            Some(path) => load_policy(path, inputs)?,
            None => Policy::default(),
        };
        let invalid = |flag| move |error| Failure::usage(format!("{flag}: {error}"));
        for rule in &self.allow {
            policy.allow(rule).map_err(invalid("--allow"))?;
        }
        for rule in &self.deny {
            policy.deny(rule).map_err(invalid("--deny"))?;
        }
        for (name, address) in &self.resolve {
            policy
                .resolve(name, address)
                .map_err(invalid("--resolve"))?;
        }
        policy.use_host_proxy(inputs);
        Ok(policy)
    }
}
