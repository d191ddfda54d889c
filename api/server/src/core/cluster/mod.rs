//! This server's place in a cluster: its lease, its copy of the shared records, and its link to the
//! other servers. The parts of the core that keep something use this instead of the data folder.

mod feed;
mod identity;
mod link;
mod member;
mod options;

pub use self::link::{TARGET_HEADER, Unsent, relay};
pub use self::member::{Cluster, Location, Need};
pub use self::options::{ClusterOptions, ClusterStores, Tunnel, Watchdog};
