//! The templates that belong to one key each. A template is a name with tags, and each tag leads to
//! the result of one build.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use spacelet_cluster::{EntryCopier, Folder, FolderChanges, NamedLocks};
use tokio::task::spawn_blocking;

use super::catalog::Catalog;
use super::offered::{MaxSize, OfferedTemplate};
use crate::core::claims::{Claim, ClaimCounter};
use crate::core::cluster::Cluster;
use crate::core::disk_ledger::DiskLedger;
use crate::core::keys::Key;
use crate::core::record_store::{RecordStore, Stores};
use crate::core::records::VmSize;
use crate::sync::{lock, run_detached};
use crate::{Code, Result, secret};

/// The tag of a name that is written without one.
pub const DEFAULT_TAG: &str = "default";
pub const KIND: &str = "owned-templates";
pub const DISKS_FOLDER: &str = "template-disks";
const MAX_NAME_BYTES: usize = 128;
const MAX_TAGS: usize = 100;

/// Stored on disk as users' data: add only optional fields.
#[derive(Clone, Serialize, Deserialize)]
pub struct TemplateRecord {
    pub id: String,
    /// The id of the key that owns the template.
    pub key: String,
    pub name: String,
    pub tags: BTreeMap<String, BuildResult>,
    /// When its first build was started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created_at: Option<Timestamp>,
    /// How many of its builds have succeeded, including those that were deleted since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::core) build_count: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct BuildResult {
    /// The build's id, which also names its disks.
    pub id: String,
    pub size: VmSize,
    #[serde(default, skip_serializing_if = "MaxSize::is_unset")]
    pub max_size: MaxSize,
    pub created_at: Timestamp,
}

/// How a template has been used since the server started.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub sandboxes: u64,
    pub last_used: Option<Timestamp>,
}

/// Disks that no tag leads to, and that are deleted when nothing claims them.
struct Untagged {
    key_id: String,
    build_id: String,
    claims: ClaimCounter,
}

pub struct OwnedTemplates {
    pub(super) disks: spacelet_vmm::Templates,
    records: RecordStore,
    by_id: Mutex<BTreeMap<String, Arc<TemplateRecord>>>,
    /// The claims on builds that have a tag, by the id of the build.
    claims: Mutex<HashMap<String, ClaimCounter>>,
    untagged: Mutex<Vec<Untagged>>,
    /// By the id of the template.
    usage: Mutex<HashMap<String, Usage>>,
    /// Makes the disk and the map see changes in the same order.
    change_lock: tokio::sync::Mutex<()>,
    catalog: Arc<Catalog>,
    ledger: Arc<DiskLedger>,
    cluster: Option<Arc<Cluster>>,
    /// In a cluster, when the builds that this machine has a copy of were last used, by id.
    copies: Mutex<HashMap<String, Instant>>,
    downloads: NamedLocks,
}

/// It follows from the name, so that all the builds of a template agree on it.
pub fn template_id(key: &Key, name: &str) -> String {
    template_id_of(key.id(), name)
}

pub fn template_id_of(key_id: &str, name: &str) -> String {
    secret::hash(&format!("{key_id} {name}"))[..20].into()
}

fn build_folder(build_id: &str) -> String {
    format!("templates/{build_id}")
}

/// Uploads the template `name` of `store`, as a key's build.
pub async fn upload_build(
    copier: &EntryCopier,
    (store, name): (&spacelet_vmm::Templates, &str),
    key_id: &str,
    build_id: &str,
) -> Result<Folder> {
    let owner = (build_folder(build_id), key_id);
    Ok(copier
        .upload(store.files(), name, owner, |file| Some(file.length))
        .await?)
}

/// The two parts of `NAME[:TAG]`.
pub fn split_tag(reference: &str) -> (&str, &str) {
    reference
        .split_once(':')
        .unwrap_or((reference, DEFAULT_TAG))
}

