//! Support for guests that were saved with protocol version 1.
//!
//! Such a guest refuses each later request with `ENOSYS`, which callers see as `Unsupported`. Only
//! reading from an offset has a substitute.

use std::io::ErrorKind;

use spacelet_error::{Error, Result};

use super::file_io::FileReader;
use crate::sandbox::call::ServiceCall;
use crate::sandbox::mode::Mode;

/// Returns `opened`, unless the guest can't seek. In that case it reads the file `from_start`, and
/// drops the bytes before `offset`.
pub(super) async fn or_skip_to<M: Mode>(
    opened: Result<FileReader<M>>,
    from_start: impl Future<Output = Result<ServiceCall>>,
    mut offset: u64,
) -> Result<FileReader<M>> {
    if !matches!(opened, Err(Error::Guest { kind, .. }) if kind == ErrorKind::Unsupported) {
        return opened;
    }
    let mut reader = FileReader::new(from_start.await?).await?;
    while offset > 0
        && let Some(mut chunk) = reader.next_chunk().await?
    {
        let skipped = offset.min(chunk.len() as u64);
        reader.unread = chunk.split_off(skipped as usize).into();
        offset -= skipped;
    }
    Ok(reader)
}
