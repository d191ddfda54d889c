//! Files from the host, another image or a URL, as a layer.

mod archive;
mod context;
mod files;
mod fingerprint;
mod ignore;
mod layer;
mod lookup;
mod mode;
mod origin;
mod owner;
mod request;
mod source;

pub use self::context::BuildContext;
pub use self::files::{Download, Files};
pub use self::lookup::Lookup;
pub(super) use self::mode::Mode;
pub(super) use self::owner::{Owner, PLACEHOLDER_ID};
pub use self::request::Copy;
