//! Metadata on files, kept as extended attributes under `user.e2b.`.
//!
//! Reading the attributes slows every listing, so listings have them only once an upload has set some.

use std::collections::BTreeMap;
use std::ffi::OsString;

use axum::http::HeaderMap;
use serde_json::{Value, json};
use spacelet_vmm::Error;

use super::error::{E2bError, Result};
use super::files::MAX_DESCRIBED_BYTES;
use super::guest::Guest;
use super::protocol_v1;

const HEADER_PREFIX: &str = "x-metadata-";
const XATTR_PREFIX: &str = "user.e2b.";
const MAX_NAME_BYTES: usize = 246;
/// What fits in the one block that ext4 has for a file's attributes.
const MAX_BYTES: usize = 4000;
const OVERHEAD_PER_ATTRIBUTE: usize = 28;
/// Small enough that the longest paths still fit in the command line of [`protocol_v1`].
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

    /// As [`add_metadata`](Self::add_metadata), and it also finds what only a command has set.
    pub async fn add_metadata_to_one(&self, file: &mut Value) -> Result<()> {
        let path = file["path"].as_str().unwrap_or_default();
        match self.exchange_xattrs(&[path], &Metadata::new()).await {
            Err(error) if protocol_v1::is_needed(&error) => {
                self.add_metadata(std::slice::from_mut(file)).await
            }
            found => {
                file["metadata"] = json!(found?.pop());
                Ok(())
            }
        }
    }

    /// Sets `new` on each file, and puts all of the file's metadata in its description.
    async fn exchange_metadata(&self, files: &mut [Value], new: &Metadata) -> Result<()> {
        let mut bytes = 0;
        for files in files.chunks_mut(PATHS_AT_ONCE) {
            let paths = Vec::from_iter(
                files
                    .iter()
                    .map(|file| file["path"].as_str().unwrap_or_default()),
            );
            let found = match self.exchange_xattrs(&paths, new).await {
                Err(error) if protocol_v1::is_needed(&error) => {
                    protocol_v1::exchange_metadata(self, &paths, new).await?
                }
                found => found?,
            };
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

    async fn exchange_xattrs(
        &self,
        paths: &[&str],
        new: &Metadata,
    ) -> Result<Vec<Metadata>, Error> {
        let files = self.root_files();
        let new_xattrs = Vec::from_iter(
            new.iter()
                .map(|(name, value)| (format!("{XATTR_PREFIX}{name}"), value.clone())),
        );
        let mut found = Vec::new();
        for path in paths {
            if !new.is_empty() {
                files.set_xattrs(path, new_xattrs.clone()).await?;
            }
            found.push(match files.xattrs(path, XATTR_PREFIX).await {
                // The file is gone, or is a link to nothing.
                Err(error @ Error::Guest { .. }) if !protocol_v1::is_needed(&error) => {
                    Metadata::new()
                }
                xattrs => xattrs?.into_iter().filter_map(printable_pair).collect(),
            });
        }
        Ok(found)
    }
}

/// An attribute as metadata, unless a program in the guest has put something other than text in it.
fn printable_pair((name, value): (OsString, Vec<u8>)) -> Option<(String, String)> {
    let name = name.to_str()?.strip_prefix(XATTR_PREFIX)?;
    let value = String::from_utf8(value).ok()?;
    if name.contains(char::is_control) || value.contains(char::is_control) {
        None
    } else {
        Some((name.into(), value))
    }
}