/// `what` is "name" or "tag".
pub(super) fn check_name(what: &str, name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if name.len() > MAX_NAME_BYTES
        || !name.starts_with(|first: char| first.is_ascii_alphanumeric())
        || !name.bytes().all(is_allowed)
    {
        return Err(Code::Invalid.because(format!(
            "the {what} {name:?} must be 1 to {MAX_NAME_BYTES} letters, digits, '-', '_' or '.', and start with a letter or digit"
        )));
    }
    Ok(())
}

pub(super) fn check_tags<'a>(mut tags: impl ExactSizeIterator<Item = &'a String>) -> Result<()> {
    if tags.len() > MAX_TAGS {
        return Err(Code::Invalid.because(format!("a template may have {MAX_TAGS} tags")));
    }
    tags.try_for_each(|tag| check_name("tag", tag))
}

impl TemplateRecord {
    /// The build with this tag, or this id.
    pub fn build(&self, tag: &str) -> Option<&BuildResult> {
        self.tags
            .get(tag)
            .or_else(|| self.tags.values().find(|build| build.id == tag))
    }

    pub fn build_count(&self) -> u64 {
        self.build_count
            .unwrap_or_else(|| self.build_ids().len() as u64)
    }

    /// A rebuild keeps it, and a later template of the same name has another.
    pub fn identity(&self) -> String {
        format!("{} {}", self.id, self.created_at.unwrap_or_default())
    }

    pub fn build_ids(&self) -> BTreeSet<String> {
        self.tags.values().map(|build| build.id.clone()).collect()
    }
}

impl OwnedTemplates {
    pub(super) fn open(
        stores: &Stores,
        catalog: Arc<Catalog>,
        ledger: Arc<DiskLedger>,
    ) -> Result<Arc<Self>> {
        let owned = Self {
            disks: catalog.built.in_folder(stores.folder.join(DISKS_FOLDER)),
            records: stores.records(KIND)?,
            cluster: stores.cluster.clone(),
            copies: Mutex::default(),
            downloads: NamedLocks::default(),
            by_id: Mutex::default(),
            claims: Mutex::default(),
            untagged: Mutex::default(),
            usage: Mutex::default(),
            change_lock: Default::default(),
            catalog,
            ledger,
        };
        let mut tagged = BTreeSet::new();
        for record in owned.records.load::<TemplateRecord>()? {
            for id in record.build_ids() {
                owned.count(&record.key, &id);
                tagged.insert(id);
            }
            lock(&owned.by_id).insert(record.id.clone(), record.into());
        }
        // The server stopped before it had deleted these, or they are copies from a cluster.
        for info in owned.disks.list()? {
            if info.source.is_some() && !tagged.contains(&info.name) {
                owned.disks.remove(&info.name)?;
            }
        }
        Ok(owned.into())
    }

    pub fn get(&self, key: &Key, id_or_name: &str) -> Option<Arc<TemplateRecord>> {
        let by_id = lock(&self.by_id);
        let record = by_id
            .get(&template_id(key, id_or_name))
            .or(by_id.get(id_or_name));
        record.filter(|record| record.key == key.id()).cloned()
    }

    pub fn find(&self, key: &Key, id_or_name: &str) -> Result<Arc<TemplateRecord>> {
        self.get(key, id_or_name).ok_or_else(|| {
            Code::NotFound.because(format!("the template {id_or_name:?} was not found"))
        })
    }

    pub fn list(&self, key: &Key) -> Vec<Arc<TemplateRecord>> {
        lock(&self.by_id)
            .values()
            .filter(|record| record.key == key.id())
            .cloned()
            .collect()
    }

    /// The build that has `tag`. Its disks stay until the result is dropped.
    pub(super) fn claim(&self, key: &Key, id_or_name: &str, tag: &str) -> Option<OfferedTemplate> {
        // Locked first, so that the build can't be deleted between the lookup and the claim.
        let mut claims = lock(&self.claims);
        let record = self.get(key, id_or_name)?;
        let build = record.build(tag)?;
        let mut template = self.unclaimed(&record.name, build);
        template.settings.claim = Some(claims.entry(build.id.clone()).or_default().claim());
        Some(template)
    }

