//! A sandbox's usage, measured when it is asked for.

use std::time::{Duration, Instant};

use axum::Json;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::error::Result;
use super::extract::{OwnedSandbox, Query};
use crate::core::{Lease, SandboxState};

/// How long CPU use is sampled.
const SAMPLE_WINDOW: Duration = Duration::from_millis(250);
/// A client may give its current time as `end`, which is in the past when the request arrives.
const GRACE_SECONDS: i64 = 5;

/// In seconds since 1970.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn sample(
    OwnedSandbox(server, entry): OwnedSandbox,
    Query(period): Query<Period>,
) -> Result<Json<Vec<Value>>> {
    let now = Timestamp::now();
    let is_asked_for = period.start.is_none_or(|start| start <= now.as_second())
        && period
            .end
            .is_none_or(|end| now.as_second() - GRACE_SECONDS <= end);
    if !is_asked_for || entry.state() != SandboxState::Running {
        return Ok(Json(Vec::new()));
    }
    let before = entry.usage().await?;
    let start = Instant::now();
    sleep(SAMPLE_WINDOW).await;
    let after = entry.usage().await?;
    let size = entry.read(|record| record.size);
    let used = after.cpu_time.saturating_sub(before.cpu_time);
    let share = used.div_duration_f64(start.elapsed()) / f64::from(size.cpus);
    let meminfo = read_meminfo(&server.sandboxes.lease(&entry).await?).await?;
    let bytes = |name| {
        let line = meminfo.lines().find_map(|line| line.strip_prefix(name));
        let kib = line.and_then(|rest| rest.split_whitespace().next()?.parse::<u32>().ok());
        u64::from(kib.unwrap_or_default()) << 10
    };
    Ok(Json(vec![json!({
        "timestamp": now,
        "timestampUnix": now.as_second(),
        "cpuCount": size.cpus,
        "cpuUsedPct": (share * 100.0).min(100.0),
        "memUsed": bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        "memTotal": bytes("MemTotal:"),
        "memCache": bytes("Cached:"),
        "diskUsed": after.disk,
        "diskTotal": size.disk,
    })]))
}

/// Only the guest knows how much of its memory has been freed, or is cache.
async fn read_meminfo(sandbox: &Lease) -> Result<String> {
    let mut reader = sandbox.files().open("/proc/meminfo").await?;
    let start = reader.chunk().await?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&start).into_owned())
}
