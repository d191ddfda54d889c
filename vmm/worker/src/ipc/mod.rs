//! Passes typed messages between processes, with file descriptors as fields.
//!
//! A message is a struct or an enum. Its plain fields travel in postcard, and its descriptors as
//! `SCM_RIGHTS`, in the order of the fields. The bytes never name a descriptor, so no two fields
//! can get the same one. A message with too few or too many descriptors is refused.
//!
//! A message that is generic over `F` is sent with `BorrowedFd`s and received with `File`s, so the
//! sender duplicates nothing.

mod codec;
mod file;
mod socket;
#[cfg(test)]
mod tests;

pub use self::codec::{BestEffort, Decode, Decoder, Encode, Encoder};
pub(crate) use self::codec::{message, serde_fields};
pub use self::file::read_value;
pub(crate) use self::file::write_value;
pub use self::socket::{Message, MessageSocket, receive, wait_for};
