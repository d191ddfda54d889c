//! What is stored of a sandbox and of a snapshot. It is users' data: add only optional fields.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::tokens::Tokens;
use crate::Egress;
use crate::templates::Shape;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    /// The id of its key.
    pub key: String,
    pub tokens: Tokens,
    /// The template or the snapshot, as the request named it.
    pub template: String,
    pub shape: Shape,
    pub metadata: BTreeMap<String, String>,
    /// For every process and context.
    pub env: BTreeMap<String, String>,
    pub egress: Egress,
    pub lifetime: Lifetime,
    pub created_at: Timestamp,
    pub state: State,
    /// When it entered that state.
    pub since: Timestamp,
    /// When its timeout ends, if it is running.
    pub deadline: Timestamp,
    /// Set while it is paused only because the server stopped.
    pub resumes_at_start: bool,
    /// What its next resume keeps.
    pub kept: Kept,
    /// Why it is lost.
    pub reason: Option<String>,
    /// What an adapter keeps in order to answer in its own terms. Copies inherit it.
    pub adapter: serde_json::Value,
    /// Set by a resume, for a rollback to the save that it came from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub at_last_save: Option<AtLastSave>,
    /// The store is the authority on this, so it is read from there.
    #[serde(skip)]
    pub saves: Saves,
}

/// The fields of a record that describe the guest, and so go back with it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AtLastSave {
    pub kept: Kept,
    pub adapter: serde_json::Value,
}

/// What the store holds of a sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Saves {
    /// The save of its last pause or recovery. It may be damaged.
    pub has_save: bool,
    /// The time of that save, if it can be read.
    pub saved_at: Option<Timestamp>,
    /// Its disk as it was when its guest ended.
    pub has_final_disk: bool,
}

/// A lost sandbox's guest has ended, or the server was killed while it ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running,
    Paused,
    Lost,
}

/// What happens to a sandbox when its timeout ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    #[default]
    Remove,
    Pause,
}

/// What a start from a saved sandbox keeps of it, the least first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kept {
    /// A new guest boots on its disk.
    Files,
    #[default]
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lifetime {
    /// How long it runs from a start or a resume.
    pub timeout_ms: u64,
    pub on_timeout: OnTimeout,
    /// What the resume keeps after its timeout has paused it.
    pub kept_on_timeout: Kept,
    /// It is paused after this long with no request under way, and the next one resumes it.
    pub idle_timeout_ms: Option<u64>,
    /// Whether a request to a paused sandbox resumes it.
    pub auto_resume: bool,
    /// How long it is kept once paused, or lost with its data. `None` is for good.
    pub retention_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: String,
    /// The id of its key.
    pub key: String,
    /// Unique among that key's snapshots.
    pub name: Option<String>,
    /// The id of the sandbox that it was taken of.
    pub sandbox: String,
    pub shape: Shape,
    pub env: BTreeMap<String, String>,
    pub created_at: Timestamp,
    /// What the sandboxes that start from it keep.
    pub kept: Kept,
    #[serde(default)]
    pub adapter: serde_json::Value,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Lost => "lost",
        }
    }
}

impl Kept {
    pub fn files_if(only_files: bool) -> Self {
        match only_files {
            true => Self::Files,
            false => Self::Everything,
        }
    }
}

impl Record {
    /// When its state ends by itself: a running one's timeout, or the removal of any other.
    pub fn expires_at(&self) -> Option<Timestamp> {
        const DISPOSABLE_ARE_KEPT_MS: u64 = 24 * 3600 * 1000;
        match self.state {
            State::Running => Some(self.deadline),
            State::Paused if self.resumes_at_start => None,
            State::Paused => Some(after(self.since, self.lifetime.retention_ms?)),
            State::Lost if !self.is_disposable() => {
                Some(after(self.since, self.lifetime.retention_ms?))
            }
            State::Lost => {
                let retention_ms = self.lifetime.retention_ms.unwrap_or(u64::MAX);
                Some(after(self.since, retention_ms.min(DISPOSABLE_ARE_KEPT_MS)))
            }
        }
    }

    /// Whether it is lost, and holds nothing that its owner asked to keep: it was never paused, and
    /// either left no disk or was never going to be paused.
    pub fn is_disposable(&self) -> bool {
        let lifetime = &self.lifetime;
        let would_pause =
            lifetime.on_timeout == OnTimeout::Pause || lifetime.idle_timeout_ms.is_some();
        let is_wanted = self.saves.has_save || (self.saves.has_final_disk && would_pause);
        self.state == State::Lost && !is_wanted
    }

    /// Whether a resume can start it, with the right options.
    pub(super) fn can_resume(&self) -> bool {
        self.state != State::Lost || self.saves.has_save || self.saves.has_final_disk
    }

    pub(super) fn enter(&mut self, state: State) {
        (self.state, self.since) = (state, Timestamp::now());
        (self.resumes_at_start, self.kept) = (false, Kept::Everything);
    }
}

pub(super) fn after(start: Timestamp, millis: u64) -> Timestamp {
    (start.checked_add(std::time::Duration::from_millis(millis))).unwrap_or(Timestamp::MAX)
}
