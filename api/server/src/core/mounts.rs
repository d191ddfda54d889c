//! Turns the mounts in requests and records into the library's, and keeps their sources in use.

use std::path::Path;
use std::sync::{Arc, Mutex};

use spacelet_vmm::{Jail, Mount, SandboxBuilder};

use super::claims::Claim;
use super::client_folders::ClientFolders;
use super::keys::Key;
use super::mount_link::RemoteVolume;
use super::records::{MountRecord, MountSource};
use super::volumes::{Volume, Volumes};
use crate::sync::lock;
use crate::{Code, Result};

const MAX_MOUNTS: usize = 16;

/// A guest's mounts whose volumes were on a server that has stopped serving them.
pub type BrokenMounts = Arc<Mutex<Vec<MountRecord>>>;

pub struct Mounts {
    pub volumes: Arc<Volumes>,
    pub client_folders: ClientFolders,
    /// The embedding program's own, which every sandbox gets.
    pub common: Vec<Mount>,
    /// For the processes that serve volumes to other servers' guests.
    pub jail: Jail,
}

impl Mounts {
    /// Claims the sources that a request names, each of which must be there.
    pub(super) fn claim_requested(&self, key: &Key, mounts: &[MountRecord]) -> Result<Vec<Claim>> {
        check_count(mounts)?;
        let claim = |mount: &MountRecord| match &mount.source {
            MountSource::Volume(name) => self.volumes.claim(key.id(), name),
            MountSource::ClientFolder(id) => self.client_folders.claim_served(key.id(), id),
        };
        mounts.iter().map(claim).collect()
    }

    /// Claims the sources that a record names, as far as they exist.
    pub(super) fn claim_recorded(&self, key_id: &str, mounts: &[MountRecord]) -> Vec<Claim> {
        let claim = |mount: &MountRecord| match &mount.source {
            MountSource::Volume(name) => self.volumes.claim(key_id, name).ok(),
            MountSource::ClientFolder(id) => {
                Some(self.client_folders.get_or_add(key_id, id).claim())
            }
        };
        mounts.iter().filter_map(claim).collect()
    }

    /// In a cluster, takes those volumes of a VM that is about to start that no server holds.
    pub(super) async fn locate_volumes(&self, key: &Key, mounts: &[MountRecord]) -> Result<()> {
        for volume in self.volumes_of(key, mounts.iter()) {
            self.volumes.locate_at_once(&volume).await?;
        }
        Ok(())
    }

    /// In a cluster, uploads what a guest may have written to its volumes.
    pub(super) async fn store_volumes(&self, key: &Key, mounts: &[MountRecord]) -> Result<()> {
        for volume in self.volumes_of(key, mounts.iter().filter(|mount| mount.writable)) {
            self.volumes.store_anywhere(&volume).await?;
        }
        Ok(())
    }

    fn volumes_of<'a>(
        &self,
        key: &Key,
        mounts: impl Iterator<Item = &'a MountRecord>,
    ) -> Vec<Arc<Volume>> {
        let find = |mount: &MountRecord| match &mount.source {
            MountSource::Volume(name) => self.volumes.find(key, name).ok(),
            MountSource::ClientFolder(_) => None,
        };
        mounts.filter_map(find).collect()
    }

    /// Gives a VM that is about to start its mounts.
    pub(super) fn attach(
        &self,
        mut builder: SandboxBuilder,
        key: &Key,
        mounts: &[MountRecord],
        broken: &BrokenMounts,
    ) -> Result<SandboxBuilder> {
        for mount in &self.common {
            builder = builder.mount(mount.clone());
        }
        for mount in mounts {
            builder = builder.mount(self.open(key, mount, broken)?);
        }
        Ok(builder)
    }

    pub(super) fn open(
        &self,
        key: &Key,
        mount: &MountRecord,
        broken: &BrokenMounts,
    ) -> Result<Mount> {
        let MountRecord { path, writable, .. } = mount;
        let volume = match &mount.source {
            MountSource::Volume(name) => self.volumes.find(key, name),
            MountSource::ClientFolder(id) => {
                let folder = self.client_folders.get_or_add(key.id(), id);
                let forward = move |stream| folder.offer(stream);
                return Ok(Mount::forwarded(path, *writable, forward)?);
            }
        };
        // The sandbox's other files must stay within reach, even if a volume is missing.
        let Ok(volume) = volume else {
            return Ok(Mount::forwarded(path, *writable, drop)?);
        };
        let Some(cluster) = self.volumes.cluster.clone().filter(|_| !volume.is_here()) else {
            return self.volumes.mount(volume, path, *writable);
        };
        let remote = RemoteVolume {
            cluster,
            volumes: self.volumes.clone(),
            volume,
            writable: *writable,
            jail: self.jail.clone(),
        };
        let broken = broken.clone();
        let record = mount.clone();
        let on_break = move || lock(&broken).push(record.clone());
        Ok(Mount::forwarded(
            path,
            *writable,
            remote.forwarder(on_break),
        )?)
    }
}

/// Adds a request's mounts to those that come with a snapshot. A request may repeat one of those.
pub(super) fn combine(
    inherited: &[MountRecord],
    requested: &[MountRecord],
) -> Result<Vec<MountRecord>> {
    let mut mounts = inherited.to_vec();
    for mount in requested.iter().filter(|mount| !inherited.contains(mount)) {
        let path = Path::new(&mount.path);
        if mounts.iter().any(|other| Path::new(&other.path) == path) {
            return Err(Code::Invalid.because(format_args!(
                "the sandbox would have two mounts at {path:?}, counting any that come with its snapshot"
            )));
        }
        mounts.push(mount.clone());
    }
    check_count(&mounts).map(|()| mounts)
}

fn check_count(mounts: &[MountRecord]) -> Result<()> {
    if mounts.len() > MAX_MOUNTS {
        return Err(Code::Invalid.because(format!("a sandbox may have {MAX_MOUNTS} mounts")));
    }
    Ok(())
}
