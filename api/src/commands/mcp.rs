//! `spacelet mcp`: a server with no port, which keeps nothing.

use std::path::PathBuf;

use clap::Args;
use spacelet_server::config::DEFAULT_PROFILE;
use spacelet_server::{Config, Settings, mcp};
use spacelet_vmm::Home;

use crate::failure::Result;
use crate::host::{self, Host};
use crate::server;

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
    let serve = async |server| mcp::serve_stdio(server, &arguments.template).await;
    if spacelet_emulator::has_link() {
        let (settings, _link) = server::inner_settings(drop)?;
        return server::run(settings, serve);
    }
    let mut config = load_config(arguments)?;
    // Beside the cache, so that saves can share files with it.
    let parent = Home::from_env()?.folder().join("private");
    let data_folder = spacelet_server::temporary_data_folder(&parent)?;
    config.data = Some(data_folder.path().into());
    let settings = Settings::new(config, server::options()?)?;
    settings.ensure_first_key(None)?;
    match host::choose()? {
        Host::Native => server::run(settings, serve),
        Host::Emulated(emulated) => server::run_emulated(&settings, &emulated, None),
    }
}

fn load_config(arguments: &Arguments) -> Result<Config> {
    let mut config = Config::load(arguments.config.as_deref())?;
    let name = &arguments.template;
    let settings = config.templates.remove(name).unwrap_or_default();
    config.templates = [(name.clone(), settings)].into();
    let profile = config.profiles.entry(DEFAULT_PROFILE.into()).or_default();
    profile.allow.extend(arguments.allow.iter().cloned());
    // The sandbox's background processes should go on for as long as the client does.
    profile.timeout = profile.max_timeout;
    Ok(config)
}
