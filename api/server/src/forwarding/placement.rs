//! Chooses the server for a new VM: this one, unless it is full or has the wrong CPU.

use std::sync::Arc;

use super::target::Start;
use crate::Result;
use crate::config::{DEFAULT_TEMPLATE, TemplateConfig};
use crate::core::{Cluster, Key, Location, MountSource, Need, Server};

/// A single run waits for the database only if it names something that this server doesn't know.
pub async fn place(
    server: &Arc<Server>,
    cluster: &Cluster,
    key: &Key,
    start: &Start,
    may_choose: bool,
) -> Result<Location> {
    let name = start.template.as_deref().unwrap_or(DEFAULT_TEMPLATE);
    let is_known =
        server.templates.find(key, name).is_some() || server.snapshots.find(key, name).is_ok();
    if !start.is_run || !is_known || !start.mounts.is_empty() {
        cluster.feed.catch_up().await?;
    }
    let snapshot = server.snapshots.find(key, name).ok();
    let mut inherited = snapshot.iter().flat_map(|snapshot| &snapshot.mounts);
    let inherited = inherited.find_map(|mount| match &mount.source {
        MountSource::ClientFolder(id) => Some(id),
        MountSource::Volume(_) => None,
    });
    let requested = start
        .mounts
        .iter()
        .find_map(|mount| mount.client_folder.as_ref());
    if let Some(folder) = requested.or(inherited) {
        return server
            .sandboxes
            .locate_client_folder(cluster, key, folder)
            .await;
    }
    let template = server.templates.find(key, name);
    let mut need = Need {
        memory: TemplateConfig::default().memory.0,
        ..Need::default()
    };
    if let Some(snapshot) = &snapshot {
        need.memory = snapshot.size.memory;
        need.cpu = snapshot.cpu.as_deref();
        need.template = Some(&snapshot.id);
    } else if let Some(template) = &template {
        need.memory = template.size().memory;
        need.template = Some(template.source());
    }
    let in_bytes = start.memory_mb.map(|mb| u64::from(mb) << 20);
    need.memory = start.memory_bytes.or(in_bytes).unwrap_or(need.memory);

    let has_cpu = cluster.has_cpu(need.cpu);
    let chosen = if !may_choose || (has_cpu && server.admission.has_room(need.memory)) {
        None
    } else if start.is_run && has_cpu {
        cluster.choose(need)
    } else {
        cluster.choose_now(need).await?
    };
    Ok(chosen.map_or(Location::Here(()), Location::Elsewhere))
}
