//! Bodies that stream from a guest, and from or to a volume.

use std::fs::File;
use std::io::{self, Read};
use std::iter;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use futures_util::{StreamExt, stream};
use spacelet_vmm::{Async, Error, FileInfo, FileKind, FileReader};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::extract::incomplete_body;
use crate::Problem;

const CHUNK_BYTES: usize = 256 << 10;

/// Streams a file, and holds `lease` until the end. A failure breaks the connection, so that a
/// client never takes part of a file for all of it.
pub fn file_body(reader: FileReader<Async>, lease: impl Send + 'static) -> Body {
    Body::from_stream(stream::try_unfold(
        (reader, lease),
        |(mut reader, lease)| async move {
            Ok::<_, Error>(reader.chunk().await?.map(|chunk| (chunk, (reader, lease))))
        },
    ))
}

/// Streams a file of the host. A failure breaks the connection.
pub fn host_file_body(file: Arc<File>) -> Body {
    let read = |file: Arc<File>| -> io::Result<_> {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        (&*file).take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
        Ok((!chunk.is_empty()).then_some((chunk, file)))
    };
    Body::from_stream(stream::try_unfold(file, move |file| async move {
        spawn_blocking(move || read(file)).await?
    }))
}

/// A request's body, for a thread that may block.
pub fn blocking_chunks(body: Body) -> impl Iterator<Item = Result<Bytes, Problem>> + Send {
    let runtime = Handle::current();
    let mut chunks = body.into_data_stream();
    iter::from_fn(move || runtime.block_on(chunks.next()))
        .map(|chunk| chunk.map_err(incomplete_body))
}

/// The bytes of a file's description whose length the guest decides, for limits on listings.
pub fn text_bytes(info: &FileInfo) -> usize {
    let target = match &info.kind {
        FileKind::Link(target) => target.as_os_str().len(),
        _ => 0,
    };
    info.path.as_os_str().len() + info.owner.len() + info.group.len() + target
}
