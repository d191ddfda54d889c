//! `spacelet mcp`: a server with no port, which keeps nothing.

use std::path::{Path, PathBuf};
use std::{env, fs};

use clap::Args;
use spacelet_server::config::DEFAULT_PROFILE;
use spacelet_server::{Config, Options, Settings, mcp};
use spacelet_vmm::Home;

use crate::failure::{Failure, Result};
use crate::host::{self, Host};
use crate::mounts::{self, MountArgument};
use crate::server;

#[derive(Args)]
pub struct Arguments {
    /// The system that the sandbox starts from
    #[arg(long, value_name = "NAME", default_value = mcp::PREFERRED_TEMPLATE)]
    template: String,
    /// Allow NAME, *.NAME, an address, a range or *, on ports 80 and 443 or on :PORTS; may be repeated
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Let the model use a folder of this machine, read-only unless rw is given; may be repeated [GUEST's default: /workspace]
    #[arg(long = "mount", value_name = "HOST[:GUEST][:ro|:rw]")]
    mounts: Vec<MountArgument>,
    /// Read templates and the default profile from a server's TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let serve = async |server| mcp::serve_stdio(server, &arguments.template).await;
    if spacelet_emulator::has_link() {
        let (settings, _link) = server::inner_settings(&arguments.mounts, drop)?;
        return server::run(settings, serve);
    }
    let mut config = load_config(arguments)?;
    arguments
        .mounts
        .iter()
        .try_for_each(check_relative_source)?;
    let mounts = mounts::open_all(&arguments.mounts)?;
    // Beside the cache, so that saves can share files with it.
    let parent = Home::from_env()?.folder().join("private");
    let data_folder = spacelet_server::temporary_data_folder(&parent)?;
    config.data = Some(data_folder.path().into());
    let options = Options {
        mounts,
        ..server::options()?
    };
    let settings = Settings::new(config, options)?;
    for secret in settings.policy_inputs().secret_files() {
        refuse_to_expose(secret, &arguments.mounts)?;
    }
    settings.ensure_first_key(None)?;
    match host::choose()? {
        Host::Native => server::run(settings, serve),
        Host::Emulated(emulated) => server::run_emulated(&settings, &emulated, None),
    }
}

/// Some clients start their servers in `/` or in the home folder, where `.` is no project.
fn check_relative_source(mount: &MountArgument) -> Result<()> {
    let folder = fs::canonicalize(&mount.source).unwrap_or_default();
    let home = env::home_dir().and_then(|home| home.canonicalize().ok());
    if mount.source.is_relative() && (folder == Path::new("/") || home.as_ref() == Some(&folder)) {
        return Err(Failure::usage(format!(
            "{:?} is {folder:?} here; give --mount an absolute path",
            mount.source
        )));
    }
    Ok(())
}

fn refuse_to_expose(secret: &Path, mounts: &[MountArgument]) -> Result<()> {
    let canonical = fs::canonicalize(secret).unwrap_or_default();
    let includes = |mount: &&MountArgument| mount.guest_path_of(&canonical).is_some();
    match mounts.iter().find(includes) {
        Some(MountArgument { source, .. }) => Err(Failure::usage(format!(
            "{secret:?} holds a secret of the policy, and {source:?} would bring it into the sandbox; move it elsewhere"
        ))),
        None => Ok(()),
    }
}

fn load_config(arguments: &Arguments) -> Result<Config> {
    let mut config = Config::load(arguments.config.as_deref())?;
    let name = &arguments.template;
    let settings = config.templates.remove(name).unwrap_or_default();
    config.templates = [(name.clone(), settings)].into();
    // The one client's sandbox is seldom replaced.
    config.limits.ready = 0;
    let profile = config.profiles.entry(DEFAULT_PROFILE.into()).or_default();
    profile.allow.extend(arguments.allow.iter().cloned());
    // The sandbox's background processes should go on for as long as the client does.
    profile.timeout = profile.max_timeout;
    Ok(config)
}
