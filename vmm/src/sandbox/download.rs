//! Brings back what changed in a sandbox's working folder, trusting none of it.

use std::path::Path;
use std::time::{Duration, Instant};

use spacelet_error::{During, Error, Result, StopReason};
use spacelet_protocol::{CHUNK, EntryKind, Reply, Request};

use super::Transfer;
use super::channel::{OUT_OF_TURN, PATIENCE, Turn};
use super::landing::{InsidePath, Landing, PartialFile};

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

/// The guest's side of a download.
trait Source {
    fn receive_by(&mut self, deadline: Instant) -> Result<Reply>;

    /// Ends the sandbox because guest-init did `what`.
    fn violation(&self, what: &str) -> Error;
}

impl Source for Turn<'_> {
    fn receive_by(&mut self, deadline: Instant) -> Result<Reply> {
        Turn::receive_by(self, deadline)
    }

    fn violation(&self, what: &str) -> Error {
        self.channel.violation(what)
    }
}

pub(super) fn download(
    mut turn: Turn<'_>,
    folder: &Path,
    limits: DownloadLimits,
) -> Result<Transfer> {
    let landing = open(folder)?;
    let channel = turn.channel;
    channel.send(&Request::SendChanges)?;
    receive(&mut turn, landing, folder, limits).inspect_err(|error| {
        if !matches!(error, Error::Guest { .. }) {
            // The guest is still sending, and there is no telling how much.
            channel.end(StopReason::Killed);
        }
    })
}

/// As [`Sandbox::download_changes`](crate::Sandbox::download_changes), with `replies` in place of a guest.
#[cfg(any(test, feature = "fuzzing"))]
pub fn download_replies(
    replies: Vec<Reply>,
    folder: &Path,
    limits: DownloadLimits,
) -> Result<Transfer> {
    struct Script(std::vec::IntoIter<Reply>);

    impl Source for Script {
        fn receive_by(&mut self, _: Instant) -> Result<Reply> {
            self.0.next().ok_or_else(|| self.violation("fell silent"))
        }

        fn violation(&self, what: &str) -> Error {
            Error::invalid("guest-init", what)
        }
    }

    receive(
        &mut Script(replies.into_iter()),
        open(folder)?,
        folder,
        limits,
    )
}

fn open(folder: &Path) -> Result<Landing> {
    Landing::create(folder).during(format_args!("create the folder {folder:?}"))
}

fn receive(
    guest: &mut dyn Source,
    landing: Landing,
    folder: &Path,
    limits: DownloadLimits,
) -> Result<Transfer> {
    let mut download = Download {
        guest,
        folder,
        landing,
        limits,
        entries: 0,
        deadline: Instant::now() + PATIENCE,
        transfer: Transfer::default(),
    };
    download.all().map(|()| download.transfer)
}

struct Download<'a> {
    guest: &'a mut dyn Source,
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
            match self.guest.receive_by(self.deadline)? {
                Reply::Done => return Ok(()),
                Reply::Changed { path, kind } => match InsidePath::new(&path) {
                    Some(path) => self.entry(path, kind)?,
                    None => return Err(self.guest.violation("named a file outside its folder")),
                },
                _ => return Err(self.guest.violation(OUT_OF_TURN)),
            }
        }
    }

    fn entry(&mut self, path: InsidePath<'_>, kind: EntryKind) -> Result<()> {
        let size = match kind {
            EntryKind::File { size } => size,
            EntryKind::Folder | EntryKind::Other => 0,
        };
        self.admit(path, size)?;
        let action = format!("write {:?}", self.folder.join(path.shortened()));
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
                self.transfer.skip(&path.shortened());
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
            let (path, limit) = (path.shortened(), self.limits.entries);
            return Err(Error::too_many_entries(path, limit));
        }
        if self.transfer.bytes > self.limits.bytes {
            let (path, limit) = (path.shortened(), self.limits.bytes);
            return Err(Error::too_many_bytes(path, limit));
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
            // Only whole chunks count, or a gigabyte could be a billion writes.
            let due = left.min(CHUNK as u64);
            let chunk = match self.guest.receive_by(self.deadline)? {
                Reply::Data(chunk) if chunk.len() as u64 == due => chunk,
                _ => return Err(self.guest.violation(OUT_OF_TURN)),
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

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(path: &str, kind: EntryKind) -> Reply {
        let path = path.as_bytes().to_vec().into();
        Reply::Changed { path, kind }
    }

    fn attempt(mut replies: Vec<Reply>, limits: DownloadLimits) -> Result<Transfer> {
        replies.push(Reply::Done);
        download_replies(replies, tempfile::tempdir().unwrap().path(), limits)
    }

    #[test]
    fn a_file_must_come_in_whole_chunks() {
        let size = CHUNK as u64 + 2;
        let lands = |chunks: &[usize]| {
            let mut replies = vec![changed("a", EntryKind::File { size })];
            replies.extend(chunks.iter().map(|&it| Reply::Data(vec![0; it].into())));
            attempt(replies, DownloadLimits::default()).is_ok()
        };
        assert!(lands(&[CHUNK, 2]));
        assert!(!lands(&[CHUNK, 1, 1]) && !lands(&[2, CHUNK]) && !lands(&[CHUNK, 3]));
    }

    #[test]
    fn an_overlong_name_is_reported_in_short() {
        let entry = || vec![changed(&"n".repeat(1_000_000), EntryKind::Folder)];
        let transfer = attempt(entry(), DownloadLimits::default()).unwrap();
        assert_eq!(transfer.skipped, [Path::new(&("n".repeat(4095) + "..."))]);
        let error = attempt(entry(), DownloadLimits::default().entries(0)).unwrap_err();
        assert!(matches!(error, Error::TooManyEntries { .. }) && error.to_string().len() < 5000);
    }
}
