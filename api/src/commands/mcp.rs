//! `spacelet mcp`.

use std::path::PathBuf;

use clap::Args;

use crate::failure::Result;
use spacelet_server::config::DEFAULT_PROFILE;
use spacelet_server::{Config, mcp};

#[derive(Args)]
pub struct Arguments {
    /// The system that the sandbox starts from
    #[arg(long, value_name = "NAME", default_value = mcp::PREFERRED_TEMPLATE)]
    template: String,
    /// Allow NAME, *.NAME, an address, a range or *, on ports 80 and 443 or on :PORTS; may be repeated
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Read templates and the default profile from a server's TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    crate::hosting::run_private(
        || config(arguments),
        async |server| {
            mcp::serve_stdio(server, &arguments.template).await?;
            Ok(0)
        },
    )
}

fn config(arguments: &Arguments) -> Result<Config> {
    let (mut config, name) = (
        Config::load(arguments.config.as_deref())?,
        &arguments.template,
    );
    let settings = config.templates.remove(name).unwrap_or_default();
    config.templates = [(name.clone(), settings)].into();
    let profile = config.profiles.entry(DEFAULT_PROFILE.into()).or_default();
    profile.allow.extend(arguments.allow.iter().cloned());
    // Its background processes should go on for as long as the client does.
    profile.timeout = profile.max_timeout;
    Ok(config)
}
