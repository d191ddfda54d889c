//! The connections to PostgreSQL, and its schema.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::postgres::{PgConnectOptions, PgPool, PgPoolOptions};
use sqlx::{ConnectOptions, Connection, PgTransaction, SqlSafeStr, query, query_scalar};
use tokio::sync::Mutex;

use crate::{Error, Result};

const MIGRATIONS: [(&str, &str); 1] = [("cluster", include_str!("../migrations/0001_cluster.sql"))];
const TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ATTEMPTS: u32 = 6;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CONNECTIONS: u32 = 8;
const MAX_LOCK_CONNECTIONS: u32 = 4;
/// The timeout frees the locks of a server that has frozen.
const BEGIN: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '20s'";

/// A parsed `postgres://` URL.
#[derive(Clone)]
pub struct DatabaseAddress(PgConnectOptions);

/// Pools of connections, which are made when they are needed. It is cheap to clone.
#[derive(Clone)]
pub struct Database {
    pub(crate) pool: PgPool,
    /// So that a busy pool can't cost the server its lease.
    pub(crate) lease_pool: PgPool,
    /// So that those who hold locks can't take all the connections that they then need.
    pub(crate) lock_pool: PgPool,
    pub(crate) token_search: Arc<Mutex<()>>,
}

impl DatabaseAddress {
    /// What the URL leaves out comes from the `PG*` variables. An error never quotes the URL.
    pub fn parse(url: &str) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            Error::Invalid(format!(
                "`database` must be like postgres://USER:PASSWORD@HOST/NAME: {cause}"
            ))
        };
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(invalid(&"it starts otherwise"));
        }
        let options: PgConnectOptions = url.parse().map_err(|error| invalid(&error))?;
        let options = options.application_name("spacelet");
        Ok(Self(options.disable_statement_logging()))
    }

    /// The host and the port.
    pub fn endpoint(&self) -> (&str, u16) {
        (self.0.get_host(), self.0.get_port())
    }

    /// Connects to the socket `.s.PGSQL.PORT` in `folder` instead.
    #[must_use]
    pub fn through_socket_in(self, folder: &Path) -> Self {
        Self(self.0.socket(folder))
    }
}

impl Database {
    /// Call it inside a tokio runtime.
    pub fn new(address: &DatabaseAddress) -> Self {
        let pool = |max_connections| {
            PgPoolOptions::new()
                .max_connections(max_connections)
                .acquire_timeout(CONNECT_TIMEOUT)
                .idle_timeout(IDLE_TIMEOUT)
                .connect_lazy_with(address.0.clone())
        };
        Self {
            pool: pool(MAX_CONNECTIONS),
            lease_pool: pool(1),
            lock_pool: pool(MAX_LOCK_CONNECTIONS),
            token_search: Arc::default(),
        }
    }

    /// Brings the schema up to date. Any number of servers may do so at once.
    pub async fn migrate(&self) -> Result<()> {
        let migrations = MIGRATIONS
            .into_iter()
            .zip(1..)
            .map(|((name, sql), version)| {
                let kind = MigrationType::Simple;
                Migration::new(version, name.into(), kind, sql.into_sql_str(), false)
            });
        // Not from the pool, whose error would not say why it has no connection.
        let options = self.pool.connect_options();
        let mut connection = within_timeout(async { Ok(options.connect().await?) }).await?;
        let migrator = Migrator::with_migrations(migrations.collect());
        match migrator.run(&mut connection).await {
            Err(MigrateError::VersionMissing(version)) => Err(Error::Invalid(format!(
                "the database has schema version {version}, which only a later release reads"
            ))),
            migrated => {
                migrated.map_err(sqlx::Error::from)?;
                Ok(connection.close().await?)
            }
        }
    }

