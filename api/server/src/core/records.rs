//! What is stored of a sandbox and of a snapshot. These are users' data: add only optional fields.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::egress::Egress;
use super::tokens::Tokens;
use crate::Problem;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SandboxRecord {
    pub id: String,
    /// The id of the key that owns the sandbox.
    pub key: String,
    pub tokens: Tokens,
    /// The template or the snapshot, as the request named it.
    pub template: String,
    #[serde(rename = "shape")]
    pub size: VmSize,
    pub metadata: BTreeMap<String, String>,
    /// The variables of every process and context.
    pub env: BTreeMap<String, String>,
    pub egress: Egress,
    pub lifetime: Lifetime,
    pub created_at: Timestamp,
    pub state: SandboxState,
    #[serde(rename = "since")]
    pub state_since: Timestamp,
    /// When the timeout ends, if the sandbox is running.
    pub deadline: Timestamp,
    /// Set while the sandbox is paused only because the server stopped.
    pub resumes_at_start: bool,
    /// The most that the next resume restores.
    #[serde(rename = "kept")]
    pub restore_scope: RestoreScope,
    /// Why the sandbox is lost.
    pub reason: Option<String>,
    /// An object for each adapter that stores something, by the adapter's name. Copies inherit it.
    ///
    /// An adapter's arrays and maps list things in the guest's memory, such as contexts, and are
    /// emptied when the guest boots anew. Its other fields stay.
    #[serde(rename = "adapter")]
    pub adapter_data: Value,
    /// Set by a resume, for a rollback to the save that the sandbox resumed from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub at_last_save: Option<RollbackPoint>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<MountRecord>,
    /// Whether its ports need no token, as long as its key's profile allows that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_public_ports: bool,
    /// The `Host` that its ports see in every request. `${PORT}` stands for the port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_mask: Option<String>,
    /// In a cluster, the kind of CPU that it last ran on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu: Option<String>,
    /// Always read from the save store, and never from the record's file.
    #[serde(skip)]
    pub saves: SaveStatus,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MountRecord {
    pub source: MountSource,
    /// Where the guest sees it.
    pub path: String,
    pub writable: bool,
}

/// What a key may mount. It is never a path on the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountSource {
    /// By its name.
    Volume(String),
    /// By the id that its client chose.
    ClientFolder(String),
}

/// Memory and disk are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VmSize {
    pub cpus: u8,
    pub memory: u64,
    pub disk: u64,
}

/// The fields of a record that describe the guest, and so are rolled back with it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RollbackPoint {
    #[serde(rename = "kept")]
    restore_scope: RestoreScope,
    #[serde(rename = "adapter")]
    adapter_data: Value,
}

/// Which saves a sandbox has. A cluster stores this beside the record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SaveStatus {
    /// The save of its last pause or recovery, which may be damaged.
    pub has_save: bool,
    /// The time of that save, if it can be read.
    pub saved_at: Option<Timestamp>,
    /// The sandbox's disk as it was when the guest ended.
    pub has_final_disk: bool,
}

/// A lost sandbox's guest has ended, or the server was killed while it ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = State)]
pub enum SandboxState {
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

/// How much of a saved sandbox is restored. The smaller scope sorts first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RestoreScope {
    /// A new guest boots on the saved disk.
    Files,
    #[default]
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lifetime {
    /// How long the sandbox runs after a start or a resume.
    pub timeout_ms: u64,
    pub on_timeout: OnTimeout,
    /// What a resume restores after the timeout has paused the sandbox.
    #[serde(rename = "kept_on_timeout")]
    pub restore_scope_after_timeout: RestoreScope,
    /// The sandbox is paused after this long without a request, and the next request resumes it.
    pub idle_timeout_ms: Option<u64>,
    /// Whether a request to the paused sandbox resumes it.
    pub auto_resume: bool,
    /// How long the sandbox is kept once paused, or lost with its data. `None` means forever.
    pub retention_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotRecord {
    pub id: String,
    /// The id of the key that owns the snapshot.
    pub key: String,
    /// Unique among that key's snapshots.
    pub name: Option<String>,
    /// The id of the sandbox that the snapshot was taken of.
    pub sandbox: String,
    #[serde(rename = "shape")]
    pub size: VmSize,
    pub env: BTreeMap<String, String>,
    pub created_at: Timestamp,
    /// The most that a sandbox restores from this snapshot.
    #[serde(rename = "kept")]
    pub restore_scope: RestoreScope,
    #[serde(default, rename = "adapter")]
    pub adapter_data: Value,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<MountRecord>,
    /// A checkpoint is removed with its sandbox.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_checkpoint: bool,
    /// In a cluster, the kind of CPU that it was taken on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu: Option<String>,
}

impl SandboxState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Lost => "lost",
        }
    }
}

