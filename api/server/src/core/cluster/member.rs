//! This server's lease, what it holds under that lease, and what it knows of the other servers.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;
use spacelet_cluster::{
    Blobs, Candidate, Counters, Database, EntryCopier, NamedLocks, Peer, ServerStatus,
};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::feed::Feed;
use super::link::Link;
use super::options::{ClusterOptions, ClusterStores};
use crate::config::ClusterConfig;
use crate::core::claims::ClaimCounter;
use crate::sync::lock;
use crate::{Code, Result, secret};

const MAX_REMEMBERED_HOLDERS: usize = 100_000;
/// A server that takes longer to follow a change is most likely dead.
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(5);
const FOLLOW_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Cluster {
    pub config: ClusterConfig,
    pub options: ClusterOptions,
    pub database: Database,
    pub blobs: Arc<Blobs>,
    pub copier: EntryCopier,
    pub feed: Feed,
    pub link: Link,
    pub stores: ClusterStores,
    pub forwarded: Counter,
    /// Counts the forwarded requests that have no response yet.
    pub awaited: ClaimCounter,
    /// Has the lease renewed at once, so that the others learn of a change.
    pub report_now: Notify,
    /// `None` before the server has joined, and once it has lost its lease.
    lease: watch::Sender<Option<ServerLease>>,
    /// Follows the lease, once the watchdog is set and suspended guests have been let go on.
    guests_may_run_until: Mutex<Instant>,
    /// Equal for servers that can resume each other's guests.
    cpu: OnceLock<String>,
    is_draining: AtomicBool,
    /// The names that this server holds, other than sandboxes.
    held: watch::Sender<HashSet<String>>,
    name_locks: NamedLocks,
    candidates: Mutex<Vec<Candidate>>,
    /// Where sandboxes were last seen, by their ids.
    holders: Mutex<HashMap<String, Peer>>,
}

#[derive(Clone)]
pub struct ServerLease {
    server: String,
    /// When the last renewal that succeeded was sent.
    pub renewed_at: Instant,
    /// Guests may run until then, which is well before another server may end the lease.
    pub valid_until: Instant,
}

/// Where a request must be handled.
pub enum Location<T = ()> {
    Here(T),
    Elsewhere(Peer),
}

/// What a VM needs of a server.
#[derive(Clone, Copy, Default)]
pub struct Need<'a> {
    pub memory: u64,
    pub cpu: Option<&'a str>,
    /// A server that has this is preferred.
    pub template: Option<&'a str>,
}

impl<T> Location<T> {
    pub fn peer(self) -> Option<Peer> {
        match self {
            Self::Here(_) => None,
            Self::Elsewhere(peer) => Some(peer),
        }
    }
}

impl Cluster {
    /// Connects to nothing yet. `folder` is for this machine's copies.
    pub fn new(
        config: ClusterConfig,
        options: ClusterOptions,
        stores: ClusterStores,
        folder: &Path,
    ) -> Result<Arc<Self>> {
        let database = Database::new(&stores.database);
        let mut blobs = Blobs::new(database.clone(), stores.bucket.clone());
        if let Some(tunnel) = &options.tunnel {
            blobs = blobs.finding_data_with(tunnel.find_data.clone());
        }
        let blobs = Arc::new(blobs);
        let network = options.tunnel.as_ref().map(|tunnel| tunnel.network.clone());
        Ok(Arc::new(Self {
            copier: EntryCopier::new(blobs.clone(), folder.join("cache"))?,
            feed: Feed::new(database.clone()),
            link: Link::new(network),
            config,
            options,
            database,
            blobs,
            stores,
            forwarded: Counter::default(),
            awaited: ClaimCounter::default(),
            report_now: Notify::new(),
            lease: watch::Sender::new(None),
            guests_may_run_until: Mutex::new(Instant::now()),
            cpu: OnceLock::new(),
            is_draining: AtomicBool::new(false),
            held: Default::default(),
            name_locks: NamedLocks::default(),
            candidates: Mutex::default(),
            holders: Mutex::default(),
        }))
    }

    /// Takes a new lease under a new id, and reads the shared records.
    pub async fn join(&self, address: &str, cpu: &str) -> Result<()> {
        self.link.load_identity(&self.database).await?;
        let own = Peer {
            id: secret::random::<8>()?,
            address: address.into(),
        };
        let system = rustix::system::uname();
        let host_name = system.nodename().to_string_lossy();
        let sent_at = Instant::now();
        let lease = self.config.lease.0;
        self.database.join(&own, &host_name, cpu, lease).await?;
        self.feed.reload().await?;
        _ = self.cpu.set(cpu.into());
        tracing::info!(server = own.id, address, "joined the cluster");
        self.set_renewed(own.id, sent_at);
        Ok(())
    }

