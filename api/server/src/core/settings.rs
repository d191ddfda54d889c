//! Everything that a server is opened with, checked before anything slow happens.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use spacelet_store::{FileLock, LockMode, create_private_folder};
use spacelet_vmm::host::Clock;
use spacelet_vmm::proxy::{Network, Policy, PolicyInputs};
use spacelet_vmm::{Jail, Mount, Program, TemplateBuilder, mirror_policy};
use tempfile::TempDir;

use super::cluster::{ClusterOptions, ClusterStores};
use super::egress::Egress;
use super::import::{self, Imported};
use super::launcher::PrepareTemplate;
use super::profile::Profile;
use super::templates::Catalog;
use super::{cluster_set_up, first_key, keys};
use crate::{Code, Config, Result};

const MAX_SET_UP_TIME: Duration = Duration::from_secs(3600);

/// Gets a request's span before that is entered. It may change the headers, which another server of a
/// cluster then gets.
pub type LinkTrace = Arc<dyn Fn(&tracing::Span, &mut axum::http::HeaderMap) + Send + Sync>;

/// What the embedding program decides, as opposed to the operator's [`Config`].
pub struct Options {
    /// The workers' jail. The config's limits for each sandbox are added to it.
    pub jail: Jail,
    /// The network that sandboxes reach, in place of the system's.
    pub network: Option<Arc<dyn Network>>,
    /// Files and variables that the profiles' policies name, if another process has read them.
    pub policy_inputs: PolicyInputs,
    /// The kind of time that reports say they were measured in.
    pub clock: Clock,
    /// The timeout of a single run whose request gives none.
    pub run_timeout: Duration,
    /// Mounts that every sandbox of every key gets. No request can name a folder of the host.
    pub mounts: Vec<Mount>,
    /// Called before a request opens a template, for a process that can't build its root disk.
    pub prepare_template: Option<PrepareTemplate>,
    /// Ties each request's span to the trace that its headers name.
    pub link_trace: Option<LinkTrace>,
    /// Only a server in a cluster uses these.
    pub cluster: ClusterOptions,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            jail: Jail::default(),
            network: None,
            policy_inputs: PolicyInputs::default(),
            clock: Clock::Native,
            run_timeout: Program::DEFAULT_TIMEOUT,
            mounts: Vec::new(),
            prepare_template: None,
            link_trace: None,
            cluster: ClusterOptions::default(),
        }
    }
}

/// A checked config with its profiles loaded, ready for [`Server::open`](crate::Server::open).
pub struct Settings {
    pub(super) config: Config,
    pub(super) options: Options,
    pub(super) data_folder: PathBuf,
    pub(super) profiles: BTreeMap<String, Arc<Profile>>,
    pub(super) cluster_stores: Option<ClusterStores>,
    pub(super) folder_lock: Option<FileLock>,
}

/// A template that the config names.
pub struct ConfiguredTemplate {
    /// The name that clients ask for.
    pub name: String,
    /// Builds and opens the template.
    pub builder: TemplateBuilder,
    /// Whether the server opens it at the start, and so can't run without it.
    pub opens_at_start: bool,
}

impl Settings {
    /// Checks the profiles and the templates' sizes, and locks the data folder.
    pub fn new(config: Config, options: Options) -> Result<Self> {
        let mut settings = Self::already_locked(config, options)?;
        for ConfiguredTemplate { name, builder, .. } in settings.templates()? {
            builder.check().map_err(|error| {
                Code::Invalid.because(format!("the template {name:?}: {error}"))
            })?;
        }
        settings.folder_lock = Some(lock_folder(&settings.data_folder)?);
        Ok(settings)
    }

    /// For a server whose parent process has called [`new`](Self::new), and holds the lock for it.
    pub fn already_locked(config: Config, mut options: Options) -> Result<Self> {
        let mut profiles = BTreeMap::new();
        for (name, settings) in &config.profiles {
            let profile = Profile::load(name, settings, &mut options.policy_inputs)?;
            profiles.insert(name.clone(), Arc::new(profile));
        }
        config.mirrors()?;
        options.jail = config.limit_jail(options.jail)?;
        Ok(Self {
            data_folder: config.data_folder()?,
            cluster_stores: ClusterStores::new(&config, &options.cluster)?,
            config,
            options,
            profiles,
            folder_lock: None,
        })
    }

