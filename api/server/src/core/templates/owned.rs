//! The templates that belong to one key each. A template is a name with tags, and each tag leads to
//! the result of one build.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::catalog::Catalog;
use super::offered::{MaxSize, OfferedTemplate};
use crate::core::claims::{Claim, ClaimCounter};
use crate::core::disk_ledger::DiskLedger;
use crate::core::keys::Key;
use crate::core::record_store::RecordStore;
use crate::core::records::VmSize;
use crate::sync::{lock, run_detached};
use crate::{Code, Result, secret};

/// The tag of a name that is written without one.
pub const DEFAULT_TAG: &str = "default";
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
    build_count: Option<u64>,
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
}

/// It follows from the name, so that all the builds of a template agree on it.
pub fn template_id(key: &Key, name: &str) -> String {
    secret::hash(&format!("{} {name}", key.id()))[..20].into()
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

    fn build_ids(&self) -> BTreeSet<String> {
        self.tags.values().map(|build| build.id.clone()).collect()
    }
}

impl OwnedTemplates {
    pub(super) fn open(
        data_folder: &Path,
        catalog: Arc<Catalog>,
        ledger: Arc<DiskLedger>,
    ) -> Result<Arc<Self>> {
        let owned = Self {
            disks: catalog.built.in_folder(data_folder.join("template-disks")),
            records: RecordStore::open(data_folder.join("owned-templates"))?,
            by_id: Mutex::default(),
            claims: Mutex::default(),
            untagged: Mutex::default(),
            usage: Mutex::default(),
            change_lock: Default::default(),
            catalog,
            ledger,
        };
        let mut tagged = BTreeSet::new();
        for record in owned.records.blocking.load::<TemplateRecord>()? {
            for id in record.build_ids() {
                owned.count(&record.key, &id);
                tagged.insert(id);
            }
            lock(&owned.by_id).insert(record.id.clone(), record.into());
        }
        // The server stopped before it had deleted these.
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
        let added = self.change(key, name, move |record| {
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
        });
        added.await.inspect_err(|_| {
            _ = self.disks.remove(&build_id);
            self.count(key.id(), &build_id);
        })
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
            let _guard = owned.change_lock.lock().await;
            let old = lock(&owned.by_id)
                .get(&empty.id)
                .cloned()
                .unwrap_or(empty.into());
            let mut new = TemplateRecord::clone(&old);
            let value = change(&mut new)?;
            check_tags(new.tags.keys())?;
            let new = Arc::new(new);
            if new.tags.is_empty() {
                owned.records.remove(&new.id).await?;
                lock(&owned.by_id).remove(&new.id);
                lock(&owned.usage).remove(&new.id);
            } else {
                owned
                    .records
                    .put(&new.id, TemplateRecord::clone(&new))
                    .await?;
                lock(&owned.by_id).insert(new.id.clone(), new.clone());
            }
            let owned = owned.clone();
            spawn_blocking(move || owned.update_disks(&old, &new)).await?;
            Ok(value)
        })
        .await
    }

    fn update_disks(&self, old: &TemplateRecord, new: &TemplateRecord) {
        let kept = new.build_ids();
        for id in old.build_ids().difference(&kept) {
            let claims = lock(&self.claims).remove(id).unwrap_or_default();
            lock(&self.untagged).push(Untagged {
                key_id: old.key.clone(),
                build_id: id.clone(),
                claims,
            });
        }
        self.delete_untagged();
        kept.iter().for_each(|id| self.count(&new.key, id));
    }

    /// Deletes the builds that have lost their last tag, unless a start or another build still needs them.
    pub(super) fn delete_untagged(&self) {
        lock(&self.untagged).retain(|untagged| {
            let id = &untagged.build_id;
            self.catalog.close_owned(id);
            if untagged.claims.is_claimed() {
                return true;
            }
            if let Err(error) = self.disks.remove(id) {
                tracing::warn!(%error, "cannot delete a template's disks");
            }
            self.count(&untagged.key_id, id);
            false
        });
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
