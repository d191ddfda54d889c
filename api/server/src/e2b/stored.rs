//! What this adapter needs to know of a sandbox, and the guest doesn't keep.
//!
//! It is stored in the sandbox's record, and the sandbox's copies inherit it. So it is users' data:
//! add only optional fields. The core empties the lists and maps here when the guest boots anew.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// This adapter's field in a record's `adapter_data`.
const KEY: &str = "e2b";

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct StoredData {
    pub contexts: Vec<StoredContext>,
    pub watchers: BTreeMap<u64, Watcher>,
    /// Whether any upload has set metadata on a file.
    pub has_metadata: bool,
}

/// A context as clients know it.
#[derive(Clone, Deserialize, Serialize)]
pub struct StoredContext {
    pub id: String,
    pub language: String,
    pub cwd: String,
    /// The context's id in the guest.
    #[serde(rename = "number")]
    pub guest_id: u64,
}

/// A watch that the client polls.
#[derive(Clone, Deserialize, Serialize)]
pub struct Watcher {
    pub position: u64,
    /// The watched folder, if events are to include descriptions of its entries.
    #[serde(rename = "described")]
    pub entries_folder: Option<String>,
}

impl StoredData {
    pub fn read(adapter: &Value) -> Self {
        Self::deserialize(&adapter[KEY]).unwrap_or_default()
    }

    pub fn change(adapter: &mut Value, change: impl FnOnce(&mut Self)) {
        let mut data = Self::read(adapter);
        change(&mut data);
        *adapter = json!({KEY: data});
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored() -> [Value; 2] {
        let sandbox = include_str!("../core/golden/sandbox-v1.json");
        let snapshot = include_str!("../core/golden/snapshot-v1.json");
        [sandbox, snapshot].map(|text| text.parse::<Value>().unwrap()["adapter"].take())
    }

    #[test]
    fn version_1_is_read_and_written_as_it_always_was() {
        for golden in stored() {
            let mut adapter = golden.clone();
            StoredData::change(&mut adapter, |data| assert!(!data.contexts.is_empty()));
            assert_eq!(adapter, golden);
        }
    }

    #[test]
    fn a_boot_leaves_only_what_is_known_of_files() {
        let mut record: crate::core::SandboxRecord =
            serde_json::from_str(include_str!("../core/golden/sandbox-v1.json")).unwrap();
        record.forget_guest_objects();
        let left = json!({"contexts": [], "watchers": {}, "has_metadata": true});
        assert_eq!(record.adapter_data, json!({"e2b": left}));
    }
}
