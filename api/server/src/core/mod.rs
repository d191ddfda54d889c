//! Keys, sandboxes, snapshots, volumes, templates and quotas. Nothing here depends on HTTP or on an adapter.
//!
//! [`Server`] holds the parts. Each part owns its state, and refers only to the parts below it.

mod admission;
mod claims;
mod client_folders;
mod cluster;
mod cluster_set_up;
mod demand;
mod disk_ledger;
mod egress;
mod events;
mod first_key;
mod import;
mod key_changes;
mod key_metrics;
mod keys;
mod launcher;
mod lifecycle;
mod membership;
mod metrics;
mod mount_link;
mod mounts;
mod process_stats;
mod profile;
mod ready;
mod record_store;
mod records;
mod rewound;
mod sandboxes;
mod saves;
mod server;
mod settings;
mod snapshots;
mod templates;
#[cfg(test)]
mod tests;
mod tokens;
mod usage;
mod usage_store;
mod vm_source;
mod volume_removal;
mod volumes;
mod webhooks;

pub use self::client_folders::FolderConnection;
pub use self::cluster::{
    Cluster, ClusterOptions, ClusterStores, Location, Need, OWN_REQUEST_HEADER, TARGET_HEADER,
    Tunnel, Unsent, Watchdog, relay,
};
pub use self::egress::{Egress, HeaderSecret};
pub use self::import::Imported;
pub use self::keys::{FIRST_KEY_ID, Key};
pub use self::launcher::{PrepareTemplate, start_failure};
pub use self::lifecycle::LifecycleLine;
pub use self::profile::SizeRequest;
pub use self::records::{
    MountRecord, MountSource, OnTimeout, RestoreScope, SandboxRecord, SandboxState, SnapshotRecord,
    VmSize, age_cursor,
};
pub use self::rewound::RunSettings;
pub use self::sandboxes::{
    AdmittedVm, Lease, ResumeOptions, SandboxAction, SandboxEntry, SandboxQuery, SandboxSpec,
    Search, SnapshotSpec, VmClaims,
};
pub use self::server::Server;
pub use self::settings::{ConfiguredTemplate, LinkTrace, Options, Settings, temporary_data_folder};
pub use self::templates::{
    Build, BuildSpec, BuildState, DEFAULT_TAG, LogLine, MaxSize, NO_CGROUP, OfferedTemplate,
    TemplateRecord, is_built_in, split_tag, template_id,
};
pub use self::tokens::TokenScope;
pub use self::usage::KeyUsage;
pub use self::volumes::{Volume, VolumeFiles, WriteOptions};
pub use self::webhooks::{Webhook, webhooks_lease};
