//! The pages that a guest is expected to touch.

use serde::{Deserialize, Serialize};

use super::huge_page::{first_page, pages_in};
use crate::pages::{Pages, difference, union};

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

    /// What is left of this set once `applied` has been copied and mapped.
    pub(super) fn without(&self, applied: &Self) -> Self {
        let copied = Vec::from_iter(applied.huge_regions.iter().copied().map(pages_in));
        let copied = union([copied, applied.written.clone()].concat());
        let written = difference(&self.written, &copied);
        let mut touched = difference(&difference(&self.touched, &applied.touched), &copied);
        let mut huge_regions = self.huge_regions.clone();
        huge_regions.retain(|region| !applied.huge_regions.contains(region));
        // A page that is copied has to be mapped again.
        touched.extend(written.iter().cloned());
        touched.extend(huge_regions.iter().copied().map(first_page));
        Self {
            written,
            touched: union(touched),
            huge_regions,
        }
    }

    /// Adds the pages of `other`.
    pub fn add(&mut self, other: &Self) {
        self.written = union([&self.written[..], &other.written].concat());
        self.touched = union([&self.touched[..], &other.touched].concat());
        self.huge_regions.extend(&other.huge_regions);
    }
}
