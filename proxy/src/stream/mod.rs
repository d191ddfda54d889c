//! Byte streams: the trait, how a stream ends, adapters, and copying between two streams.

mod adapters;
mod copy;
mod deferred_error;

use tokio::io::{AsyncRead, AsyncWrite};

pub(crate) use self::adapters::{AllowUncleanEof, with_prefix};
pub(crate) use self::copy::{BUFFER_SIZE, copy_and_shutdown, copy_bidirectional};
pub(crate) use self::deferred_error::DeferredWriteError;

/// A two-way byte stream, on which `shutdown` closes only the sending half.
///
/// The proxy shuts a stream down after it has written all of the stream's data. A stream that is
/// dropped without a shutdown was cut short, and its peer should see a reset.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// How the caller of [`Proxy::serve`](crate::Proxy::serve) should end the guest's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a connection that isn't reset looks as if its data were complete"]
pub enum Outcome {
    /// Close it in the ordinary way, so that the guest can read all that was written.
    Closed,
    /// Reset it: it was refused without an answer, or cut short.
    Reset,
}
