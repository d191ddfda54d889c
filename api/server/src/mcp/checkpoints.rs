//! The tools that save a sandbox's state, and go back to it.

use std::sync::Arc;

use serde::Deserialize;

use super::tool_output::ToolOutput;
use crate::core::{SandboxEntry, Server, SnapshotSpec};
use crate::{Code, Result};

/// A model can't remove a checkpoint, so the oldest makes room.
pub const MAX_CHECKPOINTS: usize = 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RollBack {
    checkpoint: Option<String>,
}

pub async fn take(
    server: &Server,
    entry: &Arc<SandboxEntry>,
    output: &mut ToolOutput,
) -> Result<()> {
    let spec = SnapshotSpec {
        is_checkpoint: true,
        ..SnapshotSpec::default()
    };
    let checkpoint = server.sandboxes.take_snapshot(entry, spec).await?;
    output.note(format!("Saved the checkpoint {}.", checkpoint.id));
    if let Some(paths) = writable_mounts(server, entry) {
        output.note(format!(
            "The files in {paths} are mounted, so they are not in it, and a rollback won't restore them."
        ));
    }
    let all = server.snapshots.checkpoints_of(&entry.key, &entry.id);
    for old in all.into_iter().rev().skip(MAX_CHECKPOINTS) {
        output.note(format!("The old checkpoint {} is removed.", old.id));
        server.snapshots.remove(old).await?;
    }
    Ok(())
}

pub async fn roll_back(
    server: &Server,
    entry: &Arc<SandboxEntry>,
    request: RollBack,
    output: &mut ToolOutput,
) -> Result<()> {
    let mut all = server.snapshots.checkpoints_of(&entry.key, &entry.id);
    let id = request
        .checkpoint
        .or_else(|| Some(all.pop()?.id.clone()))
        .ok_or_else(|| Code::NotFound.because("the sandbox has no checkpoint"))?;
    let checkpoint = server.sandboxes.roll_back(entry, Some(&id)).await?;
    output.note(format!("Rolled back to the checkpoint {}.", checkpoint.id));
    if let Some(paths) = writable_mounts(server, entry) {
        output.note(format!(
            "The files in {paths} are mounted, and were not rolled back. Undo any changes there yourself."
        ));
    }
    Ok(())
}

/// Their paths in the guest, if there are any.
fn writable_mounts(server: &Server, entry: &SandboxEntry) -> Option<String> {
    let common = server.mounts.common.iter();
    let mut paths = Vec::from_iter(
        common
            .filter(|mount| mount.is_writable())
            .map(|mount| mount.guest_path().display().to_string()),
    );
    let own = entry.read(|record| record.mounts.clone()).into_iter();
    paths.extend(own.filter(|mount| mount.writable).map(|mount| mount.path));
    (!paths.is_empty()).then(|| paths.join(" and "))
}
