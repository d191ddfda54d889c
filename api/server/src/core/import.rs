//! Copies what a single server has kept into a cluster. The data folder stays as it is, apart from a marker.
//!
//! What the cluster has already is skipped, so an import that was interrupted can be repeated.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use spacelet_cluster::{Blobs, Database, EntryCopier, Folder, FolderChanges, Quota, Record};
use spacelet_store::{RecordStore, write_atomically};
use spacelet_vmm::{Store, Templates};

use super::cluster::CLUSTER_FOLDER;
use super::keys::{self, FIRST_KEY_ID, KeyRecord};
use super::record_store::{encode_body, records_of_kind};
use super::records::{SandboxRecord, SaveStatus, SnapshotRecord, VmSize};
use super::sandboxes::{self, row_of, save_names};
use super::saves::{SAVES_FOLDER, final_disk_name, upload_save};
use super::templates::{
    BuildResult, DEFAULT_TAG, DISKS_FOLDER, OWNED_KIND, SHARES_KIND, ShareRecord, TemplateRecord,
    template_id_of, upload_build,
};
use super::usage::UsageRecord;
use super::volumes::{self, VolumeRecord, upload_volume};
use super::webhooks::{self, WebhookRecord};
use super::{snapshots, usage_store};
use crate::{Code, Config, Result, secret};

const MARKER: &str = "imported";

/// How many of each were copied.
#[derive(Debug, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Imported {
    pub keys: usize,
    pub sandboxes: usize,
    pub snapshots: usize,
    pub templates: usize,
    pub volumes: usize,
}

struct Import<'a> {
    folder: &'a Path,
    database: Database,
    blobs: Arc<Blobs>,
    copier: EntryCopier,
    saves: Store,
    /// The cluster's records before the import.
    existing: Vec<Record>,
    key_ids: BTreeSet<String>,
}

/// One of the single server's templates, with the set and the name that each build has there.
struct FoundTemplate {
    record: TemplateRecord,
    builds: Vec<(String, Templates, String)>,
    shared_with: BTreeSet<String>,
}

/// A server must not hide a single server's data by joining a cluster without it.
pub fn check_not_needed(folder: &Path) -> Result<()> {
    let first_key = folder.join(keys::KIND).join(format!("{FIRST_KEY_ID}.json"));
    if first_key.exists() && !folder.join(MARKER).exists() {
        return Err(Code::Invalid.because(format!(
            "{folder:?} has a single server's data; move that with `spacelet cluster import`, or set SPACELET_DATA"
        )));
    }
    Ok(())
}

