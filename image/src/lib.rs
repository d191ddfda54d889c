//! Root disks for sandboxes, and the cache that holds what Spacelet builds.

mod base;
pub mod cache;
pub mod checksum;
mod data;
mod error;
mod packages;
mod scratch;
mod tool;

pub use base::{BASE, ROOT_DISK};
pub use data::DATA;
pub use error::Error;
pub use scratch::format_scratch_disk;
