//! `spacelet policy`.

use std::path::PathBuf;

use clap::Subcommand;
use spacelet_server::load_policy;
use spacelet_vmm::proxy::PolicyInputs;

use crate::console::print;
use crate::failure::{Failure, Result};

#[derive(Subcommand)]
pub enum Action {
    /// Say whether a policy file allows each destination, and why, without looking anything up
    Check {
        /// The policy, in TOML
        file: PathBuf,
        /// Where a sandbox might connect; a bare host means port 443
        #[arg(value_name = "HOST:PORT", required = true)]
        destinations: Vec<String>,
    },
}

/// Exits with 0 whatever the verdicts.
pub fn main(Action::Check { file, destinations }: &Action) -> Result<u8> {
    let policy = load_policy(file, &mut PolicyInputs::default())?;
    let line = |destination: &String| {
        let verdict = policy.check(destination).map_err(Failure::usage)?;
        Ok(format!("{verdict}\n"))
    };
    print(destinations.iter().map(line).collect::<Result<String>>()?)?;
    Ok(0)
}
