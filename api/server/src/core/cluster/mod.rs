//! This server's place in a cluster: its lease, its copy of the shared records, and its link to the
//! other servers. The parts of the core that keep something use this instead of the data folder.

mod feed;
mod identity;
mod link;
mod member;
mod options;

pub use self::link::{OWN_REQUEST_HEADER, TARGET_HEADER, Unsent, relay};
pub use self::member::{Cluster, Location, Need};
pub use self::options::{ClusterOptions, ClusterStores, Tunnel, Watchdog};

/// Where in the data folder a server has its copies, apart from any single server's data.
pub const CLUSTER_FOLDER: &str = "cluster";
