//! What the protocol needs to know of a sandbox and the guest doesn't keep.
//!
//! It is stored with the sandbox's record, and its copies inherit it. So it is users' data: add
//! only optional fields.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::interpreter::Known;
use super::watches::Watcher;

/// Their place in a record's `adapter`.
const KEY: &str = "e2b";

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Notes {
    pub contexts: Vec<Known>,
    pub watchers: BTreeMap<u64, Watcher>,
    pub has_metadata: bool,
}

impl Notes {
    pub fn read(adapter: &Value) -> Self {
        Self::deserialize(&adapter[KEY]).unwrap_or_default()
    }

    pub fn change(adapter: &mut Value, change: impl FnOnce(&mut Self)) {
        let mut notes = Self::read(adapter);
        change(&mut notes);
        *adapter = json!({KEY: notes});
    }
}

/// A guest that boots anew gives the numbers of the old one's contexts and watches to others.
pub fn note_boot(adapter: &mut Value) {
    Notes::change(adapter, |notes| {
        notes.contexts.clear();
        notes.watchers.clear();
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored() -> [Value; 2] {
        let sandbox = include_str!("../golden/sandbox-v1.json");
        let snapshot = include_str!("../golden/snapshot-v1.json");
        [sandbox, snapshot].map(|text| text.parse::<Value>().unwrap()["adapter"].take())
    }

    #[test]
    fn version_1_is_read_and_written_as_it_always_was() {
        for golden in stored() {
            let mut adapter = golden.clone();
            Notes::change(&mut adapter, |notes| assert!(!notes.contexts.is_empty()));
            assert_eq!(adapter, golden);
        }
    }

    #[test]
    fn a_boot_leaves_only_what_is_known_of_files() {
        let [mut adapter, _] = stored();
        note_boot(&mut adapter);
        let left = json!({"contexts": [], "watchers": {}, "has_metadata": true});
        assert_eq!(adapter, json!({"e2b": left}));
    }
}
