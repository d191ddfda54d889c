//! The templates that the server offers, which keys may use them, and their builds.

mod access;
mod builds;
mod catalog;
mod shares;

pub use self::access::Templates;
pub use self::catalog::{Catalog, NO_CGROUP, OfferedTemplate, is_built_in};
