//! Copies what has changed in a sandbox's working folder to the host, trusting none of it.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use spacelet_error::{During, Error, Result, StopReason};
use spacelet_protocol::MAX_CHUNK;
use spacelet_protocol::control::{EntryKind, Request, Response};

use super::call::ControlCall;
use super::confined_dir::{ConfinedDir, ConfinedPath};
use super::guest::{ConnectionFault, Guest};
use super::mode::{Wait, block_on};
use super::timeouts::{GUEST_TIMEOUT, Timeouts};
use super::transfer::Transfer;

/// The deadline moves only as the guest makes progress, so that trickling can't hold the caller.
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

/// It blocks its thread.
pub(super) async fn download(
    guest: &Arc<Guest>,
    folder: &Path,
    limits: DownloadLimits,
) -> Result<Transfer> {
    let mut call = ControlCall::begin(guest, Wait::Block).await;
    let download = Download::new(folder, limits)?;
    call.send(&Request::SendChanges).await?;
    let next_response = &mut |deadline| {
        call.timeouts = Timeouts::until(deadline);
        block_on(call.receive())
    };
    download
        .receive_all(next_response)
        .map_err(|error| match error {
            Error::Guest { .. } => error,
            Error::Stopped { reason, .. } => guest.end(reason),
            _ => {
                // The guest is still sending, and the amount is unknown.
                guest.end(StopReason::Killed);
                error
            }
        })
}

/// As [`Sandbox::download_changes`](crate::Sandbox::download_changes), with `responses` in place of
/// a guest.
#[cfg(any(test, feature = "fuzzing"))]
pub fn download_responses(
    responses: Vec<Response>,
    folder: &Path,
    limits: DownloadLimits,
) -> Result<Transfer> {
    let mut responses = responses.into_iter();
    Download::new(folder, limits)?.receive_all(&mut |_| {
        responses
            .next()
            .ok_or_else(|| stop_for(ConnectionFault::Closed))
    })
}

/// The error that has [`download`] end the guest.
fn stop_for(fault: ConnectionFault) -> Error {
    Error::stopped(fault.stop_reason(), String::new())
}

/// Returns the guest's next response, within the deadline that it is given.
type Source<'a> = dyn FnMut(Instant) -> Result<Response> + 'a;

struct Download<'a> {
    folder: &'a Path,
    target: ConfinedDir,
    limits: DownloadLimits,
    entries: u64,
    deadline: Instant,
    transfer: Transfer,
}

impl<'a> Download<'a> {
    fn new(folder: &'a Path, limits: DownloadLimits) -> Result<Self> {
        Ok(Self {
            folder,
            target: ConfinedDir::create(folder)
                .during(format_args!("create the folder {folder:?}"))?,
            limits,
            entries: 0,
            deadline: Instant::now() + GUEST_TIMEOUT,
            transfer: Transfer::default(),
        })
    }

    fn receive_all(mut self, source: &mut Source<'_>) -> Result<Transfer> {
        loop {
            match source(self.deadline)? {
                Response::Done => return Ok(self.transfer),
                Response::Changed { path, kind } => {
                    let path = ConfinedPath::new(&path).ok_or_else(|| {
                        stop_for(ConnectionFault::Violation(
                            "named a file outside its folder",
                        ))
                    })?;
                    self.receive_entry(source, path, kind)?;
                }
                _ => return Err(stop_for(ConnectionFault::UNEXPECTED_MESSAGE)),
            }
        }
    }

    fn receive_entry(
        &mut self,
        source: &mut Source<'_>,
        path: ConfinedPath<'_>,
        kind: EntryKind,
    ) -> Result<()> {
        let size = match kind {
            EntryKind::File { size } => size,
            EntryKind::Folder | EntryKind::Other => 0,
        };
        self.count_against_limits(path, size)?;
        let action = format!("write {:?}", self.folder.join(path.shortened()));
        match kind {
            EntryKind::Folder if path.is_safe_to_keep() => {
                self.target.make_folder(path).during(action)
            }
            EntryKind::File { .. } if path.is_safe_to_keep() => {
                let mut partial = self.target.start_file(path).during(&action)?;
                self.receive_contents(source, size, Some(&mut partial.file), &action)?;
                self.transfer.files += 1;
                partial.finish().during(action)
            }
            _ => {
                self.transfer.skip(&path.shortened());
                self.receive_contents(source, size, None, &action)
            }
        }
    }

    fn count_against_limits(&mut self, path: ConfinedPath<'_>, size: u64) -> Result<()> {
        // Parents that were never announced are made too, so depth counts against the limit.
        self.entries += 1;
        if path.is_safe_to_keep() {
            self.entries += self.target.missing_parents(path);
        }
        self.transfer.bytes = self.transfer.bytes.saturating_add(size);
        self.deadline += TIME_PER_ENTRY;
        if self.entries > self.limits.entries {
            return Err(Error::too_many_entries(
                path.shortened(),
                self.limits.entries,
            ));
        }
        if self.transfer.bytes > self.limits.bytes {
            return Err(Error::too_many_bytes(path.shortened(), self.limits.bytes));
        }
        Ok(())
    }

    /// Without a `file`, the bytes are dropped.
    fn receive_contents(
        &mut self,
        source: &mut Source<'_>,
        mut remaining: u64,
        mut file: Option<&mut File>,
        action: &str,
    ) -> Result<()> {
        while remaining > 0 {
            // Only whole chunks are accepted, or a gigabyte could be a billion writes.
            let expected = remaining.min(MAX_CHUNK as u64);
            let chunk = match source(self.deadline)? {
                Response::Data(chunk) if chunk.len() as u64 == expected => chunk,
                _ => return Err(stop_for(ConnectionFault::UNEXPECTED_MESSAGE)),
            };
            remaining -= expected;
            let write_start = Instant::now();
            if let Some(file) = &mut file {
                file.write_all(&chunk).during(action)?;
            }
            self.deadline += TIME_PER_BYTE * chunk.len() as u32 + write_start.elapsed();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(path: &str, kind: EntryKind) -> Response {
        let path = path.as_bytes().to_vec().into();
        Response::Changed { path, kind }
    }

    fn attempt(mut responses: Vec<Response>, limits: DownloadLimits) -> Result<Transfer> {
        responses.push(Response::Done);
        download_responses(responses, tempfile::tempdir().unwrap().path(), limits)
    }

    #[test]
    fn a_file_must_come_in_whole_chunks() {
        let size = MAX_CHUNK as u64 + 2;
        let is_accepted = |chunks: &[usize]| {
            let mut responses = vec![changed("a", EntryKind::File { size })];
            responses.extend(
                chunks
                    .iter()
                    .map(|&length| Response::Data(vec![0; length].into())),
            );
            attempt(responses, DownloadLimits::default()).is_ok()
        };
        assert!(is_accepted(&[MAX_CHUNK, 2]));
        assert!(
            !is_accepted(&[MAX_CHUNK, 1, 1])
                && !is_accepted(&[2, MAX_CHUNK])
                && !is_accepted(&[MAX_CHUNK, 3])
        );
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
