//! Uploads and downloads files, as blobs that are named by their SHA-256.
//!
//! An object's name is the digest and a random suffix. A blob that is collected and uploaded again
//! gets a new suffix, so a deletion that comes late can't hit it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use ring::digest::{SHA256, digest};
use spacelet_store::sparse::ranges_with_data;
use sqlx::{query, query_as, query_scalar};
use tokio::sync::Semaphore;

use crate::chunk::{Chunk, ChunkReader};
use crate::database::with_retries;
use crate::error::blocking;
use crate::{Bucket, Database, Error, NamedLocks, Result};

const BLOBS_AT_ONCE_PER_FILE: usize = 4;
/// Bounds the memory that transfers take.
const FILES_AT_ONCE: usize = 8;

/// Returns all but the holes of a file that has been synced, in order. It may block.
pub type FindData = Arc<dyn Fn(&File) -> io::Result<Vec<Range<u64>>> + Send + Sync>;

/// The bucket, with its index in the database.
pub struct Blobs {
    pub(crate) database: Database,
    pub(crate) bucket: Bucket,
    transfers: Semaphore,
    uploads: NamedLocks,
    find_data: FindData,
}

struct Uploaded {
    digest: String,
    object: String,
}

impl Blobs {
    /// Connects to nothing yet.
    pub fn new(database: Database, bucket: Bucket) -> Self {
        Self {
            database,
            bucket,
            transfers: Semaphore::new(FILES_AT_ONCE),
            uploads: NamedLocks::default(),
            find_data: Arc::new(ranges_with_data),
        }
    }

    /// For a file system that doesn't tell where holes are. It is used for the files of saves and
    /// templates, whose holes can be gigabytes.
    #[must_use]
    pub fn finding_data_with(mut self, find_data: FindData) -> Self {
        self.find_data = find_data;
        self
    }

    /// Uploads what the bucket lacks of `file`, and returns an id that follows from its contents.
    /// The id says nothing of zeros at the end, so the caller keeps the length.
    pub async fn upload(&self, file: File) -> Result<String> {
        let blobs = self.upload_blobs(file, Arc::new(ranges_with_data)).await?;
        let digests = String::from_iter(blobs.iter().map(|blob| &*blob.digest));
        let id = sha256(digests.as_bytes());
        self.add_file(&id, blobs).await.map(|()| id)
    }

    /// Uploads a file that never changes. It isn't even read if a file with this `id` is there.
    pub(crate) async fn upload_as(&self, id: &str, file: File) -> Result<()> {
        let _guard = self.uploads.lock(id).await;
        let keep = || async {
            let statement = query_scalar(
                "WITH kept AS (UPDATE files SET unused_since = NULL WHERE id = $1 AND unused_since IS NOT NULL)
                 SELECT EXISTS (SELECT FROM files WHERE id = $1)",
            );
            Ok(statement.bind(id).fetch_one(&self.database.pool).await?)
        };
        if with_retries(keep).await? {
            return Ok(());
        }
        let blobs = self.upload_blobs(file, self.find_data.clone()).await?;
        self.add_file(id, blobs).await
    }

    /// Writes the file `id` into the empty file `into`, and gives that `length`.
    pub async fn download(&self, id: &str, length: u64, into: File) -> Result<()> {
        let _permit = self.transfers.acquire().await;
        let pool = &self.database.pool;
        let select = || async {
            let statement = query_scalar(
                "SELECT array(SELECT object FROM file_blobs WHERE file = id) FROM files WHERE id = $1",
            );
            Ok(statement.bind(id).fetch_optional(pool).await?)
        };
        let objects: Vec<String> = with_retries(select)
            .await?
            .ok_or_else(|| Error::Collected(id.into()))?;
        let into = Arc::new(into);
        stream::iter(objects)
            .map(|object| self.download_blob(object, into.clone()))
            .buffer_unordered(BLOBS_AT_ONCE_PER_FILE)
            .try_collect::<()>()
            .await?;
        blocking(move || Ok(into.set_len(length)?)).await
    }

