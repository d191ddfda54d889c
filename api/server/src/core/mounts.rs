//! Turns the mounts in requests and records into the library's, and keeps their sources in use.

use std::path::Path;
use std::sync::Arc;

use spacelet_vmm::{Mount, SandboxBuilder};

use super::claims::Claim;
use super::client_folders::ClientFolders;
use super::keys::Key;
use super::records::{MountRecord, MountSource};
use super::volumes::{VolumeWriter, Volumes};
use crate::{Code, Result};

const MAX_MOUNTS: usize = 16;

pub struct Mounts {
    pub volumes: Arc<Volumes>,
    pub client_folders: ClientFolders,
    /// The embedding program's own, which every sandbox gets.
    pub common: Vec<Mount>,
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

    /// Gives a VM that is about to start its mounts.
    pub(super) fn attach(
        &self,
        mut builder: SandboxBuilder,
        key: &Key,
        mounts: &[MountRecord],
    ) -> Result<SandboxBuilder> {
        for mount in &self.common {
            builder = builder.mount(mount.clone());
        }
        for mount in mounts {
            builder = builder.mount(self.open(key, mount)?);
        }
        Ok(builder)
    }

    fn open(&self, key: &Key, mount: &MountRecord) -> Result<Mount> {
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
        let opened = Mount::new(&volume.folder, path)?;
        // Even a reader takes space, if it keeps a deleted file open.
        let quota = VolumeWriter::new(self.volumes.clone(), volume);
        Ok(opened.writable(*writable).quota(Arc::new(quota)))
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
