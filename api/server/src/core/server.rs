//! Opens the core's parts, and connects them.

use std::sync::Arc;
use std::time::Duration;

use spacelet_store::FileLock;
use spacelet_vmm::Store;
use spacelet_vmm::host::Clock;
use tokio::task::JoinSet;

use super::admission::Admission;
use super::client_folders::ClientFolders;
use super::cluster::{CLUSTER_FOLDER, Cluster};
use super::key_metrics;
use super::keys::{Key, Keys};
use super::launcher::Launcher;
use super::metrics::Metrics;
use super::mounts::Mounts;
use super::ready::ReadySandboxes;
use super::record_store::Stores;
use super::records::SandboxState;
use super::rewound::RewoundSandboxes;
use super::sandboxes::Sandboxes;
use super::saves::{SAVES_FOLDER, SaveStore};
use super::settings::{LinkTrace, Settings};
use super::snapshots::Snapshots;
use super::templates::{self, Builds, Templates};
use super::volumes::Volumes;
use super::webhooks::Webhooks;
use crate::sync::run_detached;
use crate::{Config, Result};

/// The state that all the adapters share.
pub struct Server {
    pub(crate) config: Config,
    /// `None` for a single server.
    pub(crate) cluster: Option<Arc<Cluster>>,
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
    pub(crate) link_trace: Option<LinkTrace>,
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
            cluster_stores,
            folder_lock,
        } = settings;
        let mut stores = Stores {
            folder: data_folder,
            cluster: None,
        };
        if let Some(cluster_stores) = cluster_stores {
            stores.folder.push(CLUSTER_FOLDER);
            let cluster = Cluster::new(
                config.cluster.clone(),
                options.cluster,
                cluster_stores,
                &stores.folder,
            );
            stores.cluster = Some(cluster?);
        }
        let keys = Keys::open(&stores, profiles)?;
        let webhooks = Webhooks::open(&stores, &keys, options.network.clone())?;
        let admission = Admission::new(&config.limits);
        let templates = Templates::open(
            &stores,
            &config,
            &options.jail,
            admission.disk.clone(),
            keys.clone(),
        )?;
        let metrics = Arc::new(Metrics::default());
        let store = Store::open(stores.folder.join(SAVES_FOLDER))?
            .jail(options.jail.clone())
            .cpu_baseline(config.cpu_baseline);
        let saves = SaveStore::new(store, &stores, admission.disk.clone())?;
        let mounts = Arc::new(Mounts {
            volumes: Volumes::open(&stores, &keys, admission.disk.clone())?,
            client_folders: ClientFolders::default(),
            common: options.mounts,
            jail: options.jail,
        });
        let snapshots = Snapshots::open(&stores, saves.clone(), &mounts)?;
        let builds = Builds::open(
            &stores.folder,
            &config,
            options.network.clone(),
            templates.clone(),
            snapshots.clone(),
            admission.clone(),
        )?;
        let ready = ReadySandboxes::new(config.limits.ready, admission.clone());
        let sandboxes = Sandboxes::new(
            &stores,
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
        sandboxes.load()?;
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
            cluster: stores.cluster,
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
            link_trace: options.link_trace,
            clock: options.clock,
            run_timeout: options.run_timeout,
            _folder_lock: folder_lock,
        }))
    }

    /// Ends the streams of lifecycle events, and gives the webhooks a moment for the last ones.
    pub(crate) async fn close_events(&self) {
        self.sandboxes.events.log.close();
        self.keys.all().iter().for_each(|key| key.events.close());
        self.webhooks.finish().await;
    }

    /// In a cluster, applies the other servers' changes to keys, snapshots, templates and volumes.
    pub(crate) async fn catch_up(&self) -> Result<()> {
        match &self.cluster {
            Some(cluster) => cluster.feed.catch_up().await,
            None => Ok(()),
        }
    }

    /// In a cluster, brings the logs of events up to date.
    pub(crate) async fn exchange_events(&self) -> Result<()> {
        let sandboxes = self.sandboxes.clone();
        run_detached(async move { sandboxes.events.exchange().await }).await
    }

    /// In a cluster, reads what `keys` have used and stored on the other servers.
    pub(crate) async fn refresh_usage(&self, keys: &[Arc<Key>]) -> Result<()> {
        let Some(cluster) = &self.cluster else {
            return Ok(());
        };
        let meters = keys.iter().map(|key| (key.id().into(), key.usage.clone()));
        self.keys.usage.refresh(cluster, meters.collect()).await?;
        let ids = Vec::from_iter(keys.iter().map(|key| key.id().into()));
        self.sandboxes.refresh_disk_use(&ids).await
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
                if let Some(cluster) = &self.cluster {
                    cluster.register_metrics(registry);
                }
                key_metrics::register(registry, &keys, &sandboxes, &self.admission.disk, is_listed)
            },
        )
    }
}