    pub(super) fn unclaimed(&self, name: &str, build: &BuildResult) -> OfferedTemplate {
        self.catalog
            .owned(&self.disks, name, &build.id, build.size, build.max_size)
    }

    /// In a cluster, downloads a key's own template unless this machine has it.
    pub async fn fetch(&self, template: &OfferedTemplate) -> Result<()> {
        let Some(cluster) = self.cluster.as_ref().filter(|_| template.is_owned()) else {
            return Ok(());
        };
        let id = template.source();
        let _guard = self.downloads.lock(id).await;
        if !self.disks.files().contains(id) {
            cluster
                .copier
                .download(&build_folder(id), self.disks.files(), id)
                .await?;
        }
        lock(&self.copies).insert(id.into(), Instant::now());
        Ok(())
    }

    /// The ids of the builds that this machine has a copy of.
    pub(in crate::core) fn copied_ids(&self) -> Vec<String> {
        lock(&self.copies).keys().cloned().collect()
    }

    /// Deletes this machine's copies that have not been used for `idle`.
    pub(in crate::core) async fn drop_unused_copies(
        self: &Arc<Self>,
        idle: Duration,
    ) -> Result<()> {
        let records = Vec::from_iter(lock(&self.by_id).values().cloned());
        for record in records {
            for id in record.build_ids() {
                let is_unused = || {
                    lock(&self.copies)
                        .get(&id)
                        .is_some_and(|time| time.elapsed() > idle)
                };
                if !is_unused() {
                    continue;
                }
                let _guard = self.downloads.lock(&id).await;
                self.catalog.close_owned(&id);
                let is_claimed = lock(&self.claims)
                    .get(&id)
                    .is_some_and(ClaimCounter::is_claimed);
                if is_unused() && !is_claimed {
                    let owned = self.clone();
                    let key_id = record.key.clone();
                    spawn_blocking(move || owned.delete_disks(&key_id, &id)).await?;
                }
            }
        }
        Ok(())
    }

    /// Applies another server's change.
    pub(in crate::core) fn apply(self: &Arc<Self>, id: &str, record: Option<TemplateRecord>) {
        let new = record.map(Arc::new);
        let old = match &new {
            Some(new) => lock(&self.by_id).insert(id.into(), new.clone()),
            None => lock(&self.by_id).remove(id),
        };
        if let Some(old) = old {
            self.untag(&old, &new.map(|new| new.build_ids()).unwrap_or_default());
        }
    }

    /// Copies `template` among the disks, and returns its name there. The copy lasts as long as the claim.
    pub(super) fn add_temporary_copy(
        &self,
        key: &Key,
        template: &OfferedTemplate,
    ) -> Result<(String, Claim)> {
        let name = secret::random::<16>()?;
        let store = &template.settings.store;
        store.copy(template.source(), &self.disks, &name)?;
        self.count(key.id(), &name);
        let claims = ClaimCounter::default();
        let claim = claims.claim();
        lock(&self.untagged).push(Untagged {
            key_id: key.id().into(),
            build_id: name.clone(),
            claims,
        });
        Ok((name, claim))
    }

    /// Counts a new sandbox, if `NAME[:TAG]` names one of the key's own templates.
    pub fn count_sandbox(&self, key: &Key, reference: &str) {
        if let Some(record) = self.get(key, split_tag(reference).0) {
            let mut all = lock(&self.usage);
            let usage = all.entry(record.id.clone()).or_default();
            usage.sandboxes += 1;
            usage.last_used = Some(Timestamp::now());
        }
    }

    pub fn usage(&self, id: &str) -> Usage {
        lock(&self.usage).get(id).copied().unwrap_or_default()
    }