impl RestoreScope {
    pub fn files_if(only_files: bool) -> Self {
        if only_files {
            Self::Files
        } else {
            Self::Everything
        }
    }
}

impl SandboxRecord {
    /// When a running sandbox times out, or when a paused or lost sandbox is removed.
    pub fn expires_at(&self) -> Option<Timestamp> {
        const MAX_DISPOSABLE_RETENTION_MS: u64 = 24 * 3600 * 1000;
        let retention_ms = self.lifetime.retention_ms;
        let retention_ms = match self.state {
            SandboxState::Running => return Some(self.deadline),
            SandboxState::Paused if self.resumes_at_start => return None,
            SandboxState::Lost if self.is_disposable() => retention_ms
                .unwrap_or(u64::MAX)
                .min(MAX_DISPOSABLE_RETENTION_MS),
            SandboxState::Paused | SandboxState::Lost => retention_ms?,
        };
        Some(add_millis(self.state_since, retention_ms))
    }

    /// Says why the sandbox is lost, and how to get it back.
    pub fn lost_error(&self) -> Problem {
        Problem::sandbox_lost(
            &self.id,
            self.reason.as_deref().unwrap_or_default(),
            self.saves.has_final_disk,
            self.saves.saved_at,
        )
    }

    pub(super) fn is_expired(&self) -> bool {
        self.expires_at()
            .is_some_and(|time| time <= Timestamp::now())
    }

    /// Whether the sandbox is lost, and holds nothing that its owner asked to keep: it was never
    /// paused, and either left no disk or was never going to be paused.
    pub(super) fn is_disposable(&self) -> bool {
        let would_pause =
            self.lifetime.on_timeout == OnTimeout::Pause || self.lifetime.idle_timeout_ms.is_some();
        let is_wanted = self.saves.has_save || (self.saves.has_final_disk && would_pause);
        self.state == SandboxState::Lost && !is_wanted
    }

    /// Whether a resume with the right options can start the sandbox.
    pub(super) fn can_resume(&self) -> bool {
        self.state != SandboxState::Lost || self.saves.has_save || self.saves.has_final_disk
    }

    /// Whether the sandbox is paused, and any request to it resumes it.
    pub(super) fn resumes_on_request(&self) -> bool {
        self.state == SandboxState::Paused
            && (self.lifetime.auto_resume
                || self.lifetime.idle_timeout_ms.is_some()
                || self.resumes_at_start)
    }

    pub(super) fn enter(&mut self, state: SandboxState) {
        self.state = state;
        self.state_since = Timestamp::now();
        self.resumes_at_start = false;
        self.restore_scope = RestoreScope::Everything;
    }

    /// For a record that no server holds. Returns whether it said that the sandbox was running.
    pub(super) fn mark_lost_with_server(&mut self) -> bool {
        let was_running = self.state == SandboxState::Running;
        if was_running {
            self.enter(SandboxState::Lost);
            self.reason = Some("the server was killed while it ran".into());
        }
        was_running
    }

    pub(super) fn set_rollback_point(&mut self) {
        self.at_last_save = Some(RollbackPoint {
            restore_scope: self.restore_scope,
            adapter_data: self.adapter_data.clone(),
        });
    }

    /// The sandbox's settings are not rolled back.
    pub(super) fn roll_back(&mut self) {
        if let Some(point) = self.at_last_save.take() {
            self.restore_scope = point.restore_scope;
            self.adapter_data = point.adapter_data;
        }
    }

    /// Empties the lists in [`adapter_data`](Self::adapter_data) after a boot, since the new guest
    /// reuses the ids of the old guest's contexts and watches.
    pub fn forget_guest_objects(&mut self) {
        let adapters = self.adapter_data.as_object_mut().into_iter().flatten();
        for (_, field) in adapters
            .filter_map(|(_, data)| data.as_object_mut())
            .flatten()
        {
            match field {
                Value::Array(list) => list.clear(),
                Value::Object(map) => map.clear(),
                _ => {}
            }
        }
    }
}

pub(super) fn add_millis(start: Timestamp, millis: u64) -> Timestamp {
    start
        .checked_add(Duration::from_millis(millis))
        .unwrap_or(Timestamp::MAX)
}

/// A string that sorts keys, sandboxes or snapshots by age, for use as a list's cursor.
pub fn age_cursor(created_at: Timestamp, id: &str) -> String {
    format!("{:020}-{id}", created_at.as_nanosecond())
}
