//! Removes a volume, unless a sandbox or a snapshot still mounts it.

use std::sync::Arc;

use super::keys::Key;
use super::records::{MountRecord, MountSource};
use super::server::Server;
use super::volumes::Volume;
use crate::{Code, Result};

impl Server {
    pub(crate) async fn remove_volume(&self, key: &Key, volume: Arc<Volume>) -> Result<()> {
        let name = volume.record.name.clone();
        if self.volumes().remove_if_unused(volume).await? {
            return Ok(());
        }
        let user = self.user_of(key, &MountSource::Volume(name.clone()));
        Err(Code::Conflict.because(format!("the volume {name:?} is mounted by {user}")))
    }

    fn user_of(&self, key: &Key, source: &MountSource) -> String {
        let uses = |mounts: &[MountRecord]| mounts.iter().any(|mount| mount.source == *source);
        for entry in self.sandboxes.list(key) {
            if entry.read(|record| uses(&record.mounts)) {
                return format!("the sandbox {}; remove that first", entry.id);
            }
        }
        for snapshot in self.snapshots.list(key) {
            if uses(&snapshot.mounts) {
                return format!("the snapshot {}; remove that first", snapshot.id);
            }
        }
        "a run, or by a sandbox that is starting or ending".into()
    }
}
