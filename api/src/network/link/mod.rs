//! The link between the outer `spacelet` process and the inner one on the emulated host.
//!
//! The inner process has no network and few files, so it opens a channel for each thing that it needs
//! from the real machine. The outer process opens one for each client that it has accepted.

mod inner;
mod outer;
mod request;
#[cfg(test)]
mod tests;

pub use self::inner::InnerLink;
pub use self::outer::{ClusterServices, OuterLink, Services, guarded_network};
