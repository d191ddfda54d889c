//! What was measured, and its percentiles.

use serde::{Deserialize, Serialize};
use spacelet_vmm::host::Clock;

pub(crate) const RESTORE: &str = "restore";
pub(crate) const FIRST_REPLY: &str = "first reply";
pub(crate) const FIRST_RESULT: &str = "first result";
pub(crate) const COLD_BOOT: &str = "cold boot";
pub(crate) const TEARDOWN: &str = "teardown";
pub(crate) const MILLISECONDS: &str = "ms";

/// What ran in the VM.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Guest {
    /// The real template.
    Linux,
    /// A few instructions, in a machine of the same size and devices.
    Probe,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum System {
    Spacelet,
    Firecracker,
}

/// The samples of one quantity, in the order in which they were taken.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Series {
    #[serde(flatten)]
    pub(crate) label: Label,
    pub(crate) values: Vec<f64>,
    /// From one more sample, in counted time.
    #[serde(flatten)]
    pub(crate) exits: Option<Exits>,
}

/// What hardware charges for, and counted time leaves out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Exits {
    /// VM exits of every kind.
    pub(crate) exits: usize,
    /// Those among them that are second-level page faults.
    pub(crate) faults: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Label {
    pub(crate) system: System,
    pub(crate) clock: Clock,
    pub(crate) guest: Guest,
    /// Whether anything was made for a sandbox ahead of its request.
    pub(crate) pool: bool,
    pub(crate) case: String,
    pub(crate) measure: String,
    /// Whether it is the length of one step, and so isn't counted from the request.
    pub(crate) phase: bool,
    pub(crate) unit: String,
}

impl Series {
    /// By nearest rank, so it is a value that was measured. No series is empty.
    pub(crate) fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.values.clone();
        sorted.sort_unstable_by(f64::total_cmp);
        sorted[(sorted.len() * percent).div_ceil(100).saturating_sub(1)]
    }
}
