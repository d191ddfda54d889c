//! What is stored of a sandbox and of a snapshot. It is users' data: add only optional fields.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::tokens::Tokens;
use crate::server::Egress;
use crate::server::templates::Shape;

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
    /// How long it is kept once paused. `None` is for good.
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
        const LOST_ARE_KEPT_MS: u64 = 24 * 3600 * 1000;
        match self.state {
            State::Running => Some(self.deadline),
            State::Paused if self.resumes_at_start => None,
            State::Paused => Some(after(self.since, self.lifetime.retention_ms?)),
            State::Lost => Some(after(self.since, LOST_ARE_KEPT_MS)),
        }
    }

    pub(super) fn enter(&mut self, state: State) {
        (self.state, self.since) = (state, Timestamp::now());
        (self.resumes_at_start, self.kept) = (false, Kept::Everything);
    }
}

pub(super) fn after(start: Timestamp, millis: u64) -> Timestamp {
    (start.checked_add(std::time::Duration::from_millis(millis))).unwrap_or(Timestamp::MAX)
}
