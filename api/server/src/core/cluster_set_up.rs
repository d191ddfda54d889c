//! Prepares a cluster's stores, before a server opens them.

use std::sync::Arc;
use std::thread;

use spacelet_cluster::{Blobs, Database, FolderChanges};

use super::cluster::ClusterStores;
use super::first_key::{Replacement, replacement};
use super::keys::{self, FIRST_KEY_ID, KeyRecord};
use super::record_store::{encode_body, records_of_kind};
use super::webhooks::{self, WebhookRecord};
use crate::{Code, Result, secret};

/// Migrates the database, checks the bucket, and runs `work`. It blocks, inside a runtime or not.
pub fn with_stores<T: Send>(
    stores: &ClusterStores,
    work: impl AsyncFnOnce(Database, Arc<Blobs>) -> Result<T> + Send,
) -> Result<T> {
    let run = || {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .enable_all()
            .build();
        let runtime = runtime.map_err(|error| Code::Internal.because(error))?;
        runtime.block_on(async {
            let database = Database::new(&stores.database);
            database.migrate().await?;
            let bucket = stores.bucket.clone();
            bucket
                .check_belongs_to(&database, &secret::random::<16>()?)
                .await?;
            work(database.clone(), Blobs::new(database, bucket).into()).await
        })
    };
    thread::scope(|scope| scope.spawn(run).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// As for a single server.
pub async fn ensure_first_key(
    database: &Database,
    given: Option<String>,
) -> Result<Option<String>> {
    let _lock = database
        .lock(&format!("{} {FIRST_KEY_ID}", keys::KIND))
        .await?;
    let (records, _) = database.records_after(0).await?;
    let stored: Vec<KeyRecord> = records_of_kind(&records, keys::KIND)?;
    let Some(Replacement { record, new_secret }) = replacement(&stored, given)? else {
        return Ok(None);
    };
    let no_folders = FolderChanges::default();
    for webhook in records_of_kind::<WebhookRecord>(&records, webhooks::KIND)? {
        if webhook.key == FIRST_KEY_ID {
            database
                .write_record(webhooks::KIND, &webhook.id, None, &no_folders)
                .await?;
        }
    }
    let body = encode_body(record)?;
    database
        .write_record(keys::KIND, FIRST_KEY_ID, Some(&body), &no_folders)
        .await?;
    Ok(new_secret)
}