    /// Checks that the key could keep a further build of the template `name` under `tags`.
    pub(super) fn check_quota(&self, key: &Key, name: &str, tags: &[String]) -> Result<()> {
        let max = key.profile.settings.templates;
        let kept_builds = |record: &Arc<TemplateRecord>| {
            let kept = record
                .tags
                .iter()
                .filter(|(tag, _)| record.name != name || !tags.contains(tag));
            BTreeSet::from_iter(kept.map(|(_, build)| &build.id)).len()
        };
        if self.list(key).iter().map(kept_builds).sum::<usize>() >= max {
            return Err(
                Code::Busy.because(format!("this key may have {max} templates; remove one"))
            );
        }
        Ok(())
    }

    /// Keeps the result of a build under `tags`, or else deletes it.
    pub(super) async fn add(
        self: &Arc<Self>,
        key: &Arc<Key>,
        name: &str,
        tags: Vec<String>,
        started_at: Timestamp,
        build: BuildResult,
    ) -> Result<()> {
        let build_id = build.id.clone();
        let owned = self.clone();
        let owner = key.clone();
        let change = move |record: &mut TemplateRecord| {
            owner.check_valid()?;
            owned.check_quota(&owner, &record.name, &tags)?;
            owned.check_disk(&owner, &build.id)?;
            if record.tags.is_empty() {
                record.created_at = Some(started_at);
            }
            record.build_count = Some(record.build_count() + 1);
            record
                .tags
                .extend(tags.into_iter().map(|tag| (tag, build.clone())));
            Ok(())
        };
        let add = async {
            let mut folder = None;
            if let Some(cluster) = &self.cluster {
                let upload = upload_build(
                    &cluster.copier,
                    (&self.disks, &build_id),
                    key.id(),
                    &build_id,
                );
                folder = Some(upload.await?);
                lock(&self.copies).insert(build_id.clone(), Instant::now());
            }
            self.change_with(key, name, folder, change).await
        };
        add.await
            .inspect_err(|_| self.delete_disks(key.id(), &build_id))
    }

    /// Checks that the key has room for those of a build's disks that its other templates lack.
    fn check_disk(&self, key: &Key, build_id: &str) -> Result<()> {
        let stored = || self.ledger.used_by(key.id()).stored;
        let before = stored();
        self.count(key.id(), build_id);
        let added = stored().saturating_sub(before);
        self.ledger
            .set_save(key.id(), &ledger_name(build_id), BTreeMap::new());
        let quota = key.profile.settings.disk.map(|size| size.0);
        self.ledger
            .try_grow(key.id(), quota, &ledger_name(build_id), added)
    }

    /// Gives `tags` to the build that `reference` names, and returns that build's id.
    pub async fn assign_tags(
        self: &Arc<Self>,
        key: &Key,
        reference: &str,
        tags: Vec<String>,
    ) -> Result<String> {
        let (name, tag) = split_tag(reference);
        let unknown = Code::NotFound.because(format!("the template {name:?} has no tag {tag:?}"));
        let tag = tag.to_owned();
        self.change(key, &self.find(key, name)?.name, move |record| {
            let build = record.build(&tag).ok_or(unknown)?.clone();
            record
                .tags
                .extend(tags.into_iter().map(|tag| (tag, build.clone())));
            Ok(build.id)
        })
        .await
    }

    /// A build goes with its last tag, and a template with its last build.
    pub async fn remove_tags(
        self: &Arc<Self>,
        key: &Key,
        name: &str,
        tags: Vec<String>,
    ) -> Result<()> {
        self.change(key, &self.find(key, name)?.name, move |record| {
            record.tags.retain(|tag, _| !tags.contains(tag));
            Ok(())
        })
        .await
    }

    pub async fn remove(self: &Arc<Self>, key: &Key, name: &str) -> Result<()> {
        self.change(key, &self.find(key, name)?.name, |record| {
            record.tags.clear();
            Ok(())
        })
        .await
    }

    /// For a key that has been revoked, and so can add no more.
    pub async fn remove_all(self: &Arc<Self>, key: &Key) -> Result<()> {
        drop(self.change_lock.lock().await);
        for record in self.list(key) {
            self.remove(key, &record.id).await?;
        }
        Ok(())
    }

