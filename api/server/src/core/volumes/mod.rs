//! The volumes of all keys: folders in the data folder, which outlast the sandboxes that mount them.
//!
//! Each file calls only those before it in this order: `usage`, `volume`, `registry`, `quota`, `files`.

mod files;
mod quota;
mod registry;
mod usage;
mod volume;

pub use self::files::{VolumeFiles, WriteOptions};
pub use self::quota::VolumeWriter;
pub use self::registry::Volumes;
pub use self::volume::Volume;
#[cfg(test)]
pub use self::volume::VolumeRecord;
