//! Reading and writing files that have holes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

pub(crate) const PAGE: usize = 4096;
/// How many bytes are read at once.
pub(crate) const CHUNK: usize = 64 * PAGE;

/// All of `file` but its holes.
pub fn ranges_with_data(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut end = 0;
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(ranges),
            found => found?,
        };
        end = seek(file, SeekFrom::Hole(start))?;
        ranges.push(start..end);
    }
}

/// Copies `ranges` of `from` to the same offsets in `into`, skipping pages of zeros.
pub fn copy(
    from: &File,
    ranges: impl IntoIterator<Item = Range<u64>>,
    into: &File,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    for range in ranges {
        for offset in range.clone().step_by(CHUNK) {
            let chunk = &mut buffer[..(range.end - offset).min(CHUNK as u64) as usize];
            from.read_exact_at(chunk, offset)?;
            write(chunk, into, offset)?;
        }
    }
    Ok(())
}

/// Writes `bytes` at `offset`, skipping pages of zeros. Returns whether it wrote anything.
pub fn write(bytes: &[u8], into: &File, mut offset: u64) -> io::Result<bool> {
    let is_zero = |page: &[u8; PAGE]| *page == [0; PAGE];
    let (pages, rest) = bytes.as_chunks();
    let mut has_written = !rest.is_empty();
    for run in pages.chunk_by(|page, next| is_zero(page) == is_zero(next)) {
        if !is_zero(&run[0]) {
            into.write_all_at(run.as_flattened(), offset)?;
            has_written = true;
        }
        offset += size_of_val(run) as u64;
    }
    into.write_all_at(rest, offset)?;
    Ok(has_written)
}
