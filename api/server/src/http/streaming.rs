//! Response bodies that stream from a guest.

use axum::body::Body;
use futures_util::stream;
use spacelet_vmm::{Async, Error, FileInfo, FileKind, FileReader};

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

/// The bytes of a file's description whose length the guest decides, for limits on listings.
pub fn text_bytes(info: &FileInfo) -> usize {
    let target = match &info.kind {
        FileKind::Link(target) => target.as_os_str().len(),
        _ => 0,
    };
    info.path.as_os_str().len() + info.owner.len() + info.group.len() + target
}
