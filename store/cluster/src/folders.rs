//! Named sets of uploaded files.

use std::collections::BTreeMap;

use sqlx::{PgTransaction, query, query_as, query_scalar};

use crate::database::{signed, unsigned, within_timeout};
use crate::{Database, Result};

/// A save, a template or a volume. Its files are kept for as long as it is.
#[derive(Clone)]
pub struct Folder {
    /// Unique in the cluster.
    pub name: String,
    /// The id of the key that owns it.
    pub key: String,
    /// What its writer needs in order to put it together again.
    pub manifest: Vec<u8>,
    /// By their ids, with the bytes that count against the key. A file counts once for each key.
    pub files: BTreeMap<String, u64>,
}

/// What happens to folders in the same transaction as a record's change.
#[derive(Clone, Default)]
pub struct FolderChanges {
    /// Each replaces any folder of its name.
    pub written: Vec<Folder>,
    /// By name. They need not exist.
    pub removed: Vec<String>,
}

impl FolderChanges {
    /// Writes one folder.
    pub fn writing(folder: Folder) -> Self {
        Self {
            written: vec![folder],
            removed: Vec::new(),
        }
    }

    /// Removes these folders.
    pub fn removing(names: impl IntoIterator<Item = String>) -> Self {
        Self {
            written: Vec::new(),
            removed: names.into_iter().collect(),
        }
    }

    pub(crate) async fn apply(&self, transaction: &mut PgTransaction<'_>) -> Result<()> {
        if !self.removed.is_empty() {
            query("DELETE FROM folders WHERE name = ANY($1)")
                .bind(&self.removed)
                .execute(&mut **transaction)
                .await?;
        }
        for folder in &self.written {
            query(
                "INSERT INTO folders VALUES ($1, $2, $3)
                 ON CONFLICT (name) DO UPDATE SET manifest = excluded.manifest",
            )
            .bind(&folder.name)
            .bind(&folder.key)
            .bind(&folder.manifest)
            .execute(&mut **transaction)
            .await?;
            query(
                "WITH wanted AS (SELECT * FROM unnest($2::text[], $3::bigint[]) AS wanted (file, bytes)),
                 dropped AS (
                     DELETE FROM folder_files AS old WHERE folder = $1
                     AND NOT EXISTS (SELECT FROM wanted WHERE file = old.file)
                 ),
                 used AS (
                     UPDATE files SET unused_since = NULL FROM wanted
                     WHERE id = file AND unused_since IS NOT NULL
                 )
                 INSERT INTO folder_files SELECT $1, file, bytes FROM wanted ON CONFLICT DO NOTHING",
            )
            .bind(&folder.name)
            .bind(Vec::from_iter(folder.files.keys().cloned()))
            .bind(Vec::from_iter(folder.files.values().copied().map(signed)))
            .execute(&mut **transaction)
            .await?;
        }
        Ok(())
    }
}

impl Database {
    /// The manifest of the folder `name`.
    pub async fn manifest(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let select = query_scalar("SELECT manifest FROM folders WHERE name = $1").bind(name);
        within_timeout(async { Ok(select.fetch_optional(&self.pool).await?) }).await
    }

    /// What each of these folders counts against its key.
    pub async fn folder_sizes(&self, names: &[String]) -> Result<BTreeMap<String, u64>> {
        let select = query_as(
            "SELECT folder, sum(bytes)::bigint FROM folder_files WHERE folder = ANY($1) GROUP BY 1",
        );
        let rows: Vec<(String, i64)> =
            within_timeout(async { Ok(select.bind(names).fetch_all(&self.pool).await?) }).await?;
        let sizes = rows.into_iter();
        Ok(sizes.map(|(name, bytes)| (name, unsigned(bytes))).collect())
    }
}
