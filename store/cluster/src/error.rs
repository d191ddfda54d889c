//! Why a call failed.

use std::io;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// After [`Database`](Self::Database) or [`Timeout`](Self::Timeout), a write may have happened or not.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting is wrong.
    #[error("{0}")]
    Invalid(String),
    /// PostgreSQL can't be reached, or has refused.
    #[error("cannot use the database: {0}")]
    Database(#[from] sqlx::Error),
    /// PostgreSQL is too slow.
    #[error("the database does not answer")]
    Timeout,
    /// The object storage can't be reached, or has refused.
    #[error("cannot use the object storage: {0}")]
    Bucket(#[from] object_store::Error),
    /// The caller no longer has the lease that its write needs.
    #[error("this server has lost its lease")]
    Fenced,
    /// The write would take the key past its quota of sandboxes.
    #[error("this key may have {0} sandboxes; remove one")]
    TooManySandboxes(u64),
    /// The write would take the key past its quota of running sandboxes.
    #[error("this key may run {0} sandboxes at once")]
    TooManyRunning(u64),
    /// The file was collected while it was being transferred. Another attempt may work.
    #[error("the file {0} was deleted meanwhile")]
    Collected(String),
    /// Something that is stored is not what was written.
    #[error("{0}")]
    Damaged(String),
    /// This machine's own disk has failed.
    #[error("cannot copy stored files: {0}")]
    Io(#[from] io::Error),
}

/// Runs `work` on a thread that may block.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(io::Error::other)?
}
