//! Removes lost sandboxes that nobody wants, to make room for new ones.

use std::sync::Arc;

use super::entry::SandboxEntry;
use super::registry::Sandboxes;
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
        let mut disposable = self.list_current(key).await;
        disposable.retain(|entry| entry.read(SandboxRecord::is_disposable));
        if !has_room_without(&disposable) {
            return Ok(false);
        }
        for entry in disposable {
            if has_room_without(&[]) {
                return Ok(true);
            }
            self.with_lock(&entry, |sandboxes, entry| async move {
                // The sandbox may have been recovered during the wait for its lock.
                if entry.read(SandboxRecord::is_disposable) {
                    sandboxes.remove_locked(&entry).await?;
                }
                Ok(())
            })
            .await?;
        }
        Ok(has_room_without(&[]))
    }
}

fn quota_error(key: &Key) -> Problem {
    let max = key.profile.settings.sandboxes;
    Code::Busy.because(format!("this key may have {max} sandboxes; remove one"))
}
