//! Checksums of large, sparse files that never change.
//!
//! Reading half a gigabyte at each use would take longer than all else. So a passed check is
//! recorded in the file's extended attribute `user.spacelet.checked`, which all of the file's hard
//! links share, and which the emulated host sees over 9p. The file is read again when:
//!
//! - its length or modification time differs from the record's;
//! - the record is a day old, since a disk can corrupt data without a write;
//! - it was created after the check, and so is a copy that kept attributes and times;
//! - or it has no record, as when it is read-only or its file system has no such attributes.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, SystemTime};

use rustix::fs::{XattrFlags, fchown, fgetxattr, fsetxattr};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use tracing::debug;

use crate::envelope::Envelope;
use crate::sparse::{CHUNK, PAGE, ranges_with_data};

const ATTRIBUTE: &str = "user.spacelet.checked";
const ENVELOPE: Envelope = Envelope {
    file: ATTRIBUTE,
    magic: *b"SPLTCHCK",
    version: 1,
};
const MAX_RECORD_BYTES: usize = 128;
const RECHECK_AFTER: Duration = Duration::from_secs(24 * 3600);

/// The record of a passed check.
#[derive(Serialize, Deserialize)]
struct PassedCheck {
    state: FileState,
    checksum: u32,
    checked_at: SystemTime,
}

/// What a write changes. Device and inode numbers are left out because they differ over 9p, and
/// the change time because a new hard link updates it.
#[derive(PartialEq, Serialize, Deserialize)]
struct FileState {
    length: u64,
    /// Seconds and nanoseconds.
    modified: (i64, i64),
}

/// The CRC-32 of the file's length, and of each page that isn't zeros with its offset. So it is the
/// same wherever a copy has its holes.
pub fn compute(file: &File) -> io::Result<u32> {
    let length = file.metadata()?.len();
    let mut crc = crc32fast::Hasher::new();
    crc.update(&length.to_le_bytes());
    let mut buffer = vec![0; CHUNK];
    let mut offset = 0;
    for range in ranges_with_data(file)? {
        offset = offset.max(range.start - range.start % PAGE as u64);
        let end = range.end.next_multiple_of(PAGE as u64).min(length);
        while offset < end {
            let chunk = &mut buffer[..(end - offset).min(CHUNK as u64) as usize];
            file.read_exact_at(chunk, offset)?;
            for page in chunk.chunks(PAGE) {
                if *page != [0; PAGE][..page.len()] {
                    crc.update(&offset.to_le_bytes());
                    crc.update(page);
                }
                offset += page.len() as u64;
            }
        }
    }
    Ok(crc.finalize())
}

/// Syncs a file that was just written, and returns its checksum, which is recorded as checked.
pub fn seal(file: &File) -> io::Result<u32> {
    file.sync_all()?;
    let checksum = compute(file)?;
    record(file, checksum);
    Ok(checksum)
}

/// Whether `file` has this checksum. It is read unless a recent check is recorded, and if it
/// passes, that is recorded.
pub fn verify(file: &File, checksum: u32) -> io::Result<bool> {
    if is_recorded(file, checksum)? {
        return Ok(true);
    }
    // Taken first, so that a write during the reading voids the record.
    let state = FileState::refreshed(file);
    debug!(?file, "reading a file to verify its checksum");
    let is_intact = compute(file)? == checksum;
    if is_intact {
        write_record(file, state, checksum);
    }
    Ok(is_intact)
}

/// As [`verify`], but records nothing.
pub fn matches(file: &File, checksum: u32) -> io::Result<bool> {
    Ok(is_recorded(file, checksum)? || compute(file)? == checksum)
}

/// Records that `file`, which is synced, has this checksum now.
pub fn record(file: &File, checksum: u32) {
    write_record(file, FileState::refreshed(file), checksum);
}

/// A failure only means that the next check reads the file.
fn write_record(file: &File, state: io::Result<FileState>, checksum: u32) {
    let written = state.and_then(|state| {
        let check = PassedCheck {
            state,
            checksum,
            checked_at: SystemTime::now(),
        };
        check.write(file)
    });
    if let Err(error) = written {
        debug!(?file, %error, "cannot record a passed check");
    }
}

fn is_recorded(file: &File, checksum: u32) -> io::Result<bool> {
    Ok(recorded(file)? == Some(checksum))
}

/// The checksum that `file` had at a recent check.
pub(crate) fn recorded(file: &File) -> io::Result<Option<u32>> {
    let Some(check) = PassedCheck::read(file) else {
        return Ok(None);
    };
    let metadata = file.metadata()?;
    // The emulated host's clock may be ahead of this one, or behind it.
    let age = check.checked_at.elapsed();
    let age = age.unwrap_or_else(|ahead| ahead.duration());
    let is_copy = metadata.created().is_ok_and(|time| time > check.checked_at);
    let is_current = check.state == FileState::of(&metadata) && age < RECHECK_AFTER && !is_copy;
    Ok(is_current.then_some(check.checksum))
}

impl PassedCheck {
    fn read(file: &File) -> Option<Self> {
        let mut bytes = [0; MAX_RECORD_BYTES];
        let length = fgetxattr(file, ATTRIBUTE, &mut bytes).ok()?;
        ENVELOPE.decode(&bytes[..length]).ok()
    }

