//! What the requests with an idempotency key have made.

use sqlx::{query, query_as};

use crate::database::within_timeout;
use crate::{Database, Result};

/// What a server is to do with such a request.
#[derive(Debug, PartialEq)]
pub enum Attempt {
    /// Carry it out, and then call [`Database::end_attempt`].
    Begun,
    /// Ask again later, since another server is carrying it out.
    UnderWay,
    /// Answer with what an earlier attempt has made.
    Done(Vec<String>),
    /// Refuse it, since the key came with another request before.
    Mismatch,
}

impl Database {
    /// `id` and `request` are digests. A server makes one attempt at a time for each `id`.
    pub async fn begin_attempt(&self, id: &str, request: &str, server: &str) -> Result<Attempt> {
        let upsert = query_as(
            "INSERT INTO idempotency_keys AS old (id, request, server) VALUES ($1, $2, $3)
             ON CONFLICT (id) DO UPDATE SET server = CASE
                 WHEN old.request = $2 AND old.results IS NULL THEN coalesce(old.server, $3)
                 ELSE old.server END
             RETURNING request = $2, server IS NOT DISTINCT FROM $3, results",
        )
        .bind(id)
        .bind(request)
        .bind(server);
        let row = within_timeout(async { Ok(upsert.fetch_one(&self.pool).await?) });
        Ok(match row.await? {
            (false, _, _) => Attempt::Mismatch,
            (_, _, Some(results)) => Attempt::Done(results),
            (_, true, None) => Attempt::Begun,
            (_, false, None) => Attempt::UnderWay,
        })
    }

    /// With no `results`, the next attempt may begin.
    pub async fn end_attempt(
        &self,
        id: &str,
        server: &str,
        results: Option<&[String]>,
    ) -> Result<()> {
        let update = query(
            "UPDATE idempotency_keys SET server = NULL, results = $3 WHERE id = $1 AND server = $2",
        )
        .bind(id)
        .bind(server)
        .bind(results);
        within_timeout(async { Ok(update.execute(&self.pool).await.map(drop)?) }).await
    }
}