pub async fn import(
    folder: &Path,
    config: &Config,
    database: Database,
    blobs: Arc<Blobs>,
) -> Result<Imported> {
    if check_not_needed(folder).is_ok() {
        return Err(Code::Invalid.because(format!(
            "{folder:?} has no single server's data, or that has been imported already"
        )));
    }
    let keys: Vec<KeyRecord> = load(folder, keys::KIND)?;
    let import = Import {
        copier: EntryCopier::new(blobs.clone(), folder.join(CLUSTER_FOLDER).join("cache"))?,
        saves: Store::open(folder.join(SAVES_FOLDER))?,
        existing: database.records_after(0).await?.0,
        key_ids: keys.iter().map(|key| key.id.clone()).collect(),
        folder,
        database,
        blobs,
    };
    let volumes = import.load(volumes::KIND, |volume: &VolumeRecord| &volume.key)?;
    let templates = import.find_templates(config)?;
    import.check_names(&volumes, &templates)?;

    let mut counts = Imported::default();
    for key in keys.iter().filter(|key| !import.has(keys::KIND, &key.id)) {
        import.add(keys::KIND, &key.id, key, Vec::new()).await?;
        counts.keys += 1;
    }
    for volume in volumes
        .iter()
        .filter(|volume| !import.has(volumes::KIND, &volume.id))
    {
        import.add_volume(volume).await?;
        counts.volumes += 1;
    }
    for template in templates
        .iter()
        .filter(|found| !import.has(OWNED_KIND, &found.record.id))
    {
        import.add_template(template).await?;
        counts.templates += 1;
    }
    for snapshot in import.load(snapshots::KIND, |snapshot: &SnapshotRecord| &snapshot.key)? {
        if !import.has(snapshots::KIND, &snapshot.id) {
            let save =
                upload_save(&import.copier, &import.saves, &snapshot.key, &snapshot.id).await?;
            import
                .add(snapshots::KIND, &snapshot.id, &snapshot, vec![save])
                .await?;
            counts.snapshots += 1;
        }
    }
    for sandbox in import.load(sandboxes::KIND, |sandbox: &SandboxRecord| &sandbox.key)? {
        if import.database.sandbox(&sandbox.id).await?.is_none() {
            import.add_sandbox(sandbox).await?;
            counts.sandboxes += 1;
        }
    }
    for webhook in import.load(webhooks::KIND, |webhook: &WebhookRecord| &webhook.key)? {
        let is_valid = |key: &KeyRecord| key.id == webhook.key && key.revoked_at.is_none();
        if keys.iter().any(is_valid) && !import.has(webhooks::KIND, &webhook.id) {
            import
                .add(webhooks::KIND, &webhook.id, &webhook, Vec::new())
                .await?;
        }
    }
    let usage = import.load(usage_store::KIND, |usage: &UsageRecord| &usage.key)?;
    let usage = Vec::from_iter(
        usage
            .into_iter()
            .map(|record| (record.key, record.usage.into())),
    );
    import.database.add_usage(None, &usage).await?;
    write_atomically(
        &folder.join(MARKER),
        b"This folder's data has been imported into a cluster.\n",
    )
    .map_err(|error| Code::Internal.because(format!("cannot write in {folder:?}: {error}")))?;
    Ok(counts)
}

fn load<T: DeserializeOwned>(folder: &Path, kind: &str) -> Result<Vec<T>> {
    Ok(RecordStore::open(folder.join(kind))?.load()?)
}

