//! `spacelet serve`: one registry of sandboxes behind three interfaces.

mod admission;
mod census;
pub mod config;
mod disk;
mod disk_ledger;
mod e2b;
mod front;
mod held;
mod hosting;
mod keys;
pub mod mcp;
mod metrics;
mod origin;
mod ports;
pub mod problem;
mod profile;
mod registry;
mod router;
mod secret;
mod serving;
mod sharing;
mod templates;
mod unread;
pub mod v1;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use spacelet_vmm::internal::Home;
use spacelet_vmm::proxy::Network;
use spacelet_vmm::{Jail, Store};
use tracing::Instrument;

use self::admission::Admission;
pub use self::config::Config;
use self::disk::Shelf;
pub use self::front::{Front, crypto};
pub use self::hosting::{Hosted, Settings, run_private};
use self::keys::Keys;
pub use self::keys::{Caller, Key, settle_first as settle_first_key};
use self::metrics::Metrics;
pub use self::problem::{Code, Problem, Result};
use self::profile::Profile;
pub use self::profile::{Egress, HeaderSecret};
pub use self::registry::{
    Entry, Kept, Lease, OnTimeout, Reach, Record, Resumption, Snapshot, Spec, State,
};
pub use self::serving::{serve, start_log};
use self::sharing::Shares;
use self::templates::Templates;

/// All that the interfaces share. Its methods are in `registry/`.
pub struct Server {
    pub config: Config,
    pub keys: Keys,
    pub templates: Templates,
    shares: Shares,
    pub metrics: Metrics,
    /// Held by the one build that may be under way.
    building: Arc<tokio::sync::Mutex<()>>,
    admission: Admission,
    replays: v1::Replays,
    listings: v1::Listings,
    store: Store,
    data_folder: PathBuf,
    /// Where running sandboxes' disks are.
    scratch_folder: PathBuf,
    /// In place of the system's, on the emulated host.
    network: Option<Arc<dyn Network>>,
    entries: Mutex<BTreeMap<String, Arc<Entry>>>,
    entry_shelf: Shelf,
    snapshots: Mutex<BTreeMap<String, Arc<Snapshot>>>,
    snapshot_shelf: Shelf,
    /// Shared by whatever adds or resumes a sandbox, so that a stop can wait for those.
    starts: tokio::sync::RwLock<()>,
    is_ready: AtomicBool,
    is_stopping: AtomicBool,
}

impl Server {
    /// Reads the data folder, which the caller has locked.
    fn open(
        config: Config,
        jail: Jail,
        data: &Path,
        profiles: BTreeMap<String, Arc<Profile>>,
        network: Option<Arc<dyn Network>>,
    ) -> Result<Arc<Self>> {
        let server = Self {
            keys: Keys::open(data, profiles)?,
            templates: Templates::new(&config, &jail)?,
            shares: Shares::open(data)?,
            building: Arc::default(),
            metrics: Metrics::new(),
            admission: Admission::new(&config.limits),
            replays: Default::default(),
            listings: Default::default(),
            store: Store::open(data.join("saved"))?.jail(jail),
            data_folder: data.into(),
            scratch_folder: Home::from_env()?.layer_folder(),
            network,
            entries: Mutex::default(),
            entry_shelf: Shelf::open(data.join("sandboxes"))?,
            snapshots: Mutex::default(),
            snapshot_shelf: Shelf::open(data.join("snapshots"))?,
            starts: Default::default(),
            is_ready: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
            config,
        };
        server.read_records()?;
        server.measure_room(0);
        Ok(Arc::new(server))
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