    fn write(&self, file: &File) -> io::Result<()> {
        let bytes = ENVELOPE.encode(self)?;
        Ok(fsetxattr(file, ATTRIBUTE, &bytes, XattrFlags::empty())?)
    }
}

impl FileState {
    fn of(metadata: &Metadata) -> Self {
        Self {
            length: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }
    }

    /// A state that lasts until the next write, and that the next write is sure to change.
    fn refreshed(file: &File) -> io::Result<Self> {
        // After a write, a 9p client reports a time of its own making, not the stored one. A chown
        // that changes nothing drops its cached attributes, and a lookup by path fetches them.
        let _ = fchown(file, None, None);
        let state = Self::of(&fs::metadata(format!(
            "/proc/self/fd/{}",
            file.as_raw_fd()
        ))?);
        // Before Linux 6.13, writes within one tick of this clock get the same time.
        let tick = clock_gettime(ClockId::RealtimeCoarse);
        if state.modified == (tick.tv_sec, tick.tv_nsec) {
            return Err(io::Error::other("the file was written in this clock tick"));
        }
        Ok(state)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    const LENGTH: u64 = (1 << 20) + 100;

    fn wait_for_a_clock_tick() {
        thread::sleep(Duration::from_millis(25));
    }

    fn sparse_file() -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(LENGTH).unwrap();
        file.write_all_at(b"data", 300_000).unwrap();
        wait_for_a_clock_tick();
        file
    }

    fn flip(file: &File, offset: u64) {
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset).unwrap();
        file.write_all_at(&[byte[0] ^ 4], offset).unwrap();
    }

    fn modified(file: &File) -> SystemTime {
        file.metadata().unwrap().modified().unwrap()
    }

    /// Damages the file as a failing disk would, so that only reading it can tell.
    fn corrupt_silently(file: &File) {
        let time = modified(file);
        flip(file, 0);
        file.set_modified(time).unwrap();
    }

    #[test]
    fn the_checksum_is_the_same_whether_or_not_holes_are_filled() {
        let filled = sparse_file();
        let mut bytes = vec![0; LENGTH as usize];
        filled.read_exact_at(&mut bytes, 0).unwrap();
        filled.write_all_at(&bytes, 0).unwrap();
        assert_eq!(compute(&sparse_file()).unwrap(), 0x1834_5eb2);
        assert_eq!(compute(&filled).unwrap(), 0x1834_5eb2);
    }

    #[test]
    fn a_write_or_a_cut_after_a_check_is_noticed() {
        let damages: [fn(&File); 5] = [
            |file| flip(file, 0),
            |file| flip(file, 300_001),
            |file| flip(file, LENGTH - 1),
            |file| file.set_len(LENGTH - 1).unwrap(),
            |file| file.set_len(LENGTH + 1).unwrap(),
        ];
        for damage in damages {
            let file = sparse_file();
            let checksum = compute(&file).unwrap();
            assert!(verify(&file, checksum).unwrap());
            assert!(!verify(&file, checksum ^ 8).unwrap());
            damage(&file);
            assert!(!matches(&file, checksum).unwrap());
            assert!(!verify(&file, checksum).unwrap());
        }
    }

    #[test]
    fn a_file_with_no_record_is_read_once_and_keeps_its_time() {
        let file = sparse_file();
        let old_time = SystemTime::now() - 3650 * RECHECK_AFTER;
        file.set_modified(old_time).unwrap();
        let checksum = compute(&file).unwrap();
        assert!(matches(&file, checksum).unwrap());
        assert!(PassedCheck::read(&file).is_none());
        assert!(verify(&file, checksum).unwrap());
        assert_eq!(modified(&file), old_time);
        corrupt_silently(&file);
        assert!(verify(&file, checksum).unwrap());
    }

    #[test]
    fn a_record_is_trusted_for_a_day_and_not_in_a_copy() {
        let file = sparse_file();
        let checksum = seal(&file).unwrap();
        corrupt_silently(&file);
        let is_trusted = |checked_at| {
            let mut check = PassedCheck::read(&file).unwrap();
            check.checked_at = checked_at;
            check.write(&file).unwrap();
            matches(&file, checksum).unwrap()
        };
        let now = SystemTime::now();
        let margin = Duration::from_secs(600);
        assert!(is_trusted(now));
        assert!(is_trusted(now + RECHECK_AFTER - margin));
        assert!(!is_trusted(now + RECHECK_AFTER + margin));
        assert!(!is_trusted(now - RECHECK_AFTER - margin));
        let has_creation_time = file.metadata().unwrap().created().is_ok();
        assert_eq!(is_trusted(now - margin), !has_creation_time);
    }

    #[test]
    fn a_damaged_record_is_ignored() {
        let file = sparse_file();
        let checksum = seal(&file).unwrap();
        for junk in [&b"SPLTCHCK\x01\0\0\0"[..], &[7; 2 * MAX_RECORD_BYTES]] {
            fsetxattr(&file, ATTRIBUTE, junk, XattrFlags::empty()).unwrap();
            assert!(!verify(&file, checksum ^ 1).unwrap());
            assert!(verify(&file, checksum).unwrap());
        }
    }
}
