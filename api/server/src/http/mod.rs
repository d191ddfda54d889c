//! The HTTP plumbing that the adapters share.

pub mod drain;
pub mod errors;
pub mod extract;
pub mod guarded_stream;
pub mod guest_ports;
pub mod idempotency;
pub mod origin;
pub mod signed_url;
pub mod streaming;
