//! The command line of `spacelet bench`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum, value_parser};
use spacelet_benches::Part;
use spacelet_server::units;
use spacelet_vmm::Language;
use spacelet_vmm::host::Clock;

use crate::commands::sizes::TemplateChoice;

#[derive(Subcommand)]
pub enum Benchmark {
    /// Time sandboxes from the request to the restore, the first reply and the first result
    ///
    /// Where KVM can't run Linux, it times a probe guest natively, Linux in counted time, and a
    /// cold page cache in emulated time.
    Restore(Restore),
    /// Time a boot with no snapshot, up to the first Python result
    Boot {
        /// How many boots to time [default: 20 natively, else 2]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
        runs: Option<u32>,
        #[command(flatten)]
        common: Common,
    },
    /// Measure the memory and the CPU time that idle sandboxes take
    Density {
        /// How many to keep alive at once
        #[arg(long, value_name = "N", default_value_t = 200)]
        #[arg(value_parser = value_parser!(u32).range(1..=10_000))]
        sandboxes: u32,
        /// How long to watch them idle
        #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::duration)]
        idle: Duration,
        /// How much memory one more takes and frees, before it is idle for as long
        #[arg(long, value_name = "SIZE", default_value = "400M", value_parser = whole_mib)]
        freed: u32,
        #[command(flatten)]
        common: Common,
    },
    /// Time a fork's pause of its parent, and the child's first result
    Fork {
        /// How many families to time [default: 50 natively, else 2]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
        runs: Option<u32>,
        /// How much each parent changes, from 1M to 1G
        #[arg(long, value_name = "SIZE", default_value = "10M", value_parser = whole_mib)]
        change: u32,
        /// How many generations a family has; the first and the last are timed
        #[arg(long, value_name = "N", default_value_t = 5)]
        #[arg(value_parser = value_parser!(u32).range(1..=1000))]
        generations: u32,
        /// A second size of memory to measure
        #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = units::size)]
        other_memory: u64,
        #[command(flatten)]
        common: Common,
    },
    /// Measure the throughput of vsock and of the block device
    Io {
        /// How many transfers of each kind to time [default: 20 natively, else 3]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
        runs: Option<u32>,
        /// The size of a transfer, from 1M to 1G [default: 128M natively, else 16M]
        #[arg(long, value_name = "SIZE", value_parser = whole_mib)]
        size: Option<u32>,
        #[command(flatten)]
        common: Common,
    },
    /// Time git status and a long read on a mounted folder, and on the guest's own disk
    Mount {
        /// How many times to time each [default: 10 natively, else 2]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
        runs: Option<u32>,
        /// How many files the repository has
        #[arg(long, value_name = "N", default_value = "1000", value_parser = value_parser!(u32).range(1..=100_000))]
        files: u32,
        /// The size of the file to read, from 1M to 1G
        #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = whole_mib)]
        size: u32,
        #[command(flatten)]
        common: Common,
    },
    /// Start and discard sandboxes, and fail if descriptors, threads, memory or files pile up
    ///
    /// Where KVM can't run Linux, it cycles a probe guest natively, and Linux in emulated time.
    Soak {
        /// How many sandboxes [default: 10000 natively, else 2000]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(10..=100_000_000))]
        cycles: Option<u32>,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Args)]
pub struct Restore {
    /// Run only these parts
    #[arg(long, value_name = "PART,...", value_delimiter = ',')]
    pub only: Vec<Part>,
    /// Run only programs in this language
    #[arg(long)]
    pub lang: Option<Lang>,
    /// How many samples to take; the slower parts take fewer [default: 500 natively, else 30]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    pub runs: Option<u32>,
    /// Run only these everyday programs, such as primes.py
    #[arg(long, value_name = "FILE,...", value_delimiter = ',')]
    pub programs: Vec<String>,
    /// How many samples to take of each everyday program [default: 30 natively, else 3]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    pub program_runs: Option<u32>,
    /// How many boots to time [default: 20 natively, else 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(0..=100_000))]
    pub cold_boots: Option<u32>,
    /// How many sandboxes at once, for bursts and rates [default: 4,32 natively, else 8]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    #[arg(value_parser = value_parser!(u32).range(1..=256))]
    pub at_once: Vec<u32>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Common {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Write every sample and the host's details to a .json or .csv file
    #[arg(long, value_name = "FILE", value_parser = samples_file)]
    pub samples: Option<PathBuf>,
    /// Draw the distributions in an SVG file
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,
    /// Have this Firecracker take turns with Spacelet
    #[arg(long, value_name = "BINARY")]
    pub firecracker: Option<PathBuf>,
    /// Boot this ELF kernel, rather than Spacelet's own
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// Measure only in this kind of time
    #[arg(long)]
    pub clock: Option<ClockName>,
    /// Where the emulated host leaves its samples, for the process that started it.
    #[arg(long, hide = true)]
    pub samples_for_parent: Option<PathBuf>,
    #[command(flatten)]
    pub template: TemplateChoice,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Lang {
    Python,
    Javascript,
    Bash,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ClockName {
    Native,
    Counted,
    Emulated,
}

impl Benchmark {
    pub fn common(&self) -> &Common {
        match self {
            Self::Restore(Restore { common, .. })
            | Self::Boot { common, .. }
            | Self::Density { common, .. }
            | Self::Fork { common, .. }
            | Self::Io { common, .. }
            | Self::Mount { common, .. }
            | Self::Soak { common, .. } => common,
        }
    }
}

impl From<Lang> for Language {
    fn from(lang: Lang) -> Self {
        match lang {
            Lang::Python => Self::Python,
            Lang::Javascript => Self::JavaScript,
            Lang::Bash => Self::Bash,
        }
    }
}

impl From<ClockName> for Clock {
    fn from(name: ClockName) -> Self {
        match name {
            ClockName::Native => Self::Native,
            ClockName::Counted => Self::Counted,
            ClockName::Emulated => Self::Emulated,
        }
    }
}

fn whole_mib(text: &str) -> Result<u32, String> {
    match units::size(text)? {
        bytes if bytes % (1 << 20) == 0 && (1..=1024).contains(&(bytes >> 20)) => {
            Ok((bytes >> 20) as u32)
        }
        _ => Err("give whole MiB, from 1M to 1G".into()),
    }
}

fn samples_file(text: &str) -> Result<PathBuf, &'static str> {
    if text.ends_with(".json") || text.ends_with(".csv") {
        Ok(text.into())
    } else {
        Err("give a name that ends in .json or .csv")
    }
}
