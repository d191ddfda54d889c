//! The volumes of all keys: folders in the data folder, which outlast the sandboxes that mount them.
//!
//! Each file calls only those before it in this order: `usage`, `volume`, `archive`, `registry`,
//! `quota`, `holding`, `files`.

mod archive;
mod files;
mod holding;
mod quota;
mod registry;
mod usage;
mod volume;

pub(super) use self::archive::upload as upload_volume;
pub use self::files::{VolumeFiles, WriteOptions};
#[cfg(test)]
pub use self::quota::VolumeWriter;
pub use self::registry::{KIND, Volumes};
pub use self::volume::{Volume, VolumeRecord};
