//! Metadata on files, kept as extended attributes under `user.e2b.`.
//!
//! Each use starts a process in the guest, so they are read only once an upload has set some.

use std::collections::BTreeMap;

use axum::http::HeaderMap;
use serde_json::{Value, json};
use spacelet_vmm::Command;

use super::files::MOST_DESCRIBED_BYTES;
use super::guest::Guest;
use super::refusal::{Refusal, Result};

const HEADER_PREFIX: &str = "x-metadata-";
const LONGEST_NAME: usize = 246;
/// What fits in the one block that ext4 has for them.
const MOST_BYTES: usize = 4000;
const BYTES_FOR_EACH: usize = 28;
/// So that the longest paths still fit in a command.
const PATHS_AT_ONCE: usize = 100;

pub type Metadata = BTreeMap<String, String>;

pub fn from_headers(headers: &HeaderMap) -> Result<Metadata> {
    let (mut metadata, mut bytes) = (Metadata::new(), 0);
    for header in headers.keys() {
        let Some(name) = header.as_str().strip_prefix(HEADER_PREFIX) else {
            continue;
        };
        let value = headers[header].to_str().ok();
        bytes += BYTES_FOR_EACH + name.len() + headers[header].len();
        match value.filter(|_| (1..=LONGEST_NAME).contains(&name.len()) && bytes <= MOST_BYTES) {
            Some(value) => metadata.insert(name.into(), value.into()),
            None => {
                return Err(Refusal::invalid(format_args!(
                    "metadata is ASCII, with names of 1 to {LONGEST_NAME} bytes and {MOST_BYTES} bytes in all"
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
        self.note(|notes| notes.has_metadata = true).await?;
        self.exchange_metadata(files, metadata).await
    }

    /// Adds the field `metadata` to descriptions that have a `path`.
    pub async fn add_metadata(&self, files: &mut [Value]) -> Result<()> {
        match self.notes().has_metadata {
            true => self.exchange_metadata(files, &Metadata::new()).await,
            false => Ok(()),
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
                        .map(|it| it["path"].as_str().unwrap_or_default()),
                );
            let printed = self.as_root(command, "use the files' metadata").await?;
            let printed = String::from_utf8_lossy(&printed);
            for (file, line) in files.iter_mut().zip(printed.lines()) {
                bytes += line.len() + BYTES_FOR_EACH * line.matches('\t').count();
                if bytes > MOST_DESCRIBED_BYTES {
                    return Err(Refusal::invalid("the files' metadata is over 32 MiB"));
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
