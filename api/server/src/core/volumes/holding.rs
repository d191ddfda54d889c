//! Which server of a cluster holds a volume.
//!
//! The holder has the volume's files in a folder, serves them to the guests of all servers, and uploads
//! what changes. It releases a volume that has not been used for a while.

use std::sync::Arc;
use std::time::{Duration, Instant};

use spacelet_cluster::FolderChanges;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::archive::{self, folder_name};
use super::registry::{KIND, Volumes};
use super::volume::{HeldCopy, KnownFiles, Volume};
use crate::core::cluster::{Cluster, Location};
use crate::sync::{lock, run_detached};
use crate::{Code, Problem, Result};

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// How long a drain waits for single runs that write to a volume.
const WRITER_TIMEOUT: Duration = Duration::from_secs(10);
const WRITER_POLL_INTERVAL: Duration = Duration::from_millis(50);

fn moved(volume: &Volume) -> Problem {
    let name = &volume.record.name;
    Code::Unavailable.because(format!("the volume {name:?} is moving to another server"))
}

impl Volumes {
    /// If no server holds the volume, this one takes it and downloads its files.
    pub async fn locate(self: &Arc<Self>, volume: &Arc<Volume>) -> Result<Location> {
        if self
            .cluster
            .as_ref()
            .is_some_and(|cluster| cluster.is_draining())
        {
            volume.until_gone().await;
        }
        self.locate_at_once(volume).await
    }

    /// The server that holds the volume, or else this one.
    pub async fn locate_without_taking(&self, volume: &Volume) -> Result<Location> {
        let Some(cluster) = self.cluster.as_ref().filter(|_| !volume.is_here()) else {
            return Ok(Location::Here(()));
        };
        let holder = cluster
            .database
            .holder(&folder_name(&volume.record.id))
            .await?;
        let other = holder.filter(|peer| Some(&peer.id) != cluster.id().as_ref());
        Ok(other.map_or(Location::Here(()), Location::Elsewhere))
    }

    /// As [`locate`](Self::locate), but it never waits for a drain, which may be waiting for the caller.
    pub(in crate::core) async fn locate_at_once(
        self: &Arc<Self>,
        volume: &Arc<Volume>,
    ) -> Result<Location> {
        let Some(cluster) = self.cluster.clone() else {
            return Ok(Location::Here(()));
        };
        *lock(&volume.last_used) = Instant::now();
        if volume.is_here() {
            return cluster.check_lease().map(|_| Location::Here(()));
        }
        let volumes = self.clone();
        let volume = volume.clone();
        run_detached(async move {
            let mut copy = volume.copy.lock().await;
            if copy.is_some() {
                return cluster.check_lease().map(|_| Location::Here(()));
            }
            let name = folder_name(&volume.record.id);
            if let Location::Elsewhere(peer) = cluster.hold(&name).await? {
                return Ok(Location::Elsewhere(peer));
            }
            let server = cluster.check_lease()?;
            if let Err(problem) = volumes.download(&cluster, &volume).await {
                _ = cluster.release(&name).await;
                return Err(problem);
            }
            if cluster.id().as_ref() != Some(&server) || cluster.is_draining() {
                _ = cluster.release(&name).await;
                return Err(moved(&volume));
            }
            *copy = Some(HeldCopy {
                server,
                known: KnownFiles::default(),
                manifest: Vec::new(),
                stored_writers: volume.usage.writers(),
                stored_at: Instant::now(),
            });
            volume.usage.set_present(true);
            volume.is_here.send_replace(true);
            Ok(Location::Here(()))
        })
        .await
    }

    /// Returns once all that was written before this call would outlast this machine.
    pub async fn store(&self, volume: &Arc<Volume>) -> Result<()> {
        let Some(cluster) = self.cluster.clone() else {
            return Ok(());
        };
        let asked_at = Instant::now();
        let volume = volume.clone();
        run_detached(async move {
            match &mut *volume.copy.lock().await {
                Some(copy) if copy.stored_at >= asked_at => Ok(()),
                Some(copy) => upload(&cluster, &volume, copy).await,
                None => Err(moved(&volume)),
            }
        })
        .await
    }

    /// As [`store`](Self::store), whichever server holds the volume.
    pub(in crate::core) async fn store_anywhere(&self, volume: &Arc<Volume>) -> Result<()> {
        let Some(cluster) = self.cluster.as_ref().filter(|_| !volume.is_here()) else {
            return self.store(volume).await;
        };
        let id = &volume.record.id;
        match cluster.database.holder(&folder_name(id)).await? {
            Some(peer) => {
                cluster
                    .link
                    .call(&peer, &format!("/cluster/volumes/{id}/store"))
                    .await
            }
            None => Ok(()),
        }
    }

    /// Uploads what guests have written, and releases the volumes that are no longer used.
    pub(in crate::core) async fn maintain_held(self: &Arc<Self>, cluster: &Cluster) -> Result<()> {
        let mut outcome = Ok(());
        for volume in self.held() {
            let mut copy = volume.copy.lock().await;
            if let Some(copy) = &mut *copy {
                let uploaded = upload(cluster, &volume, copy).await;
                if uploaded.is_err() {
                    outcome = uploaded;
                    continue;
                }
            }
            let is_unused = {
                // Under this lock, so that no request has just been told that the volume is here.
                let last_used = lock(&volume.last_used);
                let is_unused = last_used.elapsed() > cluster.config.idle.0
                    && copy
                        .as_ref()
                        .is_some_and(|copy| !copy.may_be_outdated(&volume));
                is_unused && volume.is_here.send_replace(false)
            };
            if is_unused {
                outcome = outcome.and(self.drop_copy(cluster, &volume, &mut copy).await);
            }
        }
        outcome
    }

