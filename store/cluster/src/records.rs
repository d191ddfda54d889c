//! Small records, of which every server keeps a copy by following their versions.

use sqlx::{PgTransaction, query, query_as, query_scalar};

use crate::database::{begin_in, signed, take_lock, unsigned, within_timeout};
use crate::folders::FolderChanges;
use crate::{Database, Result};

/// The latest state of a record.
pub struct Record {
    /// Such as `keys`.
    pub kind: String,
    /// Unique within the kind.
    pub id: String,
    /// Higher than that of any record that was written earlier.
    pub version: u64,
    /// `None` if it has been deleted.
    pub body: Option<String>,
}

/// A lock over all servers, which is held until this is dropped.
pub struct RecordLock {
    _transaction: PgTransaction<'static>,
}

impl Database {
    /// Hold the lock only for as long as a few queries take.
    pub async fn lock(&self, name: &str) -> Result<RecordLock> {
        within_timeout(async {
            let mut transaction = begin_in(&self.lock_pool).await?;
            take_lock(&mut transaction, name).await?;
            Ok(RecordLock {
                _transaction: transaction,
            })
        })
        .await
    }

    /// Writes a record, or deletes it if `body` is `None`. Returns the new version.
    pub async fn write_record(
        &self,
        kind: &str,
        id: &str,
        body: Option<&str>,
        folders: &FolderChanges,
    ) -> Result<u64> {
        within_timeout(async {
            let mut transaction = self.begin().await?;
            // The holder of the record's folder takes the same lock first.
            query("SELECT FROM records WHERE kind = $1 AND id = $2 FOR UPDATE")
                .bind(kind)
                .bind(id)
                .execute(&mut *transaction)
                .await?;
            folders.apply(&mut transaction).await?;
            let version = query_scalar(
                "WITH next AS (UPDATE counters SET value = value + 1 WHERE name = 'records' RETURNING value)
                 INSERT INTO records SELECT $1, $2, value, $3 FROM next
                 ON CONFLICT (kind, id) DO UPDATE SET version = excluded.version, body = excluded.body
                 RETURNING version",
            )
            .bind(kind)
            .bind(id)
            .bind(body)
            .fetch_one(&mut *transaction)
            .await?;
            transaction.commit().await?;
            Ok(unsigned(version))
        })
        .await
    }

    /// The records that are newer than `version`, oldest first, and the version that they bring the
    /// caller to.
    pub async fn records_after(&self, version: u64) -> Result<(Vec<Record>, u64)> {
        // The counter's row comes too, since the newest record may be a deletion that is forgotten.
        let select = query_as(
            "SELECT kind, id, version, body FROM records WHERE version > $1
             UNION ALL SELECT '', '', value, NULL FROM counters WHERE name = 'records'
             ORDER BY 3, 1 DESC",
        )
        .bind(signed(version));
        let rows = within_timeout(async { Ok(select.fetch_all(&self.pool).await?) }).await?;
        let record = |(kind, id, version, body)| Record {
            kind,
            id,
            version: unsigned(version),
            body,
        };
        let mut records = Vec::from_iter(rows.into_iter().map(record));
        let counter = records.pop().map_or(version, |counter| counter.version);
        Ok((records, counter))
    }

    /// A number that is kept with a record, and that no server follows.
    pub async fn progress(&self, kind: &str, id: &str) -> Result<Option<u64>> {
        let select = query_scalar("SELECT max(progress) FROM records WHERE kind = $1 AND id = $2")
            .bind(kind)
            .bind(id);
        let progress: Option<i64> =
            within_timeout(async { Ok(select.fetch_one(&self.pool).await?) }).await?;
        Ok(progress.map(unsigned))
    }

    /// Raises that number.
    pub async fn raise_progress(&self, kind: &str, id: &str, progress: u64) -> Result<()> {
        let update = query(
            "UPDATE records SET progress = greatest(progress, $3) WHERE kind = $1 AND id = $2",
        )
        .bind(kind)
        .bind(id)
        .bind(signed(progress));
        within_timeout(async { Ok(update.execute(&self.pool).await.map(drop)?) }).await
    }
}
