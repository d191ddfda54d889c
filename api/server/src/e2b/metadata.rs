//! Metadata on files, kept as extended attributes under `user.e2b.`.
//!
//! Each use starts a process in the guest, so they are read only once an upload has set some.

use std::collections::BTreeMap;

use axum::http::HeaderMap;
use serde_json::{Value, json};
use spacelet_vmm::Command;

use super::error::{E2bError, Result};
use super::files::MAX_DESCRIBED_BYTES;
use super::guest::Guest;

const HEADER_PREFIX: &str = "x-metadata-";
const MAX_NAME_BYTES: usize = 246;
/// What fits in the one block that ext4 has for them.
const MAX_BYTES: usize = 4000;
const OVERHEAD_PER_ATTRIBUTE: usize = 28;
/// So that the longest paths still fit in a command.
const PATHS_AT_ONCE: usize = 100;

pub type Metadata = BTreeMap<String, String>;

pub fn from_headers(headers: &HeaderMap) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    let mut bytes = 0;
    for header in headers.keys() {
        let Some(name) = header.as_str().strip_prefix(HEADER_PREFIX) else {
            continue;
        };
        let value = headers[header].to_str().ok();
        bytes += OVERHEAD_PER_ATTRIBUTE + name.len() + headers[header].len();
        match value.filter(|_| (1..=MAX_NAME_BYTES).contains(&name.len()) && bytes <= MAX_BYTES) {
            Some(value) => metadata.insert(name.into(), value.into()),
            None => {
                return Err(E2bError::invalid(format_args!(
                    "metadata is ASCII, with names of 1 to {MAX_NAME_BYTES} bytes and {MAX_BYTES} bytes in all"
                )));
            }
        };
    }
    Ok(metadata)
}

impl Guest {
    /// Gives it to files that were just written, and so have none.
    pub async fn set_metadata(&self, files: &mut [Value], metadata: &Metadata) -> Result<()> {
        if metadata.is_empty() {
            return Ok(());
        }
        self.update_stored_data(|data| data.has_metadata = true)
            .await?;
        self.exchange_metadata(files, metadata).await
    }

    /// Adds the field `metadata` to descriptions that have a `path`.
    pub async fn add_metadata(&self, files: &mut [Value]) -> Result<()> {
        if self.stored_data().has_metadata {
            self.exchange_metadata(files, &Metadata::new()).await
        } else {
            Ok(())
        }
    }

    async fn exchange_metadata(&self, files: &mut [Value], new: &Metadata) -> Result<()> {
        let mut bytes = 0;
        for files in files.chunks_mut(PATHS_AT_ONCE) {
            let command = Command::new("python3")
                .args(["-I", "-S", "-c", include_str!("python/metadata.py")])
                .args([new.len().to_string()])
                .args(new.iter().flat_map(|(name, value)| [name, value]))
                .args(
                    files
                        .iter()
                        .map(|file| file["path"].as_str().unwrap_or_default()),
                );
            let output = self.as_root(command, "use the files' metadata").await?;
            let output = String::from_utf8_lossy(&output);
            for (file, line) in files.iter_mut().zip(output.lines()) {
                bytes += line.len() + OVERHEAD_PER_ATTRIBUTE * line.matches('\t').count();
                if bytes > MAX_DESCRIBED_BYTES {
                    return Err(E2bError::invalid("the files' metadata is over 32 MiB"));
                }
                file["metadata"] = json!(Metadata::from_iter(pairs(line)));
            }
        }
        Ok(())
    }
}

/// Names and values take turns, with tabs between them.
fn pairs(line: &str) -> impl Iterator<Item = (String, String)> {
    let mut words = line.split('\t').map(String::from);
    std::iter::from_fn(move || words.next().zip(words.next()))
}
