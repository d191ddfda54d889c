//! Calls on a host folder whose names and contents a guest chooses. Every call blocks.
//!
//! A guest may leave links, pipes and trees of any depth there, and rename them at any time. No call
//! leaves the folder, waits for a pipe, or recurses.

mod folder;
mod path;
#[cfg(test)]
mod tests;
mod tree;

pub use self::folder::{ConfinedFolder, EntryInfo};
pub use self::path::ConfinedPath;
pub(crate) use self::tree::{MIN_ENTRY_BYTES, Measurement};
