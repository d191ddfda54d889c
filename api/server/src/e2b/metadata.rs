//! Metadata on files, kept as extended attributes under `user.e2b.`.
//!
//! Reading the attributes slows every listing, so that starts only once an upload has set some.

use std::collections::BTreeMap;

use axum::http::HeaderMap;
use serde_json::{Value, json};

use super::error::{E2bError, Result};
use super::files::MAX_DESCRIBED_BYTES;
use super::guest::Guest;
use super::guest_commands;

const HEADER_PREFIX: &str = "x-metadata-";
const MAX_NAME_BYTES: usize = 246;
/// What fits in the one block that ext4 has for a file's attributes.
const MAX_BYTES: usize = 4000;
const OVERHEAD_PER_ATTRIBUTE: usize = 28;
/// Small enough that the longest paths still fit in a command line.
const PATHS_AT_ONCE: usize = 100;

pub type Metadata = BTreeMap<String, String>;

pub fn from_headers(headers: &HeaderMap) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    let mut bytes = 0;
    for header in headers.keys() {
        let Some(name) = header.as_str().strip_prefix(HEADER_PREFIX) else {
            continue;
        };

        bytes += OVERHEAD_PER_ATTRIBUTE + name.len() + headers[header].len();
        if let Ok(value) = headers[header].to_str()
            && (1..=MAX_NAME_BYTES).contains(&name.len())
            && bytes <= MAX_BYTES
        {
            metadata.insert(name.into(), value.into());
        } else {
            return Err(E2bError::invalid(format_args!(
                "metadata is ASCII, with names of 1 to {MAX_NAME_BYTES} bytes and {MAX_BYTES} bytes in all"
            )));
        }
    }
    Ok(metadata)
}

impl Guest {
    /// Sets metadata on files that were just written, and so have none yet.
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
            let paths = Vec::from_iter(
                files
                    .iter()
                    .map(|file| file["path"].as_str().unwrap_or_default()),
            );
            let found = guest_commands::exchange_metadata(self, &paths, new).await?;
            for (file, metadata) in files.iter_mut().zip(found) {
                bytes += metadata
                    .iter()
                    .map(|(name, value)| OVERHEAD_PER_ATTRIBUTE + name.len() + value.len())
                    .sum::<usize>();
                if bytes > MAX_DESCRIBED_BYTES {
                    return Err(E2bError::invalid("the files' metadata is over 32 MiB"));
                }
                file["metadata"] = json!(metadata);
            }
        }
        Ok(())
    }
}
