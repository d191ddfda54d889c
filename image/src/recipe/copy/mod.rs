//! Files from the host, as a layer.

mod context;
mod fingerprint;
mod layer;
mod lookup;
mod owner;
mod pattern;
mod request;

pub use self::lookup::Lookup;
pub(super) use self::owner::{Owner, PLACEHOLDER_ID};
pub use self::request::Copy;
pub(super) use self::request::parse_mode;
