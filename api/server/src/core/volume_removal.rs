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
        let source = MountSource::Volume(name.clone());
        let user = match self.sandboxes.first_to_mount(key, &source).await? {
            Some(id) => format!("the sandbox {id}; remove that first"),
            None if self.volumes().remove_if_unused(volume).await? => return Ok(()),
            None => self.other_user_of(key, &source),
        };
        Err(Code::Conflict.because(format!("the volume {name:?} is mounted by {user}")))
    }

    fn other_user_of(&self, key: &Key, source: &MountSource) -> String {
        let uses = |mounts: &[MountRecord]| mounts.iter().any(|mount| mount.source == *source);
        for snapshot in self.snapshots.list(key) {
            if uses(&snapshot.mounts) {
                return format!("the snapshot {}; remove that first", snapshot.id);
            }
        }
        "a run, or by a sandbox that is starting or ending".into()
    }
}