    /// Uploads and releases every volume, and waits for the stores if need be. Returns how many failed.
    pub(in crate::core) async fn hand_over(self: &Arc<Self>, cluster: &Cluster) -> usize {
        let deadline = Instant::now() + WRITER_TIMEOUT;
        let mut failures = 0;
        for volume in self.held() {
            let mut copy = volume.copy.lock().await;
            volume.is_here.send_replace(false);
            while volume.usage.writers().is_any_open && Instant::now() < deadline {
                sleep(WRITER_POLL_INTERVAL).await;
            }
            while let Some(held) = &mut *copy
                && let Err(problem) = upload(cluster, &volume, held).await
                && self.get(&volume.record.id).is_some()
            {
                tracing::error!(
                    volume = volume.record.id,
                    error = problem.detail,
                    "cannot store it"
                );
                if problem.code != Code::Unavailable || cluster.id().as_ref() != Some(&held.server)
                {
                    failures += 1;
                    break;
                }
                sleep(RETRY_DELAY).await;
            }
            _ = self.drop_copy(cluster, &volume, &mut copy).await;
        }
        failures
    }

    /// Deletes every copy, since the server has lost its lease.
    pub(in crate::core) async fn let_go_of_all(self: &Arc<Self>, cluster: &Cluster) {
        for volume in self.held() {
            self.let_go(cluster, &volume).await;
        }
    }

    /// Deletes the copy, without an upload.
    pub(super) async fn let_go(self: &Arc<Self>, cluster: &Cluster, volume: &Volume) {
        volume.is_here.send_replace(false);
        let mut copy = volume.copy.lock().await;
        if let Err(problem) = self.drop_copy(cluster, volume, &mut copy).await {
            tracing::warn!(
                volume = volume.record.id,
                error = problem.detail,
                "cannot release it"
            );
        }
    }

    /// What each volume counts against its key. One that is elsewhere counts as it was last uploaded.
    pub async fn stored_sizes(&self, volumes: &[Arc<Volume>]) -> Result<Vec<u64>> {
        let names = Vec::from_iter(volumes.iter().map(|volume| folder_name(&volume.record.id)));
        let sizes = match &self.cluster {
            Some(cluster) => cluster.database.folder_sizes(&names).await?,
            None => Default::default(),
        };
        let size = |(volume, name): (&Arc<Volume>, &String)| match sizes.get(name) {
            Some(&bytes) if !volume.is_here() => bytes,
            _ => volume.stored_bytes(),
        };
        Ok(volumes.iter().zip(&names).map(size).collect())
    }

    async fn download(self: &Arc<Self>, cluster: &Cluster, volume: &Volume) -> Result<()> {
        let manifest = cluster
            .database
            .manifest(&folder_name(&volume.record.id))
            .await?;
        self.delete_copy(volume).await?;
        std::fs::create_dir(&volume.folder).map_err(|error| self.failure("add to", error))?;
        let Some(manifest) = manifest else {
            return Ok(());
        };
        archive::download(
            &cluster.blobs,
            &manifest,
            &volume.folder,
            &self.uploads_folder(),
        )
        .await
    }

    async fn drop_copy(
        self: &Arc<Self>,
        cluster: &Cluster,
        volume: &Volume,
        copy: &mut Option<HeldCopy>,
    ) -> Result<()> {
        volume.is_here.send_replace(false);
        if copy.take().is_none() {
            return Ok(());
        }
        volume.usage.set_present(false);
        let released = cluster.release(&folder_name(&volume.record.id)).await;
        self.delete_copy(volume).await.and(released)
    }

    async fn delete_copy(self: &Arc<Self>, volume: &Volume) -> Result<()> {
        let volumes = self.clone();
        let id = volume.record.id.clone();
        spawn_blocking(move || volumes.delete_folder(&id)).await?
    }
}

async fn upload(cluster: &Cluster, volume: &Volume, copy: &mut HeldCopy) -> Result<()> {
    if !copy.may_be_outdated(volume) {
        return Ok(());
    }
    let started_at = Instant::now();
    let writers = volume.usage.writers();
    let (folder, known) =
        archive::upload(&cluster.blobs, &volume.record, &volume.folder, &copy.known).await?;
    if folder.manifest != copy.manifest {
        // A write that fails may have happened all the same.
        copy.manifest.clear();
        let name = folder.name.clone();
        let manifest = folder.manifest.clone();
        let record = (KIND, volume.record.id.as_str());
        let changes = FolderChanges::writing(folder);
        cluster
            .database
            .change_held_folders(&copy.server, &name, record, &changes)
            .await?;
        copy.manifest = manifest;
    }
    copy.known = known;
    copy.stored_writers = writers;
    copy.stored_at = started_at;
    Ok(())
}
