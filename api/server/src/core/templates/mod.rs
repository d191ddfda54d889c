//! The templates that the server offers, which keys may use them, and their builds.

mod access;
mod build;
mod builds;
mod catalog;
mod maintenance;
mod offered;
mod owned;
mod shares;
mod sources;
mod uploads;

pub use self::access::Templates;
pub use self::build::{Build, BuildState, LogLine};
pub use self::builds::{BuildSpec, Builds};
pub use self::catalog::{Catalog, is_built_in};
pub use self::maintenance::maintain;
pub use self::offered::{MaxSize, NO_CGROUP, OfferedTemplate};
pub(super) use self::owned::{
    BuildResult, DISKS_FOLDER, KIND as OWNED_KIND, template_id_of, upload_build,
};
pub use self::owned::{DEFAULT_TAG, TemplateRecord, split_tag, template_id};
pub(super) use self::shares::{KIND as SHARES_KIND, ShareRecord};
