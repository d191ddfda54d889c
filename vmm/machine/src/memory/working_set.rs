//! The pages that a guest is expected to touch.

use serde::{Deserialize, Serialize};

use crate::pages::Pages;

/// The pages that a guest touched for some job. It is only a hint, and changes no page's contents.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkingSet {
    /// The pages that the guest wrote.
    pub written: Vec<Pages>,
    /// The pages that the guest read or wrote.
    pub touched: Vec<Pages>,
    /// The 2 MiB regions that are copied whole, into huge pages. They are not stored.
    #[serde(skip)]
    pub huge_regions: Vec<u32>,
}

impl WorkingSet {
    /// The most runs in either list, so that a few sets fit in a message.
    pub(crate) const MAX_RUNS: usize = 2500;
}
