use std::fs;
use std::sync::Arc;

use spacelet_store::json;
use spacelet_vmm::MountQuota;
use tokio::task::spawn_blocking;

use super::{DataFolder, add_key, code, first_key, wait_until};
use crate::core::volumes::VolumeWriter;
use crate::core::{
    MountRecord, MountSource, Server, SnapshotRecord, Volume, VolumeFiles, WriteOptions,
};
use crate::{Code, Result};

const MIB: usize = 1 << 20;
const SMALL_QUOTA: &str = "profiles.default.disk = '8M'";

async fn create(server: &Server, name: &str) -> Arc<Volume> {
    let key = first_key(server);
    server.volumes().create(&key, name.into()).await.unwrap()
}

async fn write(server: &Server, volume: &Arc<Volume>, path: &str, mib: usize) -> Result<()> {
    let chunks = (0..mib).map(|_| Ok(vec![1; MIB]));
    let options = WriteOptions {
        mode: None,
        replaces: true,
    };
    let volumes = server.volumes();
    let writing = volumes.at_path(volume.clone(), path.into(), move |files| {
        files.write(chunks, options)
    });
    writing.await.map(drop)
}

fn stored_mib(server: &Server) -> u64 {
    server.admission.disk.total().stored >> 20
}

#[tokio::test]
async fn a_volume_is_its_keys_alone_and_is_counted_again_after_a_reopen() {
    let folder = DataFolder::new();
    let server = folder.open("profiles.default.volumes = 1");
    let key = first_key(&server);
    let volumes = server.volumes().clone();
    for name in ["", "..", ".a", "a/b", "é", &"a".repeat(129)] {
        let created = volumes.create(&key, name.into()).await;
        assert_eq!(code(created), Some(Code::Invalid));
    }
    let volume = create(&server, "data").await;
    for (name, refusal) in [("data", Code::Conflict), ("more", Code::Busy)] {
        assert_eq!(code(volumes.create(&key, name.into()).await), Some(refusal));
    }
    write(&server, &volume, "a/b", 3).await.unwrap();
    let (other, _) = add_key(&server).await;
    assert_eq!(code(volumes.find(&other, "data")), Some(Code::NotFound));
    let by_id = volumes.find_by_id(&other, &volume.record.id);
    assert_eq!(code(by_id), Some(Code::NotFound));
    drop(server);

    let server = folder.open("");
    let reopened = server.volumes().find(&key, "data").unwrap();
    assert_eq!(reopened.token(), volume.token());
    wait_until(|| stored_mib(&server) == 3).await;
}

#[tokio::test]
async fn volumes_share_the_quota_and_deleted_files_make_room() {
    let folder = DataFolder::new();
    let server = folder.open(SMALL_QUOTA);
    let one = create(&server, "one").await;
    let other = create(&server, "other").await;
    write(&server, &one, "large", 5).await.unwrap();
    write(&server, &other, "file", 1).await.unwrap();
    let refused = write(&server, &other, "file", 5).await;
    assert_eq!(code(refused), Some(Code::DiskFull));
    let kept = fs::metadata(other.folder.join("file")).unwrap();
    assert_eq!((kept.len(), stored_mib(&server)), (MIB as u64, 6));

    let mount = VolumeWriter::new(server.volumes().clone(), one.clone());
    let guest = move || {
        let reserve = |mib: u64, unlinked_mib: u64| mount.reserve(mib << 20, unlinked_mib << 20);
        assert!(!reserve(4, 0));
        fs::remove_file(one.folder.join("large")).unwrap();
        assert!(!reserve(4, 5), "the guest still has the file open");
        assert!((0..10).all(|_| reserve(4, 0)));
        assert!(!mount.reserve(u64::MAX, u64::MAX));
    };
    spawn_blocking(guest).await.unwrap();
    write(&server, &other, "file", 5).await.unwrap();
}