    async fn download_blob(&self, object: String, into: Arc<File>) -> Result<()> {
        let name = object_name(&object);
        let bytes = self.bucket.get(&name).await?;
        blocking(move || {
            let damaged = |cause: &dyn std::fmt::Display| {
                Error::Damaged(format!("the object {name} can't be used: {cause}"))
            };
            let bytes = bytes.ok_or_else(|| damaged(&"it is missing from the bucket"))?;
            if !object.starts_with(&sha256(&bytes)) {
                return Err(damaged(&"it does not have its digest"));
            }
            let chunk = Chunk::decode(&bytes).map_err(|error| damaged(&error))?;
            Ok(chunk.write_to(&into)?)
        })
        .await
    }

    async fn upload_blobs(&self, file: File, find_data: FindData) -> Result<Vec<Uploaded>> {
        let _permit = self.transfers.acquire().await;
        let reader = blocking(move || {
            let ranges = find_data(&file)?;
            Ok(ChunkReader::new(file, ranges))
        })
        .await?;
        let read = |mut reader: ChunkReader| {
            blocking(move || {
                let bytes = reader.next()?;
                Ok(bytes.map(|bytes| ((sha256(&bytes), bytes), reader)))
            })
        };
        stream::try_unfold(reader, read)
            .map_ok(|(digest, bytes)| self.upload_blob(digest, bytes))
            .try_buffered(BLOBS_AT_ONCE_PER_FILE)
            .try_collect()
            .await
    }

    /// The row comes first, so that the bucket never has an object that the database doesn't list.
    async fn upload_blob(&self, digest: String, bytes: Vec<u8>) -> Result<Uploaded> {
        let pool = &self.database.pool;
        let register = || async {
            let statement = query_as(
                "INSERT INTO blobs VALUES ($1, $1 || '.' || gen_random_uuid())
                 ON CONFLICT (digest) DO UPDATE SET unused_since = NULL RETURNING object, is_stored",
            );
            Ok(statement.bind(&digest).fetch_one(pool).await?)
        };
        let (object, is_stored): (String, bool) = with_retries(register).await?;
        if is_stored {
            return Ok(Uploaded { digest, object });
        }
        self.bucket.put(&object_name(&object), bytes).await?;
        let confirm = || async {
            let statement = query(
                "WITH stored AS (UPDATE blobs SET is_stored = true WHERE object = $1 RETURNING 1)
                 INSERT INTO garbage SELECT $1 WHERE NOT EXISTS (SELECT FROM stored) ON CONFLICT DO NOTHING",
            );
            Ok(statement.bind(&object).execute(pool).await?)
        };
        with_retries(confirm).await?;
        Ok(Uploaded { digest, object })
    }

    /// A foreign key refuses a blob that was collected meanwhile.
    async fn add_file(&self, id: &str, blobs: Vec<Uploaded>) -> Result<()> {
        let objects = Vec::from_iter(blobs.into_iter().map(|blob| blob.object));
        let insert = || async {
            let statement = query(
                "WITH new AS (
                     INSERT INTO files VALUES ($1) ON CONFLICT (id) DO UPDATE SET unused_since = NULL RETURNING id
                 )
                 INSERT INTO file_blobs SELECT id, unnest($2::text[]) FROM new ON CONFLICT DO NOTHING",
            );
            Ok(statement
                .bind(id)
                .bind(&objects)
                .execute(&self.database.pool)
                .await?)
        };
        with_retries(insert).await.map(drop)
    }
}

pub(crate) fn object_name(object: &str) -> String {
    format!("blobs/{object}")
}

fn sha256(bytes: &[u8]) -> String {
    let hash = digest(&SHA256, bytes);
    String::from_iter(hash.as_ref().iter().map(|byte| format!("{byte:02x}")))
}
