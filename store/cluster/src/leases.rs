//! Named things that one server at a time is in charge of, until it releases them or its lease ends.

use sqlx::{query, query_as, query_scalar};

use crate::database::within_timeout;
use crate::folders::FolderChanges;
use crate::{Database, Error, Peer, Result};

impl Database {
    /// The server that holds `name`.
    pub async fn holder(&self, name: &str) -> Result<Option<Peer>> {
        let select =
            query_as("SELECT id, address FROM leases JOIN servers ON id = server WHERE name = $1");
        let row = within_timeout(async { Ok(select.bind(name).fetch_optional(&self.pool).await?) });
        Ok(row.await?.map(|(id, address)| Peer { id, address }))
    }

    /// Gives `server` those of `names` that nobody holds, and returns all of `names` that it then holds.
    pub async fn hold(&self, server: &str, names: &[String]) -> Result<Vec<String>> {
        within_timeout(async {
            let mut transaction = self.begin().await?;
            query(
                "INSERT INTO leases SELECT name, $1 FROM unnest($2::text[]) AS name ORDER BY name
                 ON CONFLICT DO NOTHING",
            )
            .bind(server)
            .bind(names)
            .execute(&mut *transaction)
            .await?;
            // The lock waits for a release that had timed out.
            let held = query_scalar(
                "SELECT name FROM leases WHERE server = $1 AND name = ANY($2) FOR SHARE",
            )
            .bind(server)
            .bind(names)
            .fetch_all(&mut *transaction)
            .await?;
            transaction.commit().await?;
            Ok(held)
        })
        .await
    }

    /// The caller must stop acting as the holder even if this fails.
    pub async fn release(&self, server: &str, name: &str) -> Result<()> {
        within_timeout(async {
            let mut transaction = self.begin().await?;
            query("DELETE FROM leases WHERE server = $1 AND name = $2")
                .bind(server)
                .bind(name)
                .execute(&mut *transaction)
                .await?;
            Ok(transaction.commit().await?)
        })
        .await
    }

    /// Changes folders, if `server` holds `name` and the record `kind` and `id` exists.
    pub async fn change_held_folders(
        &self,
        server: &str,
        name: &str,
        (kind, id): (&str, &str),
        changes: &FolderChanges,
    ) -> Result<()> {
        within_timeout(async {
            let mut transaction = self.begin().await?;
            query(
                "SELECT FROM leases, records
                 WHERE server = $1 AND name = $2 AND kind = $3 AND id = $4 AND body IS NOT NULL
                 FOR UPDATE",
            )
            .bind(server)
            .bind(name)
            .bind(kind)
            .bind(id)
            .fetch_optional(&mut *transaction)
            .await?
            .ok_or(Error::Fenced)?;
            changes.apply(&mut transaction).await?;
            Ok(transaction.commit().await?)
        })
        .await
    }
}
