//! Lists sandboxes, whichever servers hold them.

use std::sync::Arc;

use futures_util::future::join_all;
use jiff::Timestamp;
use spacelet_cluster::{SandboxFilter, StoredSandbox};

use super::entry::{SandboxEntry, not_found};
use super::registry::Sandboxes;
use super::storage::{label, record_of};
use crate::Result;
use crate::core::keys::Key;
use crate::core::records::{SandboxRecord, SandboxState, age_cursor};

/// An empty field selects all.
#[derive(Default)]
pub struct SandboxQuery {
    /// The id of their key.
    pub key: Option<String>,
    pub states: Vec<SandboxState>,
    pub metadata: Vec<(String, String)>,
    pub template: Option<String>,
    pub created_since: Option<Timestamp>,
    /// The cursor that the page follows.
    pub after: Option<String>,
    pub is_newest_first: bool,
    /// The page's size.
    pub limit: usize,
}

impl SandboxQuery {
    fn matches(&self, record: &SandboxRecord) -> bool {
        let has_pair = |(name, value): &(String, String)| record.metadata.get(name) == Some(value);
        self.key.as_ref().is_none_or(|key| *key == record.key)
            && (self.states.is_empty() || self.states.contains(&record.state))
            && self.metadata.iter().all(has_pair)
            && self
                .template
                .as_ref()
                .is_none_or(|name| *name == record.template)
            && self
                .created_since
                .is_none_or(|time| record.created_at >= time)
    }

    fn into_filter(self) -> SandboxFilter {
        let mut labels = Vec::from_iter(self.metadata.iter().map(|pair| label("metadata", pair)));
        labels.extend(self.template.map(|name| label("template", name)));
        let mut above = Vec::from_iter(self.created_since.map(|time| age_cursor(time, "")));
        let mut below = None;
        if self.is_newest_first {
            below = self.after;
        } else {
            above.extend(self.after);
        }
        SandboxFilter {
            key: self.key,
            states: self.states.into_iter().map(SandboxState::name).collect(),
            labels,
            above,
            below,
            is_descending: self.is_newest_first,
            // The extra one shows whether there is a next page.
            limit: Some(self.limit + 1),
        }
    }
}

impl Sandboxes {
    /// The page's sandboxes with their cursors, and maybe others that match, in any order. The
    /// entries are only for reading.
    pub async fn select(
        self: &Arc<Self>,
        query: SandboxQuery,
    ) -> Result<Vec<(String, Arc<SandboxEntry>)>> {
        let mut entries = self.all();
        entries.retain(|entry| query.key.as_ref().is_none_or(|key| key == entry.key.id()));
        join_all(entries.iter().map(|entry| self.detect_loss(entry))).await;
        match &self.cluster {
            None => entries.retain(|entry| entry.read(|record| query.matches(record))),
            Some(_)
                if query
                    .key
                    .as_ref()
                    .is_some_and(|key| self.keys.get(key).is_err()) => {}
            Some(cluster) => {
                let rows = cluster.database.sandboxes(&query.into_filter()).await?;
                entries = rows
                    .into_iter()
                    .map(|row| self.view_of(row))
                    .collect::<Result<_>>()?;
            }
        }
        Ok(entries
            .into_iter()
            .map(|entry| (entry.cursor(), entry))
            .collect())
    }

    /// Like [`find`](Self::find), but another server may hold the sandbox. The entry is only for reading.
    pub async fn view(&self, key: &Key, id: &str) -> Result<Arc<SandboxEntry>> {
        let (Some(cluster), None) = (&self.cluster, self.get(id)) else {
            return self.find(key, id);
        };
        let row = cluster.database.sandbox(id).await?;
        let entry = row.map(|row| self.view_of(row)).transpose()?;
        entry
            .filter(|entry| entry.key.id() == key.id())
            .ok_or_else(|| not_found(id))
    }

    fn view_of(&self, row: StoredSandbox) -> Result<Arc<SandboxEntry>> {
        let mut record = record_of(&row.body)?;
        if row.holder.is_none() {
            record.mark_lost_with_server();
        }
        let key = self.keys.get(&record.key)?;
        Ok(SandboxEntry::new(key, record, Default::default(), None))
    }
}
