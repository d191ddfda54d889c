//! Copies bytes between streams, without looking at them.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};

use super::{Outcome, Stream};

/// The buffer for each direction. Nothing more is read until the buffer has been written, so a slow
/// reader slows the sender.
pub(crate) const BUFFER_SIZE: usize = 64 << 10;

/// Copies both ways until both directions have ended, passing a half-close along.
pub(crate) async fn copy_bidirectional(
    client: &mut dyn Stream,
    server: &mut dyn Stream,
) -> Outcome {
    let (from_client, to_client) = split(client);
    let (from_server, to_server) = split(server);
    match tokio::try_join!(
        copy_and_shutdown(from_client, to_server),
        copy_and_shutdown(from_server, to_client)
    ) {
        Ok(_) => Outcome::Closed,
        Err(_) => Outcome::Reset,
    }
}

/// Copies `source` to `sink`, then shuts `sink` down. Tokio's `copy` won't do: it reads ahead, and
/// loses its buffered bytes on an error.
pub(crate) async fn copy_and_shutdown(
    mut source: impl AsyncRead + Unpin,
    mut sink: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_SIZE);
    while source.read_buf(&mut buffer).await? > 0 {
        sink.write_all(&buffer).await?;
        sink.flush().await?;
        buffer.clear();
    }
    sink.shutdown().await
}