    /// The setting `name`. The first caller's `value` is the one that lasts.
    pub async fn agree_on(&self, name: &str, value: &str) -> Result<String> {
        within_timeout(async {
            query("INSERT INTO settings VALUES ($1, $2) ON CONFLICT DO NOTHING")
                .bind(name)
                .bind(value)
                .execute(&self.pool)
                .await?;
            let stored = query_scalar("SELECT value FROM settings WHERE name = $1").bind(name);
            Ok(stored.fetch_one(&self.pool).await?)
        })
        .await
    }

    pub(crate) async fn setting(&self, name: &str) -> Result<Option<String>> {
        let stored = query_scalar("SELECT value FROM settings WHERE name = $1").bind(name);
        within_timeout(async { Ok(stored.fetch_optional(&self.pool).await?) }).await
    }

    /// A write that has timed out never overtakes a later one if it is in a transaction: it either
    /// sends no commit, or holds its rows' locks already.
    pub(crate) async fn begin(&self) -> Result<PgTransaction<'static>> {
        begin_in(&self.pool).await
    }
}

pub(crate) async fn begin_in(pool: &PgPool) -> Result<PgTransaction<'static>> {
    Ok(pool.begin_with(BEGIN).await?)
}

/// Waits for the lock of this name, which the transaction then holds until it ends.
pub(crate) async fn take_lock(transaction: &mut PgTransaction<'_>, name: &str) -> Result<()> {
    query("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))")
        .bind(name)
        .execute(&mut **transaction)
        .await?;
    Ok(())
}

/// Boxed, since sqlx's futures are large and deeply nested, and every caller's would be too.
pub(crate) fn within_timeout<'a, T>(
    work: impl Future<Output = Result<T>> + Send + 'a,
) -> BoxFuture<'a, Result<T>> {
    Box::pin(async {
        match tokio::time::timeout(TIMEOUT, work).await {
            Err(_) | Ok(Err(Error::Database(sqlx::Error::PoolTimedOut))) => Err(Error::Timeout),
            Ok(outcome) => outcome,
        }
    })
}

/// Tries again after a timeout, so `work` must be safe to repeat. It is for the statements within
/// a transfer, which can fill the network itself and would be lost whole to one late answer.
pub(crate) async fn with_retries<T, F>(work: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>> + Send,
{
    for _ in 1..ATTEMPTS {
        match within_timeout(work()).await {
            Err(Error::Timeout) => {}
            outcome => return outcome,
        }
    }
    within_timeout(work()).await
}

/// PostgreSQL has no unsigned numbers.
pub(crate) fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

pub(crate) fn unsigned(number: i64) -> u64 {
    number.try_into().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[tokio::test]
    async fn only_timeouts_are_retried_and_not_for_ever() {
        let attempts_until = async |outcome: fn(u32) -> Result<()>| {
            let count = AtomicU32::new(0);
            let attempt = || async { outcome(count.fetch_add(1, Ordering::Relaxed)) };
            (with_retries(attempt).await.is_ok(), count.into_inner())
        };
        let late = |attempt| (attempt == 2).then_some(()).ok_or(Error::Timeout);
        assert_eq!(attempts_until(late).await, (true, 3));
        let silent = |_| Err(sqlx::Error::PoolTimedOut.into());
        assert_eq!(attempts_until(silent).await, (false, ATTEMPTS));
        let refused = |_| Err(sqlx::Error::RowNotFound.into());
        assert_eq!(attempts_until(refused).await, (false, 1));
    }

    #[test]
    fn an_error_about_the_url_leaves_out_its_password() {
        for url in [
            "mysql://user:hunter2@db.test/name",
            "postgres://user:hunter2@db.test:port/name",
            "postgres://user:hunter2@db.test/name?sslmode=maybe",
        ] {
            let error = DatabaseAddress::parse(url).err().unwrap().to_string();
            assert!(error.starts_with("`database` must be"), "{error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
        let address = DatabaseAddress::parse("postgresql://user@db.test:6432/name").unwrap();
        assert_eq!(address.endpoint(), ("db.test", 6432));
    }
}
