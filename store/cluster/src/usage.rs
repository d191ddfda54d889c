//! What each key has used, and what it holds now, over all servers.

use std::collections::HashMap;

use sqlx::{query, query_as};

use crate::database::{signed, unsigned, within_timeout};
use crate::{Database, Error, Result};

/// Totals, or what is added to them.
#[derive(Clone, Copy, Default)]
#[allow(missing_docs, reason = "the server's API describes them")]
pub struct Usage {
    pub runs: u64,
    pub sandboxes: u64,
    pub vcpu_seconds: f64,
    pub memory_gib_seconds: f64,
}

/// What counts against a key's quota of disk space.
#[derive(Clone, Copy, Default)]
pub struct Holdings {
    /// The bytes of its folders.
    pub stored: u64,
    /// The memory and disk sizes of its running sandboxes.
    pub reserved: u64,
}

impl Database {
    /// Adds to keys' totals. With `batch`, a server's id and a rising number, a repeat adds nothing.
    pub async fn add_usage(
        &self,
        batch: Option<(&str, u64)>,
        amounts: &[(String, Usage)],
    ) -> Result<()> {
        within_timeout(async {
            let mut transaction = self.begin().await?;
            if let Some((server, number)) = batch {
                let (last,): (i64,) =
                    query_as("SELECT usage_batch FROM servers WHERE id = $1 FOR NO KEY UPDATE")
                        .bind(server)
                        .fetch_optional(&mut *transaction)
                        .await?
                        .ok_or(Error::Fenced)?;
                if last >= signed(number) {
                    return Ok(());
                }
                query("UPDATE servers SET usage_batch = $2 WHERE id = $1")
                    .bind(server)
                    .bind(signed(number))
                    .execute(&mut *transaction)
                    .await?;
            }
            let usages = || amounts.iter().map(|(_, usage)| usage);
            query(
                "INSERT INTO usage AS old
                 SELECT * FROM unnest($1::text[], $2::bigint[], $3::bigint[], $4::float8[], $5::float8[])
                 ORDER BY 1
                 ON CONFLICT (key) DO UPDATE SET runs = old.runs + excluded.runs,
                     sandboxes = old.sandboxes + excluded.sandboxes,
                     vcpu_seconds = old.vcpu_seconds + excluded.vcpu_seconds,
                     memory_gib_seconds = old.memory_gib_seconds + excluded.memory_gib_seconds",
            )
            .bind(Vec::from_iter(amounts.iter().map(|(key, _)| key.clone())))
            .bind(Vec::from_iter(usages().map(|usage| signed(usage.runs))))
            .bind(Vec::from_iter(usages().map(|usage| signed(usage.sandboxes))))
            .bind(Vec::from_iter(usages().map(|usage| usage.vcpu_seconds)))
            .bind(Vec::from_iter(usages().map(|usage| usage.memory_gib_seconds)))
            .execute(&mut *transaction)
            .await?;
            Ok(transaction.commit().await?)
        })
        .await
    }

    /// The totals of those of `keys` that have any.
    pub async fn usage(&self, keys: &[String]) -> Result<HashMap<String, Usage>> {
        let select = query_as("SELECT * FROM usage WHERE key = ANY($1)").bind(keys);
        let rows = within_timeout(async { Ok(select.fetch_all(&self.pool).await?) }).await?;
        let totals = |(key, runs, sandboxes, vcpu_seconds, memory_gib_seconds)| {
            let usage = Usage {
                runs: unsigned(runs),
                sandboxes: unsigned(sandboxes),
                vcpu_seconds,
                memory_gib_seconds,
            };
            (key, usage)
        };
        Ok(rows.into_iter().map(totals).collect())
    }

    /// What each of `keys` holds.
    pub async fn holdings(&self, keys: &[String]) -> Result<HashMap<String, Holdings>> {
        let select = query_as(
            "SELECT wanted,
                 (SELECT coalesce(sum(bytes), 0)::bigint FROM (
                     SELECT max(bytes) AS bytes FROM folders JOIN folder_files ON folder = name
                     WHERE key = wanted GROUP BY file
                 ) AS files),
                 (SELECT coalesce(sum(memory + disk), 0)::bigint FROM sandboxes
                  WHERE key = wanted AND state = 'running')
             FROM unnest($1::text[]) AS wanted",
        )
        .bind(keys);
        let rows = within_timeout(async { Ok(select.fetch_all(&self.pool).await?) }).await?;
        let holdings = |(key, stored, reserved)| {
            let holdings = Holdings {
                stored: unsigned(stored),
                reserved: unsigned(reserved),
            };
            (key, holdings)
        };
        Ok(rows.into_iter().map(holdings).collect())
    }

    /// How many VMs those of `keys` that have any run on other servers than `own`.
    pub async fn vms_elsewhere(&self, own: &str, keys: &[String]) -> Result<HashMap<String, u64>> {
        let select = query_as(
            "SELECT key, count(*) FROM (
                 SELECT key FROM sandboxes WHERE state = 'running' AND server <> $1
                 UNION ALL SELECT unnest(run_keys) FROM servers WHERE id <> $1
             ) AS vms WHERE key = ANY($2) GROUP BY key",
        )
        .bind(own)
        .bind(keys);
        let rows: Vec<(String, i64)> =
            within_timeout(async { Ok(select.fetch_all(&self.pool).await?) }).await?;
        let counts = rows.into_iter();
        Ok(counts.map(|(key, count)| (key, unsigned(count))).collect())
    }
}