    /// Returns `None` if the lease is lost. The caller must then let go of all that it holds.
    pub async fn renew(&self, status: &ServerStatus) -> Result<Option<Counters>> {
        let Some(server) = self.id() else {
            return Ok(None);
        };
        let sent_at = Instant::now();
        let renewal = self.database.renew(&server, self.config.lease.0, status);
        let counters = renewal.await?;
        match counters {
            Some(_) => self.set_renewed(server, sent_at),
            None => self.forget_lease(),
        }
        Ok(counters)
    }

    pub async fn leave(&self) -> Result<()> {
        let server = self.id();
        self.forget_lease();
        match server {
            Some(server) => Ok(self.database.leave(&server).await?),
            None => Ok(()),
        }
    }

    /// This server's id, even if its lease is overdue.
    pub fn id(&self) -> Option<String> {
        Some(self.lease.borrow().as_ref()?.server.clone())
    }

    /// This server's id, as long as no other can have taken what it holds.
    pub fn check_lease(&self) -> Result<String> {
        match &*self.lease.borrow() {
            Some(lease) if *lock(&self.guests_may_run_until) > Instant::now() => {
                Ok(lease.server.clone())
            }
            _ => {
                Err(Code::Unavailable.because("this server cannot renew its lease in the database"))
            }
        }
    }

    pub fn let_guests_run_until(&self, time: Instant) {
        *lock(&self.guests_may_run_until) = time;
    }

    pub fn watch_lease(&self) -> watch::Receiver<Option<ServerLease>> {
        self.lease.subscribe()
    }

    /// `None` until the server has joined.
    pub fn cpu(&self) -> Option<&str> {
        self.cpu.get().map(String::as_str)
    }

    /// From now on the server takes nothing more.
    pub fn begin_drain(&self) {
        self.is_draining.store(true, SeqCst);
        self.report_now.notify_one();
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(SeqCst)
    }

    /// Finds the server that is in charge of `name`. If there is none, this one is from now on.
    pub async fn hold(&self, name: &str) -> Result<Location> {
        let _guard = self.name_locks.lock(name).await;
        while !self.held.borrow().contains(name) {
            match self.database.holder(name).await? {
                Some(peer) if Some(&peer.id) != self.id().as_ref() => {
                    return Ok(Location::Elsewhere(peer));
                }
                _ if self.is_draining() => return self.any_other().await.map(Location::Elsewhere),
                _ => self.hold_unheld(vec![name.into()]).await?,
            }
        }
        self.check_lease().map(|_| Location::Here(()))
    }

    /// Takes those of `names` that no server holds.
    pub async fn hold_unheld(&self, mut names: Vec<String>) -> Result<()> {
        names.retain(|name| !self.held.borrow().contains(name));
        if !names.is_empty() {
            let server = self.check_lease()?;
            let taken = self.database.hold(&server, &names).await?;
            self.held.send_modify(|held| {
                if self.id() == Some(server) {
                    held.extend(taken);
                }
            });
        }
        Ok(())
    }

    /// If this fails, the next request for `name` still comes here, and takes it again.
    pub async fn release(&self, name: &str) -> Result<()> {
        let _guard = self.name_locks.lock(name).await;
        self.held.send_modify(|held| _ = held.remove(name));
        match self.id() {
            Some(server) => Ok(self.database.release(&server, name).await?),
            None => Ok(()),
        }
    }

    pub fn held_names(&self) -> Vec<String> {
        self.held.borrow().iter().cloned().collect()
    }

    /// Completes once this server holds `name`, or once it doesn't.
    pub async fn until_held_is(&self, name: &str, is_held: bool) {
        let mut held = self.held.subscribe();
        _ = held.wait_for(|held| held.contains(name) == is_held).await;
    }

    /// Waits a moment for every server to have the records up to `version`. Single runs don't ask the
    /// database, so this keeps them from using a record whose change has been acknowledged.
    pub async fn until_followed(&self, version: u64) {
        let own = self.id().unwrap_or_default();
        let wait = async {
            while let Ok(false) = self.database.is_followed(&own, version).await {
                sleep(FOLLOW_POLL_INTERVAL).await;
            }
        };
        _ = timeout(FOLLOW_TIMEOUT, wait).await;
    }

    pub async fn refresh_candidates(&self) -> Result<()> {
        *lock(&self.candidates) = self.read_candidates(None).await?;
        Ok(())
    }

    /// Another server with room, as of about a second ago. This doesn't ask the database.
    pub fn choose(&self, need: Need) -> Option<Peer> {
        choose_from(&mut lock(&self.candidates), need)
    }

