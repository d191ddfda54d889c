//! The sandboxes' rows. Only the server that holds one writes it, with the fencing number that it
//! was given when it took the sandbox.

use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{PgTransaction, Postgres, QueryBuilder, Row, query, query_as, query_scalar};

use crate::database::{signed, take_lock, unsigned, within_timeout};
use crate::folders::FolderChanges;
use crate::{Database, Error, Peer, Result};

/// The right to write a sandbox.
#[derive(Clone, Debug, PartialEq)]
pub struct Fence {
    /// The holder's id.
    pub server: String,
    /// Each new holder gets a higher one.
    pub number: i64,
}

/// A sandbox's record, with the parts of it that queries need.
pub struct SandboxRow {
    /// The sandbox's id.
    pub id: String,
    /// The id of the key that owns it.
    pub key: String,
    /// Lists are sorted by this.
    pub cursor: String,
    /// `running`, `paused` or `lost`.
    pub state: &'static str,
    /// What lists can be filtered by.
    pub labels: Vec<String>,
    /// The kind of server that is known to resume it.
    pub cpu: Option<String>,
    /// In bytes.
    pub memory: u64,
    /// In bytes.
    pub disk: u64,
    /// When a server must take it without a request, in microseconds since 1970.
    pub due_at: Option<i64>,
    /// The whole record.
    pub body: String,
    /// What its signed URLs are signed with.
    pub token: String,
}

/// What is read back of a sandbox.
pub struct StoredSandbox {
    /// The whole record.
    pub body: String,
    /// The server that holds it.
    pub holder: Option<Peer>,
}

/// The limits that a write must keep its key within.
#[derive(Clone, Copy, Default)]
pub struct Quota {
    /// In any state.
    pub sandboxes: Option<u64>,
    /// Of those that run.
    pub running: Option<u64>,
}

/// Selects sandboxes for a list. An empty field selects all.
#[derive(Default)]
pub struct SandboxFilter {
    /// The id of their key.
    pub key: Option<String>,
    /// They are in one of these.
    pub states: Vec<&'static str>,
    /// They have all of these.
    pub labels: Vec<String>,
    /// Their cursors are higher than all of these.
    pub above: Vec<String>,
    /// Their cursors are lower than this.
    pub below: Option<String>,
    /// Whether the highest cursor comes first.
    pub is_descending: bool,
    /// The most to return.
    pub limit: Option<usize>,
}

impl Database {
    /// Adds a sandbox, which `server` then holds with the fencing number 1.
    pub async fn insert_sandbox(
        &self,
        row: &SandboxRow,
        server: Option<&str>,
        folders: &FolderChanges,
        quota: Quota,
    ) -> Result<()> {
        within_timeout(async {
            let mut transaction = self.begin().await?;
            let insert = query(
                "INSERT INTO sandboxes VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, 1)",
            );
            let insert = bind_row(insert, row).bind(server);
            insert.execute(&mut *transaction).await?;
            folders.apply(&mut transaction).await?;
            check_quota(&mut transaction, &row.key, quota).await?;
            Ok(transaction.commit().await?)
        })
        .await
    }

    /// Replaces a sandbox's row.
    pub async fn update_sandbox(
        &self,
        row: &SandboxRow,
        fence: &Fence,
        folders: &FolderChanges,
        quota: Quota,
    ) -> Result<()> {
        within_timeout(async {
            let mut transaction = self.begin().await?;
            let update = query(
                "UPDATE sandboxes SET cursor = $3, state = $4, labels = $5, cpu = $6, memory = $7,
                     disk = $8, due_at = $9, body = $10, token = $11
                 WHERE id = $1 AND key = $2 AND server = $12 AND fence = $13",
            );
            let update = bind_row(update, row).bind(&fence.server).bind(fence.number);
            if update.execute(&mut *transaction).await?.rows_affected() == 0 {
                return Err(Error::Fenced);
            }
            folders.apply(&mut transaction).await?;
            check_quota(&mut transaction, &row.key, quota).await?;
            Ok(transaction.commit().await?)
        })
        .await
    }

