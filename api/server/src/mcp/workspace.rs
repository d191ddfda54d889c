//! The sandbox in which a call runs, and the folder at which it starts.

use std::path::PathBuf;

use derive_more::Deref;

use crate::core::Lease;

#[derive(Deref)]
pub struct Workspace {
    #[deref]
    pub lease: Lease,
    /// Where the shell, cells and relative paths start. Empty for the template's working folder.
    pub folder: PathBuf,
}