    /// The config that was checked.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The absolute path of the folder of keys, records, volumes and saved sandboxes.
    pub fn data_folder(&self) -> &Path {
        &self.data_folder
    }

    /// `None` unless the config makes the server one of a cluster.
    pub fn cluster_stores(&self) -> Option<&ClusterStores> {
        self.cluster_stores.as_ref()
    }

    /// The files and variables that were read for the profiles' policies.
    pub fn policy_inputs(&self) -> &PolicyInputs {
        &self.options.policy_inputs
    }

    /// The mounts that every sandbox gets.
    pub fn mounts(&self) -> &[Mount] {
        &self.options.mounts
    }

    /// The templates that the config names.
    pub fn templates(&self) -> Result<Vec<ConfiguredTemplate>> {
        let catalog = Catalog::new(&self.config, &self.options.jail)?;
        Ok(catalog
            .configured()
            .iter()
            .map(|offered| ConfiguredTemplate {
                name: offered.name.clone(),
                builder: offered.builder(),
                opens_at_start: offered.opens_at_start(),
            })
            .collect())
    }

    /// Policies that together allow all that any request could be granted.
    pub fn ceiling_policies(&self) -> Result<Vec<Arc<Policy>>> {
        let mut policies = Vec::new();
        for profile in self.profiles.values() {
            policies.push(profile.ceiling.clone().into());
            if self.config.allow_builds {
                policies.push(profile.build_ceiling.clone().into());
                policies
                    .push(mirror_policy(&profile.build_ceiling, &self.config.mirrors()?)?.into());
            }
        }
        Ok(policies)
    }

    /// Each profile's policy for a sandbox whose request names no rules.
    pub fn default_policies(&self) -> Result<Vec<Arc<Policy>>> {
        self.profiles
            .values()
            .map(|profile| profile.policy(&Egress::default()))
            .collect()
    }

    /// Stores `given` as the first key. If none is given or stored, makes one and returns its secret.
    ///
    /// In a cluster, this also checks the bucket and brings the database's schema up to date.
    pub fn ensure_first_key(&self, given: Option<String>) -> Result<Option<String>> {
        let Some(stores) = &self.cluster_stores else {
            return first_key::ensure_first_key(&self.data_folder, given);
        };
        import::check_not_needed(&self.data_folder)?;
        cluster_set_up::with_stores(stores, async |database, _| {
            cluster_set_up::ensure_first_key(&database, given).await
        })
    }

    /// Copies what a single server has kept in the data folder into the config's cluster.
    pub fn import_into_cluster(&self) -> Result<Imported> {
        let stores = self.cluster_stores.as_ref().ok_or_else(|| {
            Code::Invalid.because("the config names no cluster; give it `database` and `blobs`")
        })?;
        cluster_set_up::with_stores(stores, async |database, blobs| {
            import::import(&self.data_folder, &self.config, database, blobs).await
        })
    }
}

/// Makes a data folder in `parent` for a server that keeps nothing.
///
/// It also deletes the folders there that killed servers have left behind.
pub fn temporary_data_folder(parent: &Path) -> Result<TempDir> {
    let failed = |error| Code::Internal.because(format!("cannot set up the server: {error}"));
    create_private_folder(parent).map_err(failed)?;
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        // A server locks its folder before it stores a key, so a new folder without keys may be in use.
        let modified = entry.metadata().and_then(|folder| folder.modified());
        let is_old =
            modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > MAX_SET_UP_TIME));
        if (is_old || entry.path().join(keys::KIND).exists()) && lock_folder(&entry.path()).is_ok()
        {
            _ = fs::remove_dir_all(entry.path());
        }
    }
    tempfile::tempdir_in(parent).map_err(failed)
}

fn lock_folder(data: &Path) -> Result<FileLock> {
    create_private_folder(data)
.and_then(|()| FileLock::file(&data.join("lock"), LockMode::TryExclusive))
.map_err(|error| Code::Invalid.because(match error.kind() {
ErrorKind::WouldBlock => format!("another server is using the data folder {data:?}; stop it, or set SPACELET_DATA"),
_ => format!("cannot use the data folder {data:?}: {error}"),
}))
}