impl Import<'_> {
    /// As a server does, this leaves out the records whose key is missing.
    fn load<T: DeserializeOwned>(&self, kind: &str, key_of: fn(&T) -> &String) -> Result<Vec<T>> {
        let mut records = load(self.folder, kind)?;
        records.retain(|record| self.key_ids.contains(key_of(record)));
        Ok(records)
    }

    fn has(&self, kind: &str, id: &str) -> bool {
        let mut existing = self.existing.iter();
        existing.any(|record| record.kind == kind && record.id == id && record.body.is_some())
    }

    /// The first key of the cluster takes the place of the server's, and may have such names already.
    fn check_names(&self, volumes: &[VolumeRecord], templates: &[FoundTemplate]) -> Result<()> {
        let taken = |what: &str, name: &str| {
            Err(Code::Invalid.because(format!(
                "the cluster has another {what} named {name:?}; remove one of the two"
            )))
        };
        for theirs in records_of_kind::<VolumeRecord>(&self.existing, volumes::KIND)? {
            let is_namesake =
                |ours: &VolumeRecord| ours.key == theirs.key && ours.name == theirs.name;
            if volumes
                .iter()
                .any(|ours| is_namesake(ours) && ours.id != theirs.id)
            {
                return taken("volume", &theirs.name);
            }
        }
        for theirs in records_of_kind::<TemplateRecord>(&self.existing, OWNED_KIND)? {
            let mut ours = templates.iter().map(|found| &found.record);
            if ours.any(|ours| ours.id == theirs.id && ours.build_ids() != theirs.build_ids()) {
                return taken("template", &theirs.name);
            }
        }
        Ok(())
    }

    /// Those of the machine's templates that the server offers become the first key's own.
    fn find_templates(&self, config: &Config) -> Result<Vec<FoundTemplate>> {
        let machines = Templates::open()?;
        let disks = machines.in_folder(self.folder.join(DISKS_FOLDER));
        let mut found = Vec::new();
        for record in self.load(OWNED_KIND, |template: &TemplateRecord| &template.key)? {
            let builds = record.build_ids().into_iter();
            found.push(FoundTemplate {
                builds: builds.map(|id| (id.clone(), disks.clone(), id)).collect(),
                shared_with: BTreeSet::new(),
                record,
            });
        }
        let shares: Vec<ShareRecord> = load(self.folder, SHARES_KIND)?;
        for info in machines.list()? {
            let name = info.name;
            let id = template_id_of(FIRST_KEY_ID, &name);
            let listed = config.templates.get(&name);
            let is_offered = listed.map_or(config.offer_built != Some(false), |listed| {
                listed.from.is_none()
            });
            let is_hidden = found.iter().any(|other| other.record.id == id);
            let Some(built_at) = info.built_at.filter(|_| is_offered && !is_hidden) else {
                continue;
            };
            let sizes = listed.cloned().unwrap_or_default();
            let build = BuildResult {
                id: secret::hash(&format!("{id} {:?}", machines.revision(&name)))[..32].into(),
                size: VmSize {
                    cpus: sizes.cpus,
                    memory: sizes.memory.0,
                    disk: sizes.disk.0,
                },
                max_size: Default::default(),
                created_at: Timestamp::try_from(built_at).unwrap_or_default(),
            };
            let identity = machines.identity(&name);
            let is_current = |share: &&ShareRecord| {
                share.template == name && Some(&share.identity) == identity.as_ref()
            };
            found.push(FoundTemplate {
                builds: vec![(build.id.clone(), machines.clone(), name.clone())],
                shared_with: match listed {
                    Some(_) => ["*".into()].into(),
                    None => shares
                        .iter()
                        .filter(is_current)
                        .flat_map(|share| share.keys.clone())
                        .collect(),
                },
                record: TemplateRecord {
                    id,
                    key: FIRST_KEY_ID.into(),
                    name,
                    created_at: Some(build.created_at),
                    build_count: None,
                    tags: [(DEFAULT_TAG.into(), build)].into(),
                },
            });
        }
        Ok(found)
    }

    async fn add(
        &self,
        kind: &str,
        id: &str,
        record: impl Serialize,
        written: Vec<Folder>,
    ) -> Result<()> {
        let folders = FolderChanges {
            written,
            removed: Vec::new(),
        };
        let body = encode_body(record)?;
        self.database
            .write_record(kind, id, Some(&body), &folders)
            .await?;
        tracing::info!(kind, id, "imported");
        Ok(())
    }

    async fn add_volume(&self, volume: &VolumeRecord) -> Result<()> {
        let files = self.folder.join(volumes::KIND).join(&volume.id);
        let (folder, _) = upload_volume(&self.blobs, volume, &files, &Default::default()).await?;
        self.add(volumes::KIND, &volume.id, volume, vec![folder])
            .await
    }

    async fn add_template(&self, found: &FoundTemplate) -> Result<()> {
        let record = &found.record;
        if !found.shared_with.is_empty() {
            let share = ShareRecord {
                template: record.name.clone(),
                identity: record.identity(),
                keys: found.shared_with.clone(),
            };
            self.add(SHARES_KIND, &record.name, share, Vec::new())
                .await?;
        }
        let mut folders = Vec::new();
        for (id, store, name) in &found.builds {
            folders.push(upload_build(&self.copier, (store, name), &record.key, id).await?);
        }
        self.add(OWNED_KIND, &record.id, record, folders).await
    }

    async fn add_sandbox(&self, mut record: SandboxRecord) -> Result<()> {
        let files = self.saves.files();
        let save = self.saves.inspect(&record.id).ok();
        record.saves = SaveStatus {
            has_save: files.contains(&record.id),
            saved_at: save.and_then(|save| save.saved_at.try_into().ok()),
            has_final_disk: files.contains(&final_disk_name(&record.id)),
        };
        record.mark_lost_with_server();
        let mut folders = FolderChanges::default();
        for (name, _) in save_names(&record)
            .into_iter()
            .filter(|(_, exists)| *exists)
        {
            folders
                .written
                .push(upload_save(&self.copier, &self.saves, &record.key, &name).await?);
        }
        let row = row_of(&record)?;
        self.database
            .insert_sandbox(&row, None, &folders, Quota::default())
            .await?;
        tracing::info!(sandbox = record.id, key = record.key, "imported");
        Ok(())
    }
}
