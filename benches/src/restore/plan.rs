//! Which parts of the restore benchmark to run, and how often.

use spacelet_vmm::Language;
use spacelet_vmm::host::Clock;

use crate::samples::Guest;

/// One part of the restore benchmark.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    /// One sandbox at a time, with its phases
    Single,
    /// A sandbox that was restored ahead of its request
    Pool,
    /// Five small programs that no prefaulting was trained on
    Programs,
    /// pandas, beside a fresh `python3`; by default only with `--template data`
    Pandas,
    /// A whole `spacelet run` process
    Process,
    /// Many requests at one moment
    Burst,
    /// Sandboxes made, used and torn down in each second
    Rate,
    /// A boot, with no snapshot
    Boot,
    /// A machine with 4 GiB
    Large,
    /// A snapshot and a root disk that are not in the page cache
    Cold,
}

impl Part {
    /// Whether it means anything with this guest, in this kind of time.
    pub fn suits(self, clock: Clock, guest: Guest) -> bool {
        match self {
            Self::Single | Self::Burst | Self::Rate | Self::Large => true,
            Self::Pool | Self::Programs | Self::Pandas | Self::Process | Self::Boot => {
                guest == Guest::Linux
            }
            // Waiting for a disk takes no instructions.
            Self::Cold => clock != Clock::Counted,
        }
    }
}

/// What the restore benchmark is to measure. A count that is left out follows from the clock.
#[derive(Debug, Clone)]
pub struct Plan {
    /// In the order of running.
    pub parts: Vec<Part>,
    /// The only language to run, rather than Python and JavaScript.
    pub language: Option<Language>,
    /// The samples of [`Part::Single`], to which other parts' are in proportion.
    pub runs: Option<u32>,
    /// The samples of [`Part::Boot`].
    pub cold_boots: Option<u32>,
    /// The sizes of bursts, and how many sandboxes are under way for a rate.
    pub at_once: Vec<u32>,
}