    /// Deletes a sandbox's row, if it has one.
    pub async fn delete_sandbox(
        &self,
        id: &str,
        fence: &Fence,
        folders: &FolderChanges,
    ) -> Result<()> {
        within_timeout(async {
            let mut transaction = self.begin().await?;
            let is_ours: Option<bool> = query_scalar(
                "DELETE FROM sandboxes WHERE id = $1
                 RETURNING server IS NOT DISTINCT FROM $2 AND fence = $3",
            )
            .bind(id)
            .bind(&fence.server)
            .bind(fence.number)
            .fetch_optional(&mut *transaction)
            .await?;
            if is_ours == Some(false) {
                return Err(Error::Fenced);
            }
            folders.apply(&mut transaction).await?;
            Ok(transaction.commit().await?)
        })
        .await
    }

    /// Reads a sandbox, whoever holds it.
    pub async fn sandbox(&self, id: &str) -> Result<Option<StoredSandbox>> {
        let select = query(
            "SELECT body, server, address FROM sandboxes LEFT JOIN servers ON servers.id = server
             WHERE sandboxes.id = $1",
        );
        let row = within_timeout(async { Ok(select.bind(id).fetch_optional(&self.pool).await?) });
        row.await?.map(stored_sandbox).transpose()
    }

    /// The id of the sandbox whose token, between `prefix` and `suffix`, has this SHA-256.
    ///
    /// It tries every sandbox, and needs no key. So the whole cluster does one such search at a time.
    pub async fn sandbox_by_token(
        &self,
        [prefix, suffix]: [&[u8]; 2],
        digest: &[u8],
    ) -> Result<Option<String>> {
        within_timeout(async {
            // Those that wait take no connection.
            let _guard = self.token_search.lock().await;
            let mut transaction = self.begin().await?;
            take_lock(&mut transaction, "token search").await?;
            let select = query_scalar(
                "SELECT id FROM sandboxes WHERE sha256($1 || convert_to(token, 'UTF8') || $2) = $3 LIMIT 1",
            )
            .bind(prefix)
            .bind(suffix)
            .bind(digest);
            Ok(select.fetch_optional(&mut *transaction).await?)
        })
        .await
    }

    /// Makes `server` the holder, unless another is. Returns the record and the new fence.
    pub async fn take_sandbox(&self, id: &str, server: &str) -> Result<Option<(String, Fence)>> {
        within_timeout(async {
            let mut transaction = self.begin().await?;
            let taken = query_as(
                "UPDATE sandboxes SET server = $2, fence = fence + 1
                 WHERE id = $1 AND coalesce(server, $2) = $2 RETURNING body, fence",
            )
            .bind(id)
            .bind(server)
            .fetch_optional(&mut *transaction)
            .await?;
            transaction.commit().await?;
            let server = server.into();
            Ok(taken.map(|(body, number)| (body, Fence { server, number })))
        })
        .await
    }

    /// Lets any server take the sandbox. The caller must stop acting as its holder even if this fails.
    pub async fn release_sandbox(&self, id: &str, fence: &Fence) -> Result<()> {
        let update = query(
            "UPDATE sandboxes SET server = NULL WHERE id = $1 AND server = $2 AND fence = $3",
        )
        .bind(id)
        .bind(&fence.server)
        .bind(fence.number);
        within_timeout(async { Ok(update.execute(&self.pool).await.map(drop)?) }).await
    }

    /// The ids of the sandboxes that `server` holds.
    pub async fn held_sandboxes(&self, server: &str) -> Result<Vec<String>> {
        let select = query_scalar("SELECT id FROM sandboxes WHERE server = $1").bind(server);
        within_timeout(async { Ok(select.fetch_all(&self.pool).await?) }).await
    }