    /// As [`choose`](Self::choose), but as of now. A server with the needed CPU is chosen even if it
    /// is full, unless this one has that CPU too.
    pub async fn choose_now(&self, need: Need<'_>) -> Result<Option<Peer>> {
        let mut candidates = self.read_candidates(need.cpu).await?;
        let with_room = choose_from(&mut candidates, need);
        let first = candidates.into_iter().next().map(|first| first.peer);
        Ok(with_room.or(first.filter(|_| !self.has_cpu(need.cpu))))
    }

    /// For a server that is stopping.
    pub async fn any_other(&self) -> Result<Peer> {
        let candidates = self.read_candidates(None).await?;
        let first = candidates.into_iter().next().map(|first| first.peer);
        first.ok_or_else(crate::Problem::server_stopping)
    }

    pub fn has_cpu(&self, cpu: Option<&str>) -> bool {
        cpu.is_none_or(|cpu| self.cpu() == Some(cpu))
    }

    pub fn last_holder(&self, sandbox: &str) -> Option<Peer> {
        lock(&self.holders).get(sandbox).cloned()
    }

    pub fn set_last_holder(&self, sandbox: &str, peer: Option<Peer>) {
        let mut holders = lock(&self.holders);
        if holders.len() >= MAX_REMEMBERED_HOLDERS {
            holders.clear();
        }
        match peer {
            Some(peer) => holders.insert(sandbox.into(), peer),
            None => holders.remove(sandbox),
        };
    }

    /// Ends the requests to servers that have lost their leases.
    pub async fn forget_departed(&self) -> Result<()> {
        let departed = self.database.departed(&self.link.known()).await?;
        lock(&self.holders).retain(|_, peer| !departed.contains(&peer.id));
        departed.iter().for_each(|server| self.link.forget(server));
        Ok(())
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        let labels = vec![
            ("id", self.id().unwrap_or_default()),
            ("cpu", self.cpu().unwrap_or_default().into()),
        ];
        registry.register(
            "server",
            "Its id in the cluster, and its kind of CPU",
            Info::new(labels),
        );
        let has_lease = ConstGauge::new(i64::from(self.check_lease().is_ok()));
        registry.register("has_lease", "Whether it may run its sandboxes", has_lease);
        registry.register(
            "forwarded",
            "Requests that it has passed to other servers",
            self.forwarded.clone(),
        );
    }

    async fn read_candidates(&self, cpu: Option<&str>) -> Result<Vec<Candidate>> {
        let own = self.id().unwrap_or_default();
        Ok(self.database.candidates(&own, cpu).await?)
    }

    fn set_renewed(&self, server: String, sent_at: Instant) {
        self.lease.send_replace(Some(ServerLease {
            server,
            renewed_at: sent_at,
            valid_until: sent_at + self.config.lease.0 * 2 / 3,
        }));
    }

    fn forget_lease(&self) {
        self.lease.send_replace(None);
        self.held.send_modify(HashSet::clear);
    }
}

/// Counts the VM against the chosen server, so that a burst of starts spreads out.
fn choose_from(candidates: &mut [Candidate], need: Need) -> Option<Peer> {
    let fits = |candidate: &&mut Candidate| {
        candidate.free_count > 0
            && candidate.free_memory >= need.memory
            && need.cpu.is_none_or(|cpu| cpu == candidate.cpu)
    };
    let rank = |candidate: &&mut Candidate| {
        let mut templates = candidate.templates.iter();
        let has_template = templates.any(|name| Some(name.as_str()) == need.template);
        (has_template, candidate.free_memory)
    };
    let chosen = candidates.iter_mut().filter(fits).max_by_key(rank)?;
    chosen.free_count -= 1;
    chosen.free_memory -= need.memory;
    Some(chosen.peer.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_goes_where_its_cpu_and_room_are_and_by_preference_its_template() {
        let candidate = |id: &str, cpu: &str, free_memory, template: &str| Candidate {
            peer: Peer {
                id: id.into(),
                address: String::new(),
            },
            cpu: cpu.into(),
            free_count: 9,
            free_memory,
            templates: vec![template.into()],
        };
        let mut candidates = [
            candidate("a", "old", 90, "data"),
            candidate("b", "new", 25, "base"),
            candidate("c", "new", 10, "data"),
        ];
        let need = Need {
            memory: 10,
            cpu: Some("new"),
            template: Some("data"),
        };
        let chosen = std::iter::from_fn(|| choose_from(&mut candidates, need));
        assert_eq!(String::from_iter(chosen.map(|peer| peer.id)), "cbb");
    }
}
