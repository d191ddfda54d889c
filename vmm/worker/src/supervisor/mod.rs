//! The supervisor's handles on the zygote and its workers.

mod capture;
mod cgroup;
mod disks;
mod jail;
mod positional;
mod process;
mod spawn;
mod usage;
mod worker;
mod zygote;

pub use self::capture::{
    Captured, FileBacking, PreparedCapture, UncheckedCapture, layer_index_file, read_only,
};
// The older names, for callers that have not moved.
pub use self::capture::{
    FileBacking as Medium, UncheckedCapture as Written, layer_index_file as plan_file,
};
pub use self::disks::Disks;
pub use self::jail::Jail;
pub use self::worker::Worker;
pub use self::zygote::Zygote;
