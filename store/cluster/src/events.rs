//! The latest lifecycle events of all servers, in one order.

use sqlx::{query, query_as};

use crate::database::{signed, unsigned, within_timeout};
use crate::{Database, Result};

/// What came after a position.
pub struct Events {
    /// The events up to this position have been deleted.
    pub trimmed: u64,
    /// With their positions, oldest first.
    pub bodies: Vec<(u64, String)>,
}

impl Database {
    /// Positions follow the clock, so they don't tell how many events other keys have had.
    pub async fn add_events(&self, bodies: &[String]) -> Result<()> {
        let insert = query(
            "WITH last AS (
                 UPDATE counters SET value = cardinality($1::text[])
                     + greatest(value, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint)
                 WHERE name = 'events' RETURNING value
             )
             INSERT INTO events SELECT value - cardinality($1) + number, body
             FROM last, unnest($1) WITH ORDINALITY AS new (body, number)",
        );
        within_timeout(async { Ok(insert.bind(bodies).execute(&self.pool).await.map(drop)?) }).await
    }

    /// The events after `position`.
    pub async fn events_after(&self, position: u64) -> Result<Events> {
        let select = query_as(
            "WITH trimmed AS (SELECT value FROM counters WHERE name = 'trimmed_events')
             SELECT value, '' FROM trimmed
             UNION ALL SELECT position, body FROM events, trimmed WHERE position > greatest($1, value)
             ORDER BY 1",
        )
        .bind(signed(position));
        let rows: Vec<(i64, String)> =
            within_timeout(async { Ok(select.fetch_all(&self.pool).await?) }).await?;
        let mut rows = rows.into_iter().map(|(at, body)| (unsigned(at), body));
        Ok(Events {
            trimmed: rows.next().map_or(0, |(trimmed, _)| trimmed),
            bodies: rows.collect(),
        })
    }
}
