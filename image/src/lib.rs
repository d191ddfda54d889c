//! Root disks for sandboxes, and the cache that holds what Spacelet builds.

mod base;
pub mod cache;
mod data;
mod error;
mod packages;
#[cfg(feature = "templates")]
pub mod recipe;
mod scratch;
#[cfg(feature = "templates")]
pub mod source;
mod tool;
#[cfg(feature = "templates")]
pub mod tree;

pub use base::{BASE, ROOT_DISK};
pub use data::DATA;
pub use error::Error;
pub use scratch::{format_scratch_disk, has_journal};
