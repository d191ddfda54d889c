//! Copies the host's files into a sandbox.
//!
//! Uploads use the control connection, and not the service's file calls. They set each file's mode
//! and time, which the service of a saved guest can't do, and they are sent ahead of the guest's
//! first response.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use spacelet_error::{During, Error, Result};
use spacelet_protocol::MAX_CHUNK;
use spacelet_protocol::control::Request;

use super::call::ControlCall;
use super::program::to_bytes;
use super::transfer::Transfer;

enum Item {
    Folder { guest: PathBuf },
    File { host: PathBuf, guest: PathBuf },
}

/// All that an upload will copy, parents first.
pub(super) struct UploadPlan {
    items: Vec<Item>,
    transfer: Transfer,
}

impl UploadPlan {
    /// Fails before anything is copied if the files are larger than `disk_size`.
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

    pub(super) async fn send(self, call: &ControlCall) -> Result<Transfer> {
        for item in &self.items {
            match item {
                Item::Folder { guest } => {
                    call.perform(&Request::MakeFolder(to_bytes(guest))).await?
                }
                Item::File { host, guest } => {
                    let action = format!("read {host:?}");
                    let file = File::open(host).during(&action)?;
                    let metadata = file.metadata().during(&action)?;
                    write_file(
                        call,
                        guest,
                        metadata.mode(),
                        metadata.mtime(),
                        file,
                        &action,
                    )
                    .await?;
                }
            }
        }
        Ok(self.transfer)
    }
}

/// `action` names the reading of `contents`, for the error if that fails.
pub(super) async fn write_file(
    call: &ControlCall,
    guest_path: &Path,
    mode: u32,
    modified: i64,
    mut contents: impl Read,
    action: &str,
) -> Result<()> {
    call.send(&Request::WriteFile {
        path: to_bytes(guest_path),
        mode: mode & 0o777,
        modified,
    })
    .await?;
    loop {
        let mut chunk = Vec::with_capacity(MAX_CHUNK);
        match contents
            .by_ref()
            .take(MAX_CHUNK as u64)
            .read_to_end(&mut chunk)
        {
            Ok(0) => return call.perform(&Request::DataEnd).await,
            Ok(_) => call.send(&Request::Data(chunk.into())).await?,
            Err(error) => {
                // Whatever the guest responds, the caller needs this error.
                let _ = call.perform(&Request::DataAbort).await;
                return Err(error).during(action);
            }
        }
    }
}
