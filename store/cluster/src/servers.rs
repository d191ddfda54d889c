//! The servers, each with one lease that covers all that it holds.
//!
//! A lease that has expired is still renewed, unless another server has ended it by then. So an
//! outage of the database costs nobody its lease.

use std::time::Duration;

use sqlx::{PgTransaction, query, query_as, query_scalar};

use crate::database::{signed, unsigned, within_timeout};
use crate::{Database, Result};

const MAX_CANDIDATES: i64 = 16;

/// Another server.
#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    /// It is new each time that the server joins.
    pub id: String,
    /// Its end of the link between servers.
    pub address: String,
}

/// What a server reports with each renewal.
#[derive(Default)]
pub struct ServerStatus {
    /// Whether it is stopping.
    pub is_draining: bool,
    /// How many more VMs it has room for.
    pub free_count: u64,
    /// The bytes that those may have.
    pub free_memory: u64,
    /// What it can start from without a download.
    pub templates: Vec<String>,
    /// A key's id for each VM that is no sandbox, if the key has a quota of running VMs.
    pub run_keys: Vec<String>,
    /// It has seen the records up to this version.
    pub records_version: u64,
}

/// Each number rises when something has changed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    /// The version of the newest record.
    pub records: u64,
    /// The position of the newest event.
    pub events: u64,
    /// How often servers have left.
    pub departures: u64,
}

/// A server that takes new work, as it last reported.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// Who it is.
    pub peer: Peer,
    /// Servers with the same value can resume each other's guests.
    pub cpu: String,
    /// As in [`ServerStatus`].
    pub free_count: u64,
    /// As in [`ServerStatus`].
    pub free_memory: u64,
    /// As in [`ServerStatus`].
    pub templates: Vec<String>,
}

impl Database {
    /// Gives a new server its lease.
    pub async fn join(
        &self,
        own: &Peer,
        host_name: &str,
        cpu: &str,
        lease: Duration,
    ) -> Result<()> {
        let insert = query(
            "INSERT INTO servers (id, host_name, address, cpu, expires_at)
             VALUES ($1, $2, $3, $4, now() + make_interval(secs => $5))",
        )
        .bind(&own.id)
        .bind(host_name)
        .bind(&own.address)
        .bind(cpu)
        .bind(lease.as_secs_f64());
        within_timeout(async { Ok(insert.execute(&self.lease_pool).await.map(drop)?) }).await
    }

    /// Returns `None` if the lease has been ended.
    pub async fn renew(
        &self,
        server: &str,
        lease: Duration,
        status: &ServerStatus,
    ) -> Result<Option<Counters>> {
        let update = query_as(
            "UPDATE servers SET expires_at = greatest(expires_at, now() + make_interval(secs => $2)),
                 is_draining = $3, free_count = $4, free_memory = $5, templates = $6, run_keys = $7,
                 records_version = $8
             WHERE id = $1
             RETURNING (SELECT value FROM counters WHERE name = 'records'),
                 (SELECT value FROM counters WHERE name = 'events'),
                 (SELECT value FROM counters WHERE name = 'departures')",
        )
        .bind(server)
        .bind(lease.as_secs_f64())
        .bind(status.is_draining)
        .bind(signed(status.free_count))
        .bind(signed(status.free_memory))
        .bind(&status.templates)
        .bind(&status.run_keys)
        .bind(signed(status.records_version));
        let row = within_timeout(async { Ok(update.fetch_optional(&self.lease_pool).await?) });
        Ok(row.await?.map(|(records, events, departures)| Counters {
            records: unsigned(records),
            events: unsigned(events),
            departures: unsigned(departures),
        }))
    }

    /// Ends the leases that have expired, and returns their servers' ids. Call it only after the
    /// database has been in reach for a whole lease, so that the others have had their chance.
    pub async fn end_expired_leases(&self) -> Result<Vec<String>> {
        within_timeout(async {
            let any = query_scalar("SELECT EXISTS (SELECT FROM servers WHERE expires_at < now())");
            if !any.fetch_one(&self.pool).await? {
                return Ok(Vec::new());
            }
            let mut transaction = self.begin().await?;
            let expired: Vec<String> = query_scalar(
                "SELECT id FROM servers WHERE expires_at < now() FOR UPDATE SKIP LOCKED",
            )
            .fetch_all(&mut *transaction)
            .await?;
            end_leases(transaction, &expired).await.map(|()| expired)
        })
        .await
    }

    /// Ends a server's own lease, and so frees all that it holds.
    pub async fn leave(&self, server: &str) -> Result<()> {
        within_timeout(async { end_leases(self.begin().await?, &[server.into()]).await }).await
    }

    /// Those of `servers` that have no lease.
    pub async fn departed(&self, servers: &[String]) -> Result<Vec<String>> {
        let select = query_scalar("SELECT unnest($1::text[]) EXCEPT SELECT id FROM servers");
        within_timeout(async { Ok(select.bind(servers).fetch_all(&self.pool).await?) }).await
    }

    /// The other servers with the most room. With `cpu`, only those that have it.
    pub async fn candidates(&self, own: &str, cpu: Option<&str>) -> Result<Vec<Candidate>> {
        let select = query_as(
            "SELECT id, address, cpu, free_count, free_memory, templates FROM servers
             WHERE id <> $1 AND NOT is_draining AND expires_at > now() AND cpu = coalesce($2, cpu)
             ORDER BY free_count > 0 DESC, free_memory DESC, random() LIMIT $3",
        )
        .bind(own)
        .bind(cpu)
        .bind(MAX_CANDIDATES);
        let rows = within_timeout(async { Ok(select.fetch_all(&self.pool).await?) }).await?;
        let candidate = |(id, address, cpu, free_count, free_memory, templates)| Candidate {
            peer: Peer { id, address },
            cpu,
            free_count: unsigned(free_count),
            free_memory: unsigned(free_memory),
            templates,
        };
        Ok(rows.into_iter().map(candidate).collect())
    }

    /// Whether every other server has seen the records up to `version`.
    pub async fn is_followed(&self, own: &str, version: u64) -> Result<bool> {
        let select = query_scalar(
            "SELECT NOT EXISTS (SELECT FROM servers WHERE id <> $1 AND records_version < $2)",
        )
        .bind(own)
        .bind(signed(version));
        within_timeout(async { Ok(select.fetch_one(&self.pool).await?) }).await
    }
}

/// The sandboxes that ran on those servers are lost, and due at once so that a server says so.
async fn end_leases(mut transaction: PgTransaction<'_>, servers: &[String]) -> Result<()> {
    for statement in [
        "UPDATE sandboxes SET state = 'lost', due_at = 0 WHERE server = ANY($1) AND state = 'running'",
        "DELETE FROM servers WHERE id = ANY($1)",
        "UPDATE counters SET value = value + cardinality($1::text[]) WHERE name = 'departures'",
    ] {
        query(statement)
            .bind(servers)
            .execute(&mut *transaction)
            .await?;
    }
    Ok(transaction.commit().await?)
}
