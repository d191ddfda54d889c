//! Opens the core's parts, and connects them.

use std::sync::Arc;
use std::time::Duration;

use spacelet_store::FileLock;
use spacelet_vmm::Store;
use spacelet_vmm::host::Clock;
use tokio::task::JoinSet;

use super::admission::Admission;
use super::client_folders::ClientFolders;
use super::key_metrics;
use super::keys::{Key, Keys};
use super::launcher::Launcher;
use super::metrics::Metrics;
use super::mounts::Mounts;
use super::ready::ReadySandboxes;
use super::records::SandboxState;
use super::rewound::RewoundSandboxes;
use super::sandboxes::Sandboxes;
use super::saves::SaveStore;
use super::settings::Settings;
use super::snapshots::Snapshots;
use super::templates::{self, Builds, Templates};
use super::volumes::Volumes;
use super::webhooks::Webhooks;
use crate::{Config, Result};

/// The state that all the adapters share.
pub struct Server {
    pub(crate) config: Config,
    pub(crate) keys: Arc<Keys>,
    pub(crate) templates: Arc<Templates>,
    pub(crate) builds: Arc<Builds>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) mounts: Arc<Mounts>,
    pub(crate) snapshots: Arc<Snapshots>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) ready: Arc<ReadySandboxes>,
    pub(crate) rewound: Arc<RewoundSandboxes>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) webhooks: Arc<Webhooks>,
    pub(crate) clock: Clock,
    /// The timeout of a single run whose request gives none.
    pub(crate) run_timeout: Duration,
    _maintenance: JoinSet<()>,
    _folder_lock: Option<FileLock>,
}

impl Server {
    /// Reads the data folder, and starts the tasks that enforce timeouts until the server is dropped.
    ///
    /// Call it inside a tokio runtime. Each single run holds one of that runtime's blocking threads.
    pub fn open(settings: Settings) -> Result<Arc<Self>> {
        let Settings {
            config,
            options,
            data_folder,
            profiles,
            folder_lock,
        } = settings;
        let keys = Keys::open(&data_folder, profiles)?;
        let webhooks = Webhooks::open(&data_folder, &keys, options.network.clone())?;
        let admission = Admission::new(&config.limits);
        let templates = Templates::open(
            &data_folder,
            &config,
            &options.jail,
            admission.disk.clone(),
            keys.clone(),
        )?;
        let metrics = Arc::new(Metrics::default());
        let store = Store::open(data_folder.join("saved"))?.jail(options.jail);
        let saves = SaveStore::new(store, &data_folder, admission.disk.clone())?;
        let mounts = Arc::new(Mounts {
            volumes: Volumes::open(&data_folder, &keys, admission.disk.clone())?,
            client_folders: ClientFolders::default(),
            common: options.mounts,
        });
        let snapshots = Snapshots::open(&data_folder, saves.clone(), &mounts)?;
        let builds = Builds::open(
            &data_folder,
            &config,
            options.network.clone(),
            templates.clone(),
            snapshots.clone(),
            admission.clone(),
        )?;
        let ready = ReadySandboxes::new(config.limits.ready, admission.clone());
        let sandboxes = Sandboxes::new(
            &data_folder,
            admission.clone(),
            templates.clone(),
            snapshots.clone(),
            mounts.clone(),
            saves,
            Launcher::new(
                options.prepare_template,
                options.network,
                metrics.clone(),
                ready.clone(),
            ),
        )?;
        sandboxes.load(&keys)?;
        let mut maintenance = sandboxes.start_maintenance();
        maintenance.spawn(keys.clone().store_usage_periodically());
        maintenance.spawn(mounts.volumes.clone().maintain());
        let rewound = Arc::new(RewoundSandboxes::new(config.limits.rewound));
        maintenance.spawn(ready.clone().maintain(rewound.clone()));
        maintenance.spawn(templates::maintain(
            templates.clone(),
            builds.clone(),
            config.limits.clone(),
        ));
        Ok(Arc::new(Self {
            _maintenance: maintenance,
            config,
            keys,
            templates,
            builds,
            admission,
            mounts,
            snapshots,
            sandboxes,
            ready,
            rewound,
            metrics,
            webhooks,
            clock: options.clock,
            run_timeout: options.run_timeout,
            _folder_lock: folder_lock,
        }))
    }

    /// Ends the streams of lifecycle events, and gives the webhooks a moment for the last ones.
    pub(crate) async fn close_events(&self) {
        self.sandboxes.events.close();
        self.keys.all().iter().for_each(|key| key.events.close());
        self.webhooks.finish().await;
    }

    pub(crate) fn volumes(&self) -> &Arc<Volumes> {
        &self.mounts.volumes
    }

    /// The metrics that `caller` may see, in OpenMetrics' text format. Reads all of `/proc`, and so blocks.
    pub(crate) fn encode_metrics(&self, caller: Arc<Key>) -> String {
        let mut sandboxes = self.sandboxes.all();
        let states: Vec<SandboxState> = sandboxes.iter().map(|entry| entry.state()).collect();
        let keys = if caller.is_admin() {
            self.keys.all()
        } else {
            sandboxes.retain(|entry| entry.key.id() == caller.id());
            vec![caller]
        };
        let is_listed = |name: &str| self.config.templates.contains_key(name);
        let ready = self.templates.catalog.ready_count();
        self.metrics.encode(
            &self.admission,
            &states,
            ready,
            self.rewound.count(),
            self.templates.catalog.open_count(),
            |registry| {
                key_metrics::register(registry, &keys, &sandboxes, &self.admission.disk, is_listed)
            },
        )
    }
}
