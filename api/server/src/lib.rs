//! Spacelet's server, as a library: one registry of sandboxes behind the `/v1` API, the E2B
//! protocol and MCP.
//!
//! Check a [`Config`] into [`Settings`], [open](Server::open) a [`Server`] with them, and then call
//! [`serve`] or [`mcp::serve_stdio`]. The server runs on its caller's multi-threaded tokio runtime
//! and logs through `tracing`. It prints nothing, handles no signals and never exits.

mod admission;
mod census;
pub mod config;
mod disk;
mod disk_ledger;
mod e2b;
mod held;
mod keys;
mod listener;
pub mod mcp;
mod metrics;
mod origin;
mod ports;
#[allow(
    missing_docs,
    reason = "comments on these types go into the OpenAPI file"
)]
mod problem;
mod profile;
mod registry;
#[allow(
    missing_docs,
    reason = "comments on these types go into the OpenAPI file"
)]
pub mod report;
mod router;
mod secret;
mod serving;
mod settings;
mod sharing;
mod templates;
pub mod units;
mod unread;
mod user_files;
#[allow(
    missing_docs,
    reason = "comments on these types go into the OpenAPI file"
)]
pub mod v1;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use spacelet_vmm::Store;
use spacelet_vmm::internal::Home;
use spacelet_vmm::proxy::Network;
use tracing::Instrument;

use self::admission::Admission;
pub use self::config::Config;
use self::disk::Shelf;
use self::keys::{Caller, Key, Keys};
pub use self::listener::{Listener, crypto_provider};
use self::metrics::Metrics;
pub use self::problem::{Code, Problem, Result};
use self::profile::{Egress, HeaderSecret};
use self::registry::{
    Entry, Kept, Lease, OnTimeout, Reach, Record, Resumption, Snapshot, Spec, State,
};
use self::report::Clock;
pub use self::serving::{Clients, serve};
pub use self::settings::{ConfiguredTemplate, Options, Settings, temporary_data_folder};
use self::sharing::Shares;
pub use self::templates::NO_CGROUP;
use self::templates::Templates;
pub use self::user_files::{load_policy, unreadable};

/// All that the interfaces share. Its methods are in `registry/`.
pub struct Server {
    config: Config,
    keys: Keys,
    templates: Templates,
    shares: Shares,
    metrics: Metrics,
    /// Held by the one build that may be under way.
    building: Arc<tokio::sync::Mutex<()>>,
    admission: Admission,
    replays: v1::Replays,
    listings: v1::Listings,
    store: Store,
    data_folder: PathBuf,
    /// Where running sandboxes' disks are.
    scratch_folder: PathBuf,
    /// In place of the system's.
    network: Option<Arc<dyn Network>>,
    entries: Mutex<BTreeMap<String, Arc<Entry>>>,
    entry_shelf: Shelf,
    snapshots: Mutex<BTreeMap<String, Arc<Snapshot>>>,
    snapshot_shelf: Shelf,
    /// Shared by whatever adds or resumes a sandbox, so that a stop can wait for those.
    starts: tokio::sync::RwLock<()>,
    is_ready: AtomicBool,
    is_stopping: AtomicBool,
    clock: Clock,
    /// For a single run whose request gives no timeout.
    run_timeout: Duration,
    _folder_lock: Option<File>,
}

impl Server {
    /// Reads the data folder, and starts the task that enforces timeouts.
    ///
    /// Call it inside a tokio runtime. Each single run holds one of that runtime's blocking threads.
    pub fn open(settings: Settings) -> Result<Arc<Self>> {
        let Settings {
            config,
            options,
            data_folder: data,
            profiles,
            folder_lock,
        } = settings;
        let server = Self {
            keys: Keys::open(&data, profiles)?,
            templates: Templates::new(&config, &options.jail)?,
            shares: Shares::open(&data)?,
            building: Arc::default(),
            metrics: Metrics::new(),
            admission: Admission::new(&config.limits),
            replays: Default::default(),
            listings: Default::default(),
            store: Store::open(data.join("saved"))?.jail(options.jail),
            data_folder: data.clone(),
            scratch_folder: Home::from_env()?.layer_folder(),
            network: options.network,
            entries: Mutex::default(),
            entry_shelf: Shelf::open(data.join("sandboxes"))?,
            snapshots: Mutex::default(),
            snapshot_shelf: Shelf::open(data.join("snapshots"))?,
            starts: Default::default(),
            is_ready: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
            clock: options.clock,
            run_timeout: options.run_timeout,
            _folder_lock: folder_lock,
            config,
        };
        server.read_records()?;
        server.measure_room(0);
        let server = Arc::new(server);
        tokio::spawn(server.clone().keep_time());
        Ok(server)
    }
}

/// Carries out `work` to its end, even if the client that asked for it leaves.
async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work.in_current_span()).await?
}

/// Locks a mutex whose data stays valid even if a holder panicked.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
