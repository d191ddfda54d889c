//! The supervisor's handles on the zygote and its workers.

mod capture;
mod cgroup;
mod disks;
mod jail;
mod mount;
mod process;
mod spawn;
mod usage;
mod worker;
mod zygote;

pub use self::capture::{
    Captured, FileBacking, PreparedCapture, UncheckedCapture, layer_index_file, read_only,
};
pub use self::disks::Disks;
pub use self::jail::Jail;
pub use self::mount::{MountQuota, ServedFolder};
pub use self::worker::Worker;
pub use self::zygote::Zygote;