    /// Changes the record of `name`, which need not exist, and deletes the builds that lose their last tag.
    async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        key: &Key,
        name: &str,
        change: impl FnOnce(&mut TemplateRecord) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.change_with(key, name, None, change).await
    }

    /// In a cluster, `folder` has the disks of the build that is added.
    async fn change_with<T: Send + 'static>(
        self: &Arc<Self>,
        key: &Key,
        name: &str,
        folder: Option<Folder>,
        change: impl FnOnce(&mut TemplateRecord) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let empty = TemplateRecord {
            id: template_id(key, name),
            key: key.id().into(),
            name: name.into(),
            tags: BTreeMap::new(),
            created_at: None,
            build_count: None,
        };
        let owned = self.clone();
        run_detached(async move {
            let guard = owned.change_lock.lock().await;
            let cluster_lock = owned.records.lock(&empty.key).await?;
            let old = lock(&owned.by_id)
                .get(&empty.id)
                .cloned()
                .unwrap_or(empty.into());
            let mut new = TemplateRecord::clone(&old);
            let value = change(&mut new)?;
            check_tags(new.tags.keys())?;
            let new = Arc::new(new);
            let kept = new.build_ids();
            let folders = FolderChanges {
                written: folder.into_iter().collect(),
                removed: old
                    .build_ids()
                    .difference(&kept)
                    .map(|id| build_folder(id))
                    .collect(),
            };
            let body = (!new.tags.is_empty()).then(|| TemplateRecord::clone(&new));
            let written = owned.records.write(&new.id, body, folders).await?;
            if new.tags.is_empty() {
                lock(&owned.by_id).remove(&new.id);
                lock(&owned.usage).remove(&new.id);
            } else {
                lock(&owned.by_id).insert(new.id.clone(), new.clone());
            }
            drop(cluster_lock);
            let updated = owned.clone();
            spawn_blocking(move || {
                updated.untag(&old, &kept);
                updated.delete_untagged();
                kept.iter().for_each(|id| updated.count(&new.key, id));
            })
            .await?;
            drop(guard);
            written.until_followed().await;
            Ok(value)
        })
        .await
    }

    /// Marks the builds of `old` for deletion, apart from those that are `kept`.
    fn untag(&self, old: &TemplateRecord, kept: &BTreeSet<String>) {
        for id in old.build_ids().difference(kept) {
            let claims = lock(&self.claims).remove(id).unwrap_or_default();
            lock(&self.untagged).push(Untagged {
                key_id: old.key.clone(),
                build_id: id.clone(),
                claims,
            });
        }
    }

    /// Deletes the builds that have lost their last tag, unless a start or another build still needs them.
    pub(super) fn delete_untagged(&self) {
        lock(&self.untagged).retain(|untagged| {
            self.catalog.close_owned(&untagged.build_id);
            let is_needed = untagged.claims.is_claimed();
            if !is_needed {
                self.delete_disks(&untagged.key_id, &untagged.build_id);
            }
            is_needed
        });
    }

    fn delete_disks(&self, key_id: &str, build_id: &str) {
        lock(&self.copies).remove(build_id);
        if self.disks.files().contains(build_id)
            && let Err(error) = self.disks.remove(build_id)
        {
            tracing::warn!(%error, "cannot delete a template's disks");
        }
        self.count(key_id, build_id);
    }

    /// Counts the disks that a build has now against its key.
    fn count(&self, key_id: &str, build_id: &str) {
        let disks = self
            .disks
            .describe(build_id)
            .map(|info| info.disks)
            .unwrap_or_default();
        self.ledger.set_save(key_id, &ledger_name(build_id), disks);
    }
}

fn ledger_name(build_id: &str) -> String {
    format!("template {build_id}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::record_store::tests::assert_round_trip;

    #[test]
    fn version_1_is_read_and_written_as_it_always_was() {
        assert_round_trip::<TemplateRecord>(include_str!("../golden/template-v1.json"));
    }
}
