//! Closes unused templates, and keeps what builds and templates leave on the disk within its limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use spacelet_vmm::CacheBudget;
use tokio::task::spawn_blocking;

use super::access::Templates;
use super::builds::Builds;
use crate::config::Limits;

const CLOSE_INTERVAL: Duration = Duration::from_secs(1);
const TRIM_INTERVAL: Duration = Duration::from_secs(60);

pub async fn maintain(templates: Arc<Templates>, builds: Arc<Builds>, limits: Limits) {
    let budget = CacheBudget {
        snapshots: limits.snapshot_cache.0,
        builds: limits.build_cache.0,
    };
    let mut trimmed_at = Instant::now();
    loop {
        tokio::time::sleep(CLOSE_INTERVAL).await;
        let trims = trimmed_at.elapsed() > TRIM_INTERVAL;
        if trims {
            trimmed_at = Instant::now();
        }
        let templates = templates.clone();
        let builds = builds.clone();
        _ = spawn_blocking(move || {
            let catalog = &templates.catalog;
            templates.owned.delete_untagged();
            catalog.close_unused(limits.template_idle.0, limits.open_templates);
            if trims {
                builds.expire();
                if let Err(problem) = catalog.trim(budget) {
                    tracing::warn!(error = problem.detail, "cannot trim the cache");
                }
            }
        })
        .await;
    }
}
