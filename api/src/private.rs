//! The settings of a server that has one user and keeps nothing: `serve --private`, `mcp` or a batch.

use std::num::NonZeroU32;

use spacelet_server::config::{DEFAULT_PROFILE, ProfileConfig, Size};
use spacelet_server::{Config, Options, Settings};
use spacelet_vmm::{BUILT_IN_TEMPLATES, Home, Mount};
use tempfile::TempDir;

use crate::failure::Result;
use crate::server;

/// More than any machine has, and far from overflowing.
const UNLIMITED: Size = Size(1 << 56);

const MAX_BODY_BYTES: u64 = 256 << 20;

pub struct PrivateServer {
    pub settings: Settings,
    /// The first key's secret.
    pub key: String,
    /// Dropping it deletes the server's data.
    pub data_folder: TempDir,
}

impl PrivateServer {
    /// Every sandbox gets `mounts`.
    pub fn new(mut config: Config, mounts: Vec<Mount>) -> Result<Self> {
        // Beside the cache, so that saves can share files with it.
        let parent = Home::from_env()?.folder().join("private");
        let data_folder = spacelet_server::temporary_data_folder(&parent)?;
        config.database = None;
        config.blobs = None;
        config.data = Some(data_folder.path().into());
        let options = Options {
            mounts,
            ..server::options()?
        };
        let settings = Settings::new(config, options)?;
        Ok(Self {
            key: settings.ensure_first_key(None)?.unwrap_or_default(),
            settings,
            data_folder,
        })
    }
}

/// A config that allows what `spacelet run` does: any template, any size, and no reserved disk space.
pub fn default_config() -> Result<Config> {
    let mut config = Config::load(None)?;
    config.templates = BUILT_IN_TEMPLATES
        .map(|(name, _)| (name.into(), Default::default()))
        .into();
    config.allow_builds = true;
    config.limits.disk.get_or_insert(UNLIMITED);
    config.limits.body.0 = config.limits.body.0.max(MAX_BODY_BYTES);
    let profile = default_profile(&mut config);
    profile.max_memory = UNLIMITED;
    profile.max_disk = UNLIMITED;
    profile.requests_per_second = NonZeroU32::MAX;
    // Sandboxes end with their user's program anyway.
    profile.timeout = profile.max_timeout;
    Ok(config)
}

pub fn default_profile(config: &mut Config) -> &mut ProfileConfig {
    config.profiles.entry(DEFAULT_PROFILE.into()).or_default()
}
