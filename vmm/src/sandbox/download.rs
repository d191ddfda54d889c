//! Brings back what changed in a sandbox's working folder, trusting none of it.

use std::path::Path;
use std::time::{Duration, Instant};

use spacelet_guest_init::{EntryKind, Reply, Request};

use super::Transfer;
use super::channel::{PATIENCE, Turn};
use super::landing::{InsidePath, Landing, PartialFile};
use crate::StopReason;
use crate::error::{During, Error, Result};

/// The guest earns time by making progress, so that it can't hold the caller by trickling.
const TIME_PER_ENTRY: Duration = Duration::from_millis(50);
const TIME_PER_BYTE: Duration = Duration::from_micros(1);

/// The most that may come back from a sandbox: by default 1 GiB in 100,000 files and folders.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DownloadLimits {
    bytes: u64,
    entries: u64,
}

impl Default for DownloadLimits {
    fn default() -> Self {
        Self {
            bytes: 1 << 30,
            entries: 100_000,
        }
    }
}

impl DownloadLimits {
    /// Sets the total size of the files.
    #[must_use]
    pub fn bytes(self, bytes: u64) -> Self {
        Self { bytes, ..self }
    }

    /// Sets the number of files and folders.
    #[must_use]
    pub fn entries(self, entries: u64) -> Self {
        Self { entries, ..self }
    }
}

pub(super) fn download(turn: Turn<'_>, folder: &Path, limits: DownloadLimits) -> Result<Transfer> {
    let landing = Landing::create(folder).during(format_args!("create the folder {folder:?}"))?;
    let channel = turn.channel;
    channel.send(&Request::SendChanges)?;
    let mut download = Download {
        turn,
        folder,
        landing,
        limits,
        entries: 0,
        deadline: Instant::now() + PATIENCE,
        transfer: Transfer::default(),
    };
    match download.all() {
        Ok(()) => Ok(download.transfer),
        Err(error @ Error::Guest { .. }) => Err(error),
        Err(error) => {
            // The guest is still sending, and there is no telling how much.
            channel.end(StopReason::Killed);
            Err(error)
        }
    }
}

struct Download<'a> {
    turn: Turn<'a>,
    folder: &'a Path,
    landing: Landing,
    limits: DownloadLimits,
    entries: u64,
    deadline: Instant,
    transfer: Transfer,
}

impl Download<'_> {
    fn all(&mut self) -> Result<()> {
        loop {
            match self.turn.receive_by(self.deadline)? {
                Reply::Done => return Ok(()),
                Reply::Changed { path, kind } => match InsidePath::new(&path) {
                    Some(path) => self.entry(path, kind)?,
                    None => {
                        return Err(self
                            .turn
                            .channel
                            .violation("named a file outside its folder"));
                    }
                },
                _ => return Err(self.turn.out_of_turn()),
            }
        }
    }

    fn entry(&mut self, path: InsidePath<'_>, kind: EntryKind) -> Result<()> {
        let size = match kind {
            EntryKind::File { size } => size,
            EntryKind::Folder | EntryKind::Other => 0,
        };
        self.admit(path, size)?;
        let action = format!("write {:?}", self.folder.join(path.path()));
        match kind {
            EntryKind::Folder if path.is_safe_to_keep() => {
                self.landing.make_folder(path).during(action)
            }
            EntryKind::File { .. } if path.is_safe_to_keep() => {
                let mut file = self.landing.start_file(path).during(&action)?;
                self.contents(size, Some(&mut file), &action)?;
                self.transfer.files += 1;
                file.finish().during(action)
            }
            _ => {
                self.transfer.skip(path.path());
                self.contents(size, None, &action)
            }
        }
    }

    fn admit(&mut self, path: InsidePath<'_>, size: u64) -> Result<()> {
        // Parents that were never announced are made too, so depth counts against the limit.
        self.entries += 1;
        if path.is_safe_to_keep() {
            self.entries += self.landing.missing_parents(path);
        }
        self.transfer.bytes = self.transfer.bytes.saturating_add(size);
        self.deadline += TIME_PER_ENTRY;
        if self.entries > self.limits.entries {
            let (path, limit) = (path.path().into(), self.limits.entries);
            return Err(Error::TooManyEntries { path, limit });
        }
        if self.transfer.bytes > self.limits.bytes {
            let (path, limit) = (path.path().into(), self.limits.bytes);
            return Err(Error::TooManyBytes { path, limit });
        }
        Ok(())
    }

    fn contents(
        &mut self,
        mut left: u64,
        mut file: Option<&mut PartialFile<'_>>,
        action: &str,
    ) -> Result<()> {
        while left > 0 {
            let chunk = match self.turn.receive_by(self.deadline)? {
                Reply::Data(chunk) if (1..=left).contains(&(chunk.len() as u64)) => chunk,
                _ => return Err(self.turn.out_of_turn()),
            };
            left -= chunk.len() as u64;
            let before = Instant::now();
            file.as_mut()
                .map_or(Ok(()), |file| file.append(&chunk))
                .during(action)?;
            self.deadline += TIME_PER_BYTE * chunk.len() as u32 + before.elapsed();
        }
        Ok(())
    }
}
