//! Keeps a key within its quotas, and removes lost sandboxes that nobody wants to make room.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use spacelet_cluster::SandboxFilter;

use super::actions::SandboxAction;
use super::entry::SandboxEntry;
use super::registry::Sandboxes;
use super::storage::DISPOSABLE;
use crate::core::cluster::Cluster;
use crate::core::disk_ledger::DiskUse;
use crate::core::keys::Key;
use crate::core::records::{SandboxRecord, VmSize};
use crate::core::saves::final_disk_name;
use crate::sync::lock;
use crate::{Code, Problem, Result};

impl Sandboxes {
    /// Fails unless the key's quota allows `additional` more sandboxes, if need be after evictions.
    pub(super) async fn make_room_for_records(
        self: &Arc<Self>,
        key: &Key,
        additional: usize,
    ) -> Result<()> {
        key.check_valid()?;
        if let Some(cluster) = &self.cluster {
            self.make_room_in_cluster(cluster, key, additional).await?;
            return self.refresh_quotas(key).await;
        }
        let max = key.profile.settings.sandboxes;
        if self
            .evict_until(key, |evicted| {
                self.count(key) + additional <= max + evicted.len()
            })
            .await?
        {
            Ok(())
        } else {
            Err(quota_error(key))
        }
    }

    /// The database checks the quota again when it stores each sandbox.
    async fn make_room_in_cluster(
        self: &Arc<Self>,
        cluster: &Cluster,
        key: &Key,
        additional: usize,
    ) -> Result<()> {
        let count = cluster.database.count_sandboxes(key.id()).await? as usize;
        let excess = (count + additional).saturating_sub(key.profile.settings.sandboxes);
        if excess == 0 {
            return Ok(());
        }
        let filter = SandboxFilter {
            key: Some(key.id().into()),
            labels: vec![DISPOSABLE.into()],
            limit: Some(excess),
            ..SandboxFilter::default()
        };
        let disposable = cluster.database.sandbox_ids(&filter).await?;
        if disposable.len() < excess {
            return Err(quota_error(key));
        }
        for id in disposable {
            self.apply(&id, SandboxAction::RemoveIfDisposable).await?;
        }
        Ok(())
    }

    /// Reads what a key has on the other servers of a cluster, as far as its quotas need that.
    pub(in crate::core) async fn refresh_quotas(&self, key: &Key) -> Result<()> {
        if key.profile.settings.disk.is_some() {
            self.refresh_disk_use(&[key.id().into()]).await?;
        }
        if key.profile.settings.running.is_some() {
            self.refresh_vm_counts(&[key.id().into()]).await?;
        }
        Ok(())
    }

    pub(in crate::core) async fn refresh_disk_use(&self, key_ids: &[String]) -> Result<()> {
        let Some(cluster) = self.cluster.as_ref().filter(|_| !key_ids.is_empty()) else {
            return Ok(());
        };
        for (key_id, holdings) in cluster.database.holdings(key_ids).await? {
            let total = DiskUse {
                stored: holdings.stored,
                reserved: holdings.reserved,
            };
            self.admission.disk.set_cluster_total(&key_id, total);
        }
        Ok(())
    }

    pub(in crate::core) async fn refresh_vm_counts(&self, key_ids: &[String]) -> Result<()> {
        let Some(cluster) = self.cluster.as_ref().filter(|_| !key_ids.is_empty()) else {
            return Ok(());
        };
        let own = cluster.id().unwrap_or_default();
        let counts = cluster.database.vms_elsewhere(&own, key_ids).await?;
        for key in key_ids.iter().flat_map(|id| self.keys.get(id)) {
            let count = counts.get(key.id()).copied().unwrap_or(0);
            key.vms_elsewhere.store(count, SeqCst);
        }
        Ok(())
    }

    /// Evicts sandboxes whose saves leave no disk space for `count` VMs. Space that other VMs
    /// reserve is no reason to evict, since the request can wait for it.
    pub(super) async fn make_room_on_disk(
        self: &Arc<Self>,
        key: &Key,
        count: u32,
        size: VmSize,
    ) -> Result<()> {
        self.measure_volumes_if_short(key, count, size).await?;
        let ledger = &self.admission.disk;
        let bytes =
            |entry: &Arc<SandboxEntry>| ledger.save_bytes(key.id(), &final_disk_name(&entry.id));
        self.evict_until(key, |evicted| {
            self.admission
                .could_have_disk(key, count, size, evicted.iter().map(bytes).sum())
        })
        .await
        .map(drop)
    }

    /// Checks that the key is valid and has no more sandboxes than its quota.
    pub(super) fn check_quota(&self, key: &Key) -> Result<()> {
        key.check_valid()?;
        if self.count(key) > key.profile.settings.sandboxes {
            return Err(quota_error(key));
        }
        Ok(())
    }

    fn count(&self, key: &Key) -> usize {
        lock(&self.by_id)
            .values()
            .filter(|entry| entry.key.id() == key.id())
            .count()
    }

    /// Removes a key's [disposable](SandboxRecord::is_disposable) sandboxes, oldest first, until
    /// there is room. Removes none if removing all would not be enough. Returns whether there is room.
    ///
    /// `has_room_without` says whether there would be room without the sandboxes that it is given.
    async fn evict_until(
        self: &Arc<Self>,
        key: &Key,
        has_room_without: impl Fn(&[Arc<SandboxEntry>]) -> bool,
    ) -> Result<bool> {
        if has_room_without(&[]) {
            return Ok(true);
        }
        let mut disposable = self.list(key);
        for entry in &disposable {
            self.detect_loss(entry).await;
        }
        disposable.retain(|entry| entry.read(SandboxRecord::is_disposable));
        if !has_room_without(&disposable) {
            return Ok(false);
        }
        for entry in disposable {
            if has_room_without(&[]) {
                return Ok(true);
            }
            self.apply(&entry.id, SandboxAction::RemoveIfDisposable)
                .await?;
        }
        Ok(has_room_without(&[]))
    }
}

fn quota_error(key: &Key) -> Problem {
    let max = key.profile.settings.sandboxes;
    Code::Busy.because(format!("this key may have {max} sandboxes; remove one"))
}
