//! Which server of a cluster holds a sandbox.
//!
//! A server has entries only for the sandboxes that it holds. It takes one that nobody holds when a
//! request names it, or when it is due. It releases one that has not run for a while.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use spacelet_cluster::{Peer, SandboxFilter};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::entry::{SandboxEntry, SandboxParts, moved};
use super::registry::Sandboxes;
use super::storage::{TO_RESUME, mount_label, record_of};
use crate::core::cluster::{Cluster, Location, Need};
use crate::core::keys::Key;
use crate::core::lifecycle::LifecycleChange;
use crate::core::records::{MountSource, SandboxRecord, SandboxState};
use crate::sync::{lock, run_detached};
use crate::{Code, Result};

/// How long a request waits for a stopping server to upload its sandbox.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(120);
const RELEASE_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How many due sandboxes a server takes at once.
const MAX_DUE: u64 = 8;

/// How to look for a sandbox's server.
#[derive(Clone, Copy, Default)]
pub struct Search {
    /// Whether the server where it was last seen will do, without asking the database.
    pub trusts_memory: bool,
    /// Whether a sandbox that has no VM goes to a server that is better able to start one.
    pub may_pass_on: bool,
}

impl Sandboxes {
    /// `None` if there is no such sandbox.
    pub async fn locate(
        self: &Arc<Self>,
        id: &str,
        search: Search,
    ) -> Result<Option<Location<Arc<SandboxEntry>>>> {
        let Some(cluster) = &self.cluster else {
            return Ok(self.get(id).map(Location::Here));
        };
        if !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Ok(None);
        }
        if let Some(entry) = self.get(id) {
            if cluster.is_draining() || entry.is_released() {
                self.until_released(id).await?;
            } else if search.may_pass_on
                && let Some(peer) = self.pass_on(cluster, &entry).await?
            {
                return Ok(Some(Location::Elsewhere(peer)));
            } else {
                cluster.check_lease()?;
                entry.mark_requested();
                return Ok(Some(Location::Here(entry)));
            }
        }
        if let Some(peer) = cluster.last_holder(id).filter(|_| search.trusts_memory) {
            return Ok(Some(Location::Elsewhere(peer)));
        }
        while let Some(row) = cluster.database.sandbox(id).await? {
            if let Some(peer) = row
                .holder
                .filter(|peer| Some(&peer.id) != cluster.id().as_ref())
            {
                cluster.set_last_holder(id, Some(peer.clone()));
                return Ok(Some(Location::Elsewhere(peer)));
            }
            if cluster.is_draining() {
                return Ok(Some(Location::Elsewhere(cluster.any_other().await?)));
            }
            if search.may_pass_on
                && self.get(id).is_none()
                && let Some(peer) = self.better_server(cluster, &record_of(&row.body)?).await?
            {
                return Ok(Some(Location::Elsewhere(peer)));
            }
            if let Some(entry) = self.take(cluster, id).await? {
                return Ok(Some(Location::Here(entry)));
            }
        }
        Ok(None)
    }

    /// A client's folder must be served where the sandbox that mounts it is.
    pub async fn locate_client_folder(
        self: &Arc<Self>,
        cluster: &Cluster,
        key: &Key,
        id: &str,
    ) -> Result<Location> {
        let source = MountSource::ClientFolder(id.into());
        if let Some(sandbox) = self.first_to_mount(key, &source).await?
            && let Some(location) = self.locate(&sandbox, Search::default()).await?
        {
            return Ok(location
                .peer()
                .map_or(Location::Here(()), Location::Elsewhere));
        }
        // A new sandbox may mount several, so all of a key's new ones are served on one server.
        cluster.hold(&format!("client-folders/{}", key.id())).await
    }

    /// The id of the oldest sandbox that mounts `source`.
    pub(in crate::core) async fn first_to_mount(
        &self,
        key: &Key,
        source: &MountSource,
    ) -> Result<Option<String>> {
        let Some(cluster) = &self.cluster else {
            let uses =
                |record: &SandboxRecord| record.mounts.iter().any(|mount| mount.source == *source);
            let first = self.list(key).into_iter().find(|entry| entry.read(uses));
            return Ok(first.map(|entry| entry.id.clone()));
        };
        let filter = SandboxFilter {
            key: Some(key.id().into()),
            labels: vec![mount_label(source)],
            limit: Some(1),
            ..SandboxFilter::default()
        };
        Ok(cluster.database.sandbox_ids(&filter).await?.pop())
    }

    /// Takes sandboxes that must be resumed, reported as lost or removed. Maintenance does the rest.
    pub(in crate::core) async fn take_due(self: &Arc<Self>, cluster: &Arc<Cluster>) -> Result<()> {
        let mut room = self.admission.free_room();
        let mut waiting = 0;
        for entry in self.all() {
            if let Some(memory) =
                entry.read(|record| record.resumes_at_start.then_some(record.size.memory))
            {
                room.take(memory);
                waiting += 1;
            }
        }
        let count = MAX_DUE.saturating_sub(waiting).min(room.count as u64);
        // Without room, it still takes those that need no VM.
        let (limit, memory) = if count > 0 {
            (count, room.memory)
        } else {
            (MAX_DUE, 0)
        };
        let resumable = (TO_RESUME, cluster.cpu().unwrap_or_default(), memory);
        let now = Timestamp::now().as_microsecond();
        let mut outcome = Ok(());
        for id in cluster
            .database
            .due_sandboxes(now, limit, resumable)
            .await?
        {
            outcome = outcome.and(self.take(cluster, &id).await.map(drop));
        }
        outcome
    }

    /// Releases the sandboxes that have had no VM and no request for a while. Also takes again any that
    /// the database says are this server's, as it may after a write that timed out.
    pub(in crate::core) async fn release_unused(
        self: &Arc<Self>,
        cluster: &Arc<Cluster>,
    ) -> Result<()> {
        for id in cluster
            .database
            .held_sandboxes(&cluster.check_lease()?)
            .await?
        {
            let Some(entry) = self.take(cluster, &id).await? else {
                continue;
            };
            if let Ok(_guard) = entry.change_lock.try_lock()
                && entry.time_unused() > cluster.config.idle.0
                && entry.read(is_movable)
            {
                self.release_locked(cluster, &entry).await?;
            }
        }
        Ok(())
    }

    /// Stops every guest where it is, or lets them go on.
    pub(in crate::core) async fn set_all_suspended(&self, is_suspended: bool) {
        let handles = self
            .all()
            .into_iter()
            .flat_map(|entry| entry.kill_handles());
        let set = handles.map(|handle| spawn_blocking(move || handle.set_suspended(is_suspended)));
        join_all(set).await;
    }

    /// The time for which guests were suspended doesn't count against their timeouts.
    pub(in crate::core) fn postpone_deadlines(&self, time: Duration) {
        for entry in self.all() {
            let mut inner = entry.inner();
            if inner.record.state == SandboxState::Running {
                let deadline = inner.record.deadline.checked_add(time);
                inner.record.deadline = deadline.unwrap_or(Timestamp::MAX);
                inner.is_dirty = true;
            }
        }
    }

    /// Ends every guest and forgets every sandbox, since the server has lost its lease.
    pub(in crate::core) async fn let_go_of_all(&self) {
        let let_go = async |entry: Arc<SandboxEntry>| {
            entry.mark_released();
            let handles = entry.kill_handles();
            _ = spawn_blocking(move || handles.iter().for_each(|handle| handle.kill())).await;
            let _guard = entry.change_lock.lock().await;
            _ = self.let_go_locked(&entry).await;
        };
        join_all(self.all().into_iter().map(let_go)).await;
    }

    /// `None` if another server holds it, or it doesn't exist.
    async fn take(
        self: &Arc<Self>,
        cluster: &Arc<Cluster>,
        id: &str,
    ) -> Result<Option<Arc<SandboxEntry>>> {
        let sandboxes = self.clone();
        let cluster = cluster.clone();
        let id = id.to_owned();
        run_detached(async move {
            let _guard = sandboxes.taking_locks.lock(&id).await;
            if let Some(entry) = sandboxes.get(&id) {
                return Ok(Some(entry));
            }
            let _start_guard = sandboxes.launcher.begin_start().await?;
            let server = cluster.check_lease()?;
            let Some((body, fence)) = cluster.database.take_sandbox(&id, &server).await? else {
                return Ok(None);
            };
            cluster.set_last_holder(&id, None);
            let prepare = async {
                // Its key, its volumes and its snapshots may be new.
                cluster.feed.catch_up().await?;
                let record = record_of(&body)?;
                let key = sandboxes.keys.get(&record.key).map_err(|_| {
                    Code::Unavailable
                        .because("this server's config lacks the profile of the sandbox's key")
                })?;
                sandboxes
                    .remove_copies(&record)
                    .await
                    .map(|()| (record, key))
            };
            let (mut record, key) = match prepare.await {
                Ok(prepared) => prepared,
                Err(problem) => {
                    _ = cluster.database.release_sandbox(&id, &fence).await;
                    return Err(problem);
                }
            };
            let was_running = record.mark_lost_with_server();
            let parts = SandboxParts {
                claims: sandboxes.mounts.claim_recorded(key.id(), &record.mounts),
                ..SandboxParts::default()
            };
            let entry = SandboxEntry::new(key, record, parts, Some(fence));
            entry.inner().is_dirty = was_running;
            {
                // Checked under this lock, so that a loss of the lease finds the entry.
                let mut by_id = lock(&sandboxes.by_id);
                if cluster.id() != Some(server) {
                    return Err(moved(&id));
                }
                by_id.insert(id, entry.clone());
            }
            if was_running {
                let reason = entry.read(|record| record.reason.clone());
                tracing::warn!(sandbox = entry.id, key = entry.key.id(), reason, "lost");
                sandboxes.publish(&entry, LifecycleChange::Lost);
            }
            Ok(Some(entry))
        })
        .await
    }

    /// Releases a sandbox that has no VM, if another server is better able to start one.
    async fn pass_on(
        self: &Arc<Self>,
        cluster: &Arc<Cluster>,
        entry: &Arc<SandboxEntry>,
    ) -> Result<Option<Peer>> {
        if !entry.read(is_movable) {
            return Ok(None);
        }
        let Some(peer) = self.better_server(cluster, &entry.record()).await? else {
            return Ok(None);
        };
        let cluster = cluster.clone();
        self.with_lock(entry, |sandboxes, entry| async move {
            sandboxes.release_locked(&cluster, &entry).await?;
            Ok(entry.is_released().then_some(peer))
        })
        .await
    }

    async fn better_server(
        &self,
        cluster: &Cluster,
        record: &SandboxRecord,
    ) -> Result<Option<Peer>> {
        let need = Need {
            memory: record.size.memory,
            cpu: record.cpu.as_deref(),
            template: Some(&record.template),
        };
        if self.admission.has_room(need.memory) && cluster.has_cpu(need.cpu) {
            return Ok(None);
        }
        cluster.choose_now(need).await
    }

    async fn until_released(&self, id: &str) -> Result<()> {
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        while self.get(id).is_some() {
            if Instant::now() > deadline {
                return Err(moved(id));
            }
            sleep(RELEASE_POLL_INTERVAL).await;
        }
        Ok(())
    }
}

/// A sandbox stays with the client that serves its folder.
fn is_movable(record: &SandboxRecord) -> bool {
    let mut sources = record.mounts.iter().map(|mount| &mount.source);
    record.state != SandboxState::Running
        && !record.resumes_at_start
        && !sources.any(|source| matches!(source, MountSource::ClientFolder(_)))
}
