//! Checksums of large, sparse files that never change, with a memory of the last check.
//!
//! Reading half a gigabyte at each use would take longer than all else. So a file that has passed
//! is stamped: its modification time is set to one that depends on its checksum and on the time of
//! the check. Any write replaces that, and all the file's hard links share it.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// A disk can rot without a write.
const STAMP_LASTS: u64 = 24 * 3600;
/// For a coarse stamp. No write leaves a time that far back.
const BACKDATING: u64 = 3650 * 24 * 3600;
/// The seconds between two of those. It is odd, so that no flipped bit in a checksum gives the same one.
const SLOT: u64 = 61;
const PAGE: usize = 4096;
const CHUNK: usize = 64 * PAGE;

/// The CRC-32 of the file's length, and of each page that isn't zeros with its offset. So it is the
/// same wherever a copy has its holes.
pub fn compute(file: &File) -> io::Result<u32> {
    let length = file.metadata()?.len();
    let mut crc = crc32fast::Hasher::new();
    crc.update(&length.to_le_bytes());
    let (mut buffer, mut offset) = (vec![0; CHUNK], 0);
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

/// Whether `file` has this checksum. It is read only if its stamp won't do, and is left as it is.
pub fn matches(file: &File, checksum: u32) -> io::Result<bool> {
    Ok(is_stamped(&file.metadata()?, checksum) || compute(file)? == checksum)
}

/// As [`matches`](fn@matches), and spares the next check the reading.
pub fn verify(file: &File, checksum: u32) -> io::Result<bool> {
    if is_stamped(&file.metadata()?, checksum) {
        return Ok(true);
    }
    let is_whole = compute(file)? == checksum;
    if is_whole {
        stamp(file, checksum);
    }
    Ok(is_whole)
}

/// Notes that `file`, which is synced, has this checksum now. If that fails it is only read again.
pub fn stamp(file: &File, checksum: u32) {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let kept = |time| {
        file.set_modified(time)
            .and_then(|()| file.metadata()?.modified())
    };
    let fine = fine_stamp(now, checksum);
    if kept(fine).is_ok_and(|time| time != fine) {
        let _ = file.set_modified(coarse_stamp(now, checksum));
    }
}

/// All of `file` but its holes.
pub fn ranges_with_data(file: &File) -> io::Result<Vec<Range<u64>>> {
    let (mut runs, mut end) = (Vec::new(), 0);
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(runs),
            found => found?,
        };
        end = seek(file, SeekFrom::Hole(start))?;
        runs.push(start..end);
    }
}

/// Within the second of the check, so that backups and cleaners see the file as new.
fn fine_stamp(seconds: u64, checksum: u32) -> SystemTime {
    let hash = crc32fast::hash(&[seconds, checksum.into()].map(u64::to_le_bytes).concat());
    UNIX_EPOCH + Duration::new(seconds, hash % 999_999_999 + 1)
}

/// Where only whole seconds can be set, as over 9p.
fn coarse_stamp(seconds: u64, checksum: u32) -> SystemTime {
    let slot = seconds.saturating_sub(BACKDATING) / SLOT;
    UNIX_EPOCH + Duration::from_secs(slot * SLOT + u64::from(checksum) % SLOT)
}

fn is_stamped(file: &Metadata, checksum: u32) -> bool {
    let seconds = |time: SystemTime| Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs());
    let is_stamped = || {
        let (stamp, mut checked) = (file.modified().ok()?, seconds(file.modified().ok()?)?);
        let mut latest = checked;
        if stamp != fine_stamp(checked, checksum) {
            checked += BACKDATING;
            latest = (stamp == coarse_stamp(checked, checksum)).then_some(checked + SLOT)?;
        }
        // A copy that keeps times would keep the stamp, but is younger than the check.
        let is_copy = file.created().ok().and_then(seconds) > Some(latest);
        Some(seconds(SystemTime::now())?.abs_diff(checked) < STAMP_LASTS && !is_copy)
    };
    is_stamped() == Some(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTH: u64 = (1 << 20) + 100;

    fn sparse() -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(LENGTH).unwrap();
        file.write_all_at(b"data", 300_000).unwrap();
        file
    }

    fn flip(file: &File, offset: u64) {
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset).unwrap();
        file.write_all_at(&[byte[0] ^ 4], offset).unwrap();
    }

    #[test]
    fn it_keeps_its_value_whether_or_not_holes_are_filled() {
        let (mut bytes, filled) = (vec![0; LENGTH as usize], sparse());
        filled.read_exact_at(&mut bytes, 0).unwrap();
        filled.write_all_at(&bytes, 0).unwrap();
        assert_eq!(
            [&sparse(), &filled].map(|it| compute(it).unwrap()),
            [0x1834_5eb2; 2]
        );
    }

    #[test]
    fn a_write_or_a_cut_after_the_stamp_is_noticed() {
        let damages: [fn(&File); 5] = [
            |file| flip(file, 0),
            |file| flip(file, 300_001),
            |file| flip(file, LENGTH - 1),
            |file| file.set_len(LENGTH - 1).unwrap(),
            |file| file.set_len(LENGTH + 1).unwrap(),
        ];
        for damage in damages {
            let file = sparse();
            let checksum = compute(&file).unwrap();
            assert!(verify(&file, checksum).unwrap() && !verify(&file, checksum ^ 8).unwrap());
            damage(&file);
            assert!(!matches(&file, checksum).unwrap() && !verify(&file, checksum).unwrap());
        }
    }

    #[test]
    fn a_stamp_spares_the_reading_for_a_day_and_not_in_a_copy() {
        let file = sparse();
        let checksum = compute(&file).unwrap();
        flip(&file, 0);
        let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
        let day = STAMP_LASTS + 600;
        let knows_its_birth = file.metadata().unwrap().created().is_ok();
        for stamp_at in [fine_stamp, coarse_stamp] {
            let believes = |seconds| {
                file.set_modified(stamp_at(seconds, checksum)).unwrap();
                matches(&file, checksum).unwrap()
            };
            let beliefs = [now, now - day, now + day, now - 600].map(believes);
            assert_eq!(beliefs, [true, false, false, !knows_its_birth]);
        }
    }
}
