//! Deletes what nothing needs any more.
//!
//! A file or a blob is first marked as unused, and is deleted if it is still so a while later. That
//! delay spares the uploads that are under way. Safety comes from the foreign keys, not from the delay.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use sqlx::{query, query_scalar};

use crate::blobs::object_name;
use crate::{Blobs, Result};

const DELETIONS_AT_ONCE: usize = 8;

/// Each is given the delay in seconds.
const SWEEPS: [&str; 2] = [
    "DELETE FROM files WHERE unused_since < now() - make_interval(secs => $1)
     AND NOT EXISTS (SELECT FROM folder_files WHERE file = id)",
    "WITH deleted AS (
         DELETE FROM blobs WHERE unused_since < now() - make_interval(secs => $1)
         AND NOT EXISTS (SELECT FROM file_blobs WHERE object = blobs.object) RETURNING object
     )
     INSERT INTO garbage SELECT object FROM deleted ON CONFLICT DO NOTHING",
];

const CLEAN_UPS: [&str; 7] = [
    "UPDATE files SET unused_since = now() WHERE unused_since IS NULL
     AND NOT EXISTS (SELECT FROM folder_files WHERE file = id)",
    "UPDATE blobs SET unused_since = now() WHERE unused_since IS NULL
     AND NOT EXISTS (SELECT FROM file_blobs WHERE object = blobs.object)",
    "DELETE FROM records WHERE body IS NULL AND version <= (SELECT min(records_version) FROM servers)",
    "DELETE FROM idempotency_keys WHERE created_at < now() - interval '1 day'",
    "DELETE FROM usage WHERE NOT EXISTS (
         SELECT FROM records WHERE kind = 'keys' AND id = key AND body IS NOT NULL
     )",
    "UPDATE counters SET value = greatest(value, (
         SELECT position FROM events ORDER BY position DESC OFFSET 10000 LIMIT 1
     )) WHERE name = 'trimmed_events'",
    "WITH trimmed AS (SELECT value FROM counters WHERE name = 'trimmed_events')
     DELETE FROM events USING trimmed WHERE position <= value",
];

impl Blobs {
    /// Collects garbage, unless some server has begun to within the last `interval`. Returns how many
    /// objects it has deleted.
    pub async fn collect(&self, interval: Duration, delay: Duration) -> Result<usize> {
        let pool = &self.database.pool;
        let turn = query(
            "UPDATE counters SET value = extract(epoch FROM now())
             WHERE name = 'collected_at' AND value <= extract(epoch FROM now()) - $1",
        );
        let turn = turn.bind(interval.as_secs_f64()).execute(pool).await?;
        if turn.rows_affected() == 0 {
            return Ok(0);
        }
        for sweep in SWEEPS {
            query(sweep).bind(delay.as_secs_f64()).execute(pool).await?;
        }
        for clean_up in CLEAN_UPS {
            query(clean_up).execute(pool).await?;
        }
        let mut count = 0;
        loop {
            let select = query_scalar("SELECT object FROM garbage LIMIT 1000");
            let objects: Vec<String> = select.fetch_all(pool).await?;
            if objects.is_empty() {
                return Ok(count);
            }
            stream::iter(objects.clone())
                .map(|object| async move { self.bucket.delete(&object_name(&object)).await })
                .buffer_unordered(DELETIONS_AT_ONCE)
                .try_collect::<()>()
                .await?;
            let forget = query("DELETE FROM garbage WHERE object = ANY($1)").bind(&objects);
            forget.execute(pool).await?;
            count += objects.len();
        }
    }
}
