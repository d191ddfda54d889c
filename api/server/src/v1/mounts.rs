//! Mounts, as requests and descriptions have them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::core::{MountRecord, MountSource};
use crate::{Code, Result};

/// A volume or a client's folder, at a path in the guest. It has exactly one of the two.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    /// The name of one of the key's volumes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<String>,
    /// The id under which a client serves a folder of its own machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_folder: Option<String>,
    /// An absolute path in the guest.
    pub path: String,
    /// The default is false.
    #[serde(default)]
    pub writable: bool,
}

pub fn records(mounts: Vec<Mount>) -> Result<Vec<MountRecord>> {
    let record = |mount: Mount| {
        let source = match (mount.volume, mount.client_folder) {
            (Some(name), None) => MountSource::Volume(name),
            (None, Some(id)) => MountSource::ClientFolder(id),
            _ => {
                return Err(Code::Invalid.because("a mount has either `volume` or `client_folder`"));
            }
        };
        Ok(MountRecord {
            source,
            path: mount.path,
            writable: mount.writable,
        })
    };
    mounts.into_iter().map(record).collect()
}

pub fn describe(records: &[MountRecord]) -> Vec<Mount> {
    let describe = |record: MountRecord| {
        let (volume, client_folder) = match record.source {
            MountSource::Volume(name) => (Some(name), None),
            MountSource::ClientFolder(id) => (None, Some(id)),
        };
        Mount {
            volume,
            client_folder,
            path: record.path,
            writable: record.writable,
        }
    };
    records.iter().cloned().map(describe).collect()
}
