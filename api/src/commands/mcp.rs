//! `spacelet mcp`: a server with no port, which keeps nothing.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use clap::Args;
use spacelet_server::config::DEFAULT_TEMPLATE;
use spacelet_server::{Config, mcp};
use spacelet_vmm::Home;

use crate::console::say;
use crate::failure::{Failure, Result};
use crate::host::{self, Host};
use crate::mounts::{self, MountArgument};
use crate::private::{PrivateServer, default_profile};
use crate::server;

#[derive(Args)]
pub struct Arguments {
    /// The system that the sandbox starts from [default: data, or base if this machine can't build that]
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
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
    let serve = |settings, template: &str| {
        server::run(settings, async |server| {
            mcp::serve_stdio(server, template).await.map(|()| 0)
        })
    };
    if spacelet_emulator::has_link() {
        let (settings, template, _link) =
            server::inner_settings::<String>(&arguments.mounts, drop)?;
        return serve(settings, &template);
    }
    let template = match (&arguments.template, &arguments.config) {
        (Some(name), _) => name.clone(),
        // The config may give that name to another template.
        (None, Some(_)) => mcp::PREFERRED_TEMPLATE.into(),
        (None, None) => default_template()?,
    };
    let config = load_config(arguments, &template)?;
    arguments
        .mounts
        .iter()
        .try_for_each(check_relative_source)?;
    let mounts = mounts::open_all(&arguments.mounts)?;
    let PrivateServer {
        settings,
        data_folder: _data_folder,
        ..
    } = PrivateServer::new(config, mounts)?;
    for secret in settings.policy_inputs().secret_files() {
        refuse_to_expose(secret, &arguments.mounts)?;
    }
    match host::choose()? {
        Host::Native => serve(settings, &template),
        Host::Emulated(emulated) => {
            server::build_templates(&settings, |_| true)?;
            server::run_emulated(&settings, &emulated, None, template)
        }
    }
}

fn default_template() -> Result<String> {
    let cache = Home::from_env()?.cache();
    let recipe = &spacelet_image::DATA;
    let key = recipe.key();
    let is_available = cache.find(&key).is_some()
        || cache
            .find_shipped(&key)
            .map_err(Failure::internal)?
            .is_some()
        || (recipe.missing_packages().is_empty() && may_run_mmdebstrap());
    if is_available {
        return Ok(mcp::PREFERRED_TEMPLATE.into());
    }
    say(
        "using the template base, which has no pandas or matplotlib; `spacelet setup --template data` says what data needs",
    );
    Ok(DEFAULT_TEMPLATE.into())
}

/// A user other than root needs user namespaces, and a range of subordinate ids.
fn may_run_mmdebstrap() -> bool {
    let mut trial = Command::new("mmdebstrap");
    trial.args(["--unshare-helper", "true"]);
    rustix::process::geteuid().is_root() || trial.output().is_ok_and(|ran| ran.status.success())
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

fn load_config(arguments: &Arguments, name: &str) -> Result<Config> {
    let mut config = Config::load(arguments.config.as_deref())?;
    let settings = config.templates.remove(name).unwrap_or_default();
    config.templates = [(name.into(), settings)].into();
    // The one client's sandbox is seldom replaced.
    config.limits.ready = 0;
    let profile = default_profile(&mut config);
    profile.allow.extend(arguments.allow.iter().cloned());
    // The sandbox's background processes should go on for as long as the client does.
    profile.timeout = profile.max_timeout;
    Ok(config)
}