#[tokio::test]
async fn a_volume_stays_while_a_sandbox_or_a_snapshot_mounts_it() {
    let folder = DataFolder::new();
    let files = create(&folder.open(""), "data").await.folder.clone();
    folder.store_sandbox("paused", "first", |record| {
        record.mounts = vec![MountRecord {
            source: MountSource::Volume("data".into()),
            path: "/data".into(),
            writable: false,
        }];
    });
    let mut checkpoint: SnapshotRecord =
        json::decode(include_bytes!("../golden/checkpoint-v1.json")).unwrap();
    checkpoint.key = "first".into();
    checkpoint.sandbox = "other".into();
    let snapshots = folder.records("snapshots");
    snapshots.put(&checkpoint.id, &checkpoint).unwrap();
    folder.store_sandbox("other", "first", |_| {});

    let server = folder.open("");
    let key = first_key(&server);
    let volume = server.volumes().find(&key, "data").unwrap();
    for (sandbox, user) in [("paused", "sandbox paused"), ("other", &checkpoint.id)] {
        let refusal = server
            .remove_volume(&key, volume.clone())
            .await
            .unwrap_err();
        assert!(refusal.detail.contains(user), "{refusal}");
        let entry = server.sandboxes.find(&key, sandbox).unwrap();
        server.sandboxes.remove(&entry).await.unwrap();
    }
    server.remove_volume(&key, volume.clone()).await.unwrap();
    assert!(!files.exists());
    let late = write(&server, &volume, "late", 1).await;
    assert_eq!(code(late), Some(Code::NotFound));
}

#[tokio::test]
async fn a_token_ends_with_the_keys_secret_and_a_purge_deletes_the_files() {
    let folder = DataFolder::new();
    let server = folder.open("");
    let (key, _) = add_key(&server).await;
    let volumes = server.volumes();
    let volume = volumes.create(&key, "data".into()).await.unwrap();
    write(&server, &volume, "file", 2).await.unwrap();
    let check = |token: &str| code(volumes.find_by_token(&volume.record.id, Some(token)));
    let token = volume.token();
    assert_eq!(check(&token), None);
    server.revoke_key(&key).await.unwrap();
    assert_eq!(check(&token), Some(Code::Unauthorized));
    assert_eq!(check(&volume.token()), Some(Code::Unauthorized));
    server.rotate_key(&key).await.unwrap();
    assert_eq!(check(&token), Some(Code::Unauthorized));
    assert_eq!(check(&volume.token()), None);

    server.purge_key(&key).await.unwrap();
    assert_eq!(stored_mib(&server), 0);
    let left = fs::read_dir(folder.0.path().join("volumes")).unwrap();
    let names = Vec::from_iter(left.map(|entry| entry.unwrap().file_name()));
    assert_eq!(names, ["uploads"]);
}

#[tokio::test]
async fn a_removal_that_was_interrupted_is_finished_at_the_next_start() {
    let folder = DataFolder::new();
    let files = create(&folder.open(""), "data").await.folder.clone();
    let removed = files.with_extension("removed");
    fs::write(files.join("file"), "").unwrap();
    fs::rename(&files, &removed).unwrap();
    let server = folder.open("");
    assert!(server.volumes().list(&first_key(&server)).is_empty());
    wait_until(|| !removed.exists()).await;
}

#[tokio::test]
async fn a_deleted_file_counts_for_as_long_as_it_is_being_downloaded() {
    let folder = DataFolder::new();
    let server = folder.open(SMALL_QUOTA);
    let volume = create(&server, "data").await;
    write(&server, &volume, "old", 5).await.unwrap();
    let open_and_delete = |files: VolumeFiles| {
        let download = files.open()?;
        files.remove().map(|()| download)
    };
    let volumes = server.volumes();
    let download = volumes.at_path(volume.clone(), "old".into(), open_and_delete);
    let download = download.await.unwrap();
    let refused = write(&server, &volume, "new", 5).await;
    assert_eq!(code(refused), Some(Code::DiskFull));
    drop(download);
    write(&server, &volume, "new", 5).await.unwrap();
}

#[tokio::test]
async fn a_volume_whose_mount_keeps_changing_it_is_measured() {
    let folder = DataFolder::new();
    let server = folder.open("");
    let volume = create(&server, "data").await;
    let mount = VolumeWriter::new(server.volumes().clone(), volume.clone());
    let journal = volume.folder.join("journal");
    let (stop, stopped) = std::sync::mpsc::channel::<()>();
    let guest = spawn_blocking(move || {
        assert!(mount.reserve(100 << 20, 0));
        while stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
            fs::write(&journal, "").unwrap();
            fs::remove_file(&journal).unwrap();
            mount.reserve(0, 0);
        }
    });
    wait_until(|| volume.stored_bytes() >= 100 << 20).await;
    volume.clone().measure().await.unwrap();
    assert_eq!(stored_mib(&server), 0);
    drop(stop);
    guest.await.unwrap();
}
