//! Copies the host's files into a sandbox.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use spacelet_error::{During, Error, Result};
use spacelet_protocol::{Bytes, CHUNK, Request};

use super::Transfer;
use super::channel::{PATIENCE, Turn};
use super::program::bytes;

enum Item {
    Folder { guest: PathBuf },
    File { host: PathBuf, guest: PathBuf },
}

/// All that an upload will copy, parents first.
pub(super) struct Plan {
    items: Vec<Item>,
    transfer: Transfer,
}

impl Plan {
    /// Fails before anything is copied if more than `disk_size` bytes would be.
    pub(super) fn new(host: &Path, guest: &Path, disk_size: u64) -> Result<Self> {
        let root = fs::canonicalize(host).during(format_args!("read {host:?}"))?;
        let mut plan = Self {
            items: Vec::new(),
            transfer: Transfer::default(),
        };
        if !root.is_file() && !root.is_dir() {
            return Err(Error::invalid(
                format!("{host:?}"),
                "is neither a plain file nor a folder",
            ));
        }
        let mut pending = vec![(root.clone(), guest.to_owned())];
        while let Some((from, to)) = pending.pop() {
            plan.add(&root, from, to, &mut pending)?;
            if plan.transfer.bytes > disk_size {
                let problem = format!(
                    "is larger than the sandbox's disk of {} MiB; give it a larger disk",
                    disk_size >> 20
                );
                return Err(Error::invalid(format!("{host:?}"), problem));
            }
        }
        Ok(plan)
    }

    fn add(
        &mut self,
        root: &Path,
        host: PathBuf,
        guest: PathBuf,
        pending: &mut Vec<(PathBuf, PathBuf)>,
    ) -> Result<()> {
        let action = format!("read {host:?}");
        if fs::symlink_metadata(&host).during(&action)?.is_dir() {
            for entry in fs::read_dir(&host).during(&action)? {
                let name = entry.during(&action)?.file_name();
                pending.push((host.join(&name), guest.join(name)));
            }
            self.items.push(Item::Folder { guest });
            return Ok(());
        }
        // A link must not hand the guest a file that the caller never named.
        match fs::canonicalize(&host) {
            Ok(host) if host.starts_with(root) && host.is_file() => {
                self.transfer.files += 1;
                self.transfer.bytes += host.metadata().during(&action)?.len();
                self.items.push(Item::File { host, guest });
            }
            _ => self.transfer.skip(&host),
        }
        Ok(())
    }

    pub(super) fn send(self, turn: &mut Turn<'_>) -> Result<Transfer> {
        for item in &self.items {
            match item {
                Item::Folder { guest } => {
                    turn.call(&Request::MakeFolder(bytes(guest)), PATIENCE)?
                }
                Item::File { host, guest } => {
                    let action = format!("read {host:?}");
                    let file = File::open(host).during(&action)?;
                    let metadata = file.metadata().during(&action)?;
                    write_file(
                        turn,
                        guest,
                        metadata.mode(),
                        metadata.mtime(),
                        file,
                        &action,
                    )?;
                }
            }
        }
        Ok(self.transfer)
    }
}

/// `action` names the reading of `contents`, should that fail.
pub(super) fn write_file(
    turn: &mut Turn<'_>,
    guest: &Path,
    mode: u32,
    modified: i64,
    mut contents: impl Read,
    action: &str,
) -> Result<()> {
    turn.channel.send(&Request::WriteFile {
        path: bytes(guest),
        mode: mode & 0o777,
        modified,
    })?;
    loop {
        let mut chunk = Vec::with_capacity(CHUNK);
        match contents.by_ref().take(CHUNK as u64).read_to_end(&mut chunk) {
            Ok(0) => return turn.call(&Request::DataEnd, PATIENCE),
            Ok(_) => turn.channel.send(&Request::Data(Bytes::from(chunk)))?,
            Err(error) => {
                // Whatever the guest answers, the caller needs to hear of this error.
                let _ = turn.call(&Request::DataAbort, PATIENCE);
                return Err(error).during(action);
            }
        }
    }
}
