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
    /// A clean run in a sandbox that is rewound
    Rewind,
    /// A server's `/v1/run`, with its default settings and with nothing made ahead
    Server,
    /// The same for everyday programs, which no prefaulting was trained on
    Programs,
    /// A server's new sandbox, and its first cell
    Cell,
    /// A server's `exec` of `python3 -c`
    Exec,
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
            // Waiting for a disk takes no instructions.
            Self::Cold => clock != Clock::Counted,
            _ => guest == Guest::Linux,
        }
    }

    /// Whether it starts the `spacelet` command, which boots only Spacelet's own kernel.
    pub(super) fn starts_command(self) -> bool {
        matches!(
            self,
            Self::Server | Self::Programs | Self::Cell | Self::Exec | Self::Process
        )
    }
}

/// What the restore benchmark is to measure. A count that is left out follows from the clock.
#[derive(Debug, Clone)]
pub struct Plan {
    /// In the order of running.
    pub parts: Vec<Part>,
    /// The only language to run, rather than all.
    pub language: Option<Language>,
    /// The samples of most parts. The slower parts take a fraction of them.
    pub runs: Option<u32>,
    /// The samples of each of [`Part::Programs`].
    pub program_runs: Option<u32>,
    /// The file names of the only programs to run in [`Part::Programs`], or none for all.
    pub programs: Vec<String>,
    /// The samples of [`Part::Boot`].
    pub cold_boots: Option<u32>,
    /// The sizes of bursts, and how many sandboxes are under way for a rate.
    pub at_once: Vec<u32>,
}
