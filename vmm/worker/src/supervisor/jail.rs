//! The operator's choices for the workers' jail.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;

use spacelet_error::{Error, Result};

/// The requirements on each sandbox's jail, and its resource limits.
///
/// The jail itself is always on. By default it has each layer that the host allows, and no limits
/// but the size of the machine.
///
/// ```
/// # use spacelet_worker::supervisor::Jail;
/// let mut jail = Jail::default();
/// jail.strict = true;
/// jail.disk_bytes_per_second = std::num::NonZeroU64::new(200 << 20);
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Jail {
    /// Whether a layer that the host refuses is [`Error::JailIncomplete`], rather than one of the
    /// gaps in `Template::jail_gaps`.
    pub strict: bool,
    /// A cgroup v2 that is delegated to this user, such as `/sys/fs/cgroup/system.slice/my.service`.
    /// It must hold no process itself, and this one must be in a cgroup below it.
    ///
    /// Each sandbox then gets a cgroup there, with an equal share of the CPUs, and with limits on
    /// its worker's memory and threads.
    pub cgroup: Option<PathBuf>,
    /// The most CPU time for each sandbox, where 100 is one CPU. It needs [`cgroup`](Self::cgroup).
    pub cpu_percent: Option<NonZeroU32>,
    /// The most bytes that each sandbox reads from its disks and writes to them.
    pub disk_bytes_per_second: Option<NonZeroU64>,
    /// The most requests that each sandbox makes of its disks.
    pub disk_requests_per_second: Option<NonZeroU64>,
}

impl Jail {
    /// Fails if the settings contradict each other.
    pub fn check(&self) -> Result<()> {
        if self.cpu_percent.is_some() && self.cgroup.is_none() {
            return Err(Error::invalid(
                "a limit on CPU time",
                "needs a delegated cgroup",
            ));
        }
        Ok(())
    }
}