    /// Up to `limit` ids of sandboxes that nobody holds, and that are due by `now`. Those with the
    /// label `to_resume` are among them only if they have this `cpu` and need at most `memory`.
    pub async fn due_sandboxes(
        &self,
        now: i64,
        limit: u64,
        (to_resume, cpu, memory): (&str, &str, u64),
    ) -> Result<Vec<String>> {
        // Servers that ask at the same moment get different ones.
        let select = query_scalar(
            "SELECT id FROM (
                 SELECT id FROM sandboxes WHERE server IS NULL AND due_at <= $1
                 AND (NOT $3 = ANY(labels) OR coalesce(cpu, $4) = $4 AND memory <= $5)
                 ORDER BY due_at LIMIT $2 * 16
             ) AS due ORDER BY random() LIMIT $2",
        )
        .bind(now)
        .bind(signed(limit))
        .bind(to_resume)
        .bind(cpu)
        .bind(signed(memory));
        within_timeout(async { Ok(select.fetch_all(&self.pool).await?) }).await
    }

    /// The sandboxes that `filter` selects.
    pub async fn sandboxes(&self, filter: &SandboxFilter) -> Result<Vec<StoredSandbox>> {
        let mut select = QueryBuilder::new(
            "SELECT body, server, (SELECT address FROM servers WHERE servers.id = server) FROM sandboxes",
        );
        filter.push_to(&mut select);
        // A plan that is made without the values would scan the table for a rare label.
        let select = select.build().persistent(false);
        let rows = within_timeout(async { Ok(select.fetch_all(&self.pool).await?) }).await?;
        rows.into_iter().map(stored_sandbox).collect()
    }

    /// The ids of the sandboxes that `filter` selects.
    pub async fn sandbox_ids(&self, filter: &SandboxFilter) -> Result<Vec<String>> {
        let mut select = QueryBuilder::new("SELECT id FROM sandboxes");
        filter.push_to(&mut select);
        let select = select.build_query_scalar().persistent(false);
        within_timeout(async { Ok(select.fetch_all(&self.pool).await?) }).await
    }

    /// How many sandboxes a key has.
    pub async fn count_sandboxes(&self, key: &str) -> Result<u64> {
        let select = query_scalar("SELECT count(*) FROM sandboxes WHERE key = $1").bind(key);
        let count = within_timeout(async { Ok(select.fetch_one(&self.pool).await?) });
        count.await.map(unsigned)
    }
}

impl SandboxFilter {
    fn push_to(&self, select: &mut QueryBuilder<Postgres>) {
        // A client chooses the cursor, and text in PostgreSQL ends before a NUL byte.
        let text = |cursor: &str| cursor.split('\0').next().unwrap_or_default().to_owned();
        select.push(" WHERE true");
        if let Some(key) = &self.key {
            select.push(" AND key = ").push_bind(key);
        }
        match self.states.as_slice() {
            [] => {}
            [state] => _ = select.push(" AND state = ").push_bind(*state),
            states => _ = select.push(" AND state = ANY(").push_bind(states).push(")"),
        }
        if !self.labels.is_empty() {
            select.push(" AND labels @> ").push_bind(&self.labels);
        }
        for cursor in &self.above {
            select.push(" AND cursor > ").push_bind(text(cursor));
        }
        if let Some(cursor) = &self.below {
            select.push(" AND cursor < ").push_bind(text(cursor));
        }
        select.push(" ORDER BY cursor");
        if self.is_descending {
            select.push(" DESC");
        }
        if let Some(limit) = self.limit {
            select.push(" LIMIT ").push_bind(signed(limit as u64));
        }
    }
}

fn bind_row<'a>(
    statement: Query<'a, Postgres, PgArguments>,
    row: &SandboxRow,
) -> Query<'a, Postgres, PgArguments> {
    statement
        .bind(&row.id)
        .bind(&row.key)
        .bind(&row.cursor)
        .bind(row.state)
        .bind(&row.labels)
        .bind(&row.cpu)
        .bind(signed(row.memory))
        .bind(signed(row.disk))
        .bind(row.due_at)
        .bind(&row.body)
        .bind(&row.token)
}

fn stored_sandbox(row: PgRow) -> Result<StoredSandbox> {
    let server: Option<String> = row.try_get(1)?;
    let address: Option<String> = row.try_get(2)?;
    Ok(StoredSandbox {
        body: row.try_get(0)?,
        holder: server
            .zip(address)
            .map(|(id, address)| Peer { id, address }),
    })
}

/// Counts after the write, under a lock that makes other servers' writes for the key wait.
async fn check_quota(transaction: &mut PgTransaction<'_>, key: &str, quota: Quota) -> Result<()> {
    if quota.sandboxes.or(quota.running).is_none() {
        return Ok(());
    }
    take_lock(transaction, &format!("sandboxes {key}")).await?;
    let all = "SELECT count(*) FROM sandboxes WHERE key = $1";
    let running = "SELECT count(*) FROM sandboxes WHERE key = $1 AND state = 'running'";
    if let Some(max) = quota.sandboxes
        && count(transaction, all, key).await? > max
    {
        return Err(Error::TooManySandboxes(max));
    }
    if let Some(max) = quota.running
        && count(transaction, running, key).await? > max
    {
        return Err(Error::TooManyRunning(max));
    }
    Ok(())
}

async fn count(
    transaction: &mut PgTransaction<'_>,
    select: &'static str,
    key: &str,
) -> Result<u64> {
    let count = query_scalar(select).bind(key);
    Ok(unsigned(count.fetch_one(&mut **transaction).await?))
}
