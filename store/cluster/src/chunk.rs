//! Cuts a sparse file into chunks. A chunk says where its bytes go, so chunks have no order.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};
use spacelet_store::{DecodeError, Envelope};

const PAGE: usize = 4096;
const READ_BYTES: usize = 256 * PAGE;
/// Of data in each chunk but the last.
const CHUNK_BYTES: usize = 8 << 20;
const ENVELOPE: Envelope = Envelope {
    file: "blob",
    magic: *b"SPLTBLOB",
    version: 1,
};

/// A stored format: its fields must not change.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Chunk {
    /// The offset and the length of each run of `data`.
    extents: Vec<(u64, u32)>,
    #[serde(with = "serde_bytes")]
    data: Vec<u8>,
}

/// Reads the pages of a file that aren't zeros. The chunks don't depend on where its holes are.
pub(crate) struct ChunkReader {
    file: File,
    /// What is left to read, last first. Each starts at a page.
    ranges: Vec<Range<u64>>,
    chunk_bytes: usize,
}

impl Chunk {
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        ENVELOPE.decode(bytes)
    }

    pub(crate) fn write_to(&self, file: &File) -> io::Result<()> {
        let mut rest = &self.data[..];
        for &(offset, length) in &self.extents {
            let run = rest.split_off(..length as usize);
            file.write_all_at(run.ok_or(io::ErrorKind::InvalidData)?, offset)?;
        }
        Ok(())
    }

    fn push(&mut self, offset: u64, page: &[u8]) {
        match self.extents.last_mut() {
            Some((start, length)) if *start + u64::from(*length) == offset => {
                *length += page.len() as u32;
            }
            _ => self.extents.push((offset, page.len() as u32)),
        }
        self.data.extend_from_slice(page);
    }
}

impl ChunkReader {
    /// `ranges` are in order, and cover all but the file's holes.
    pub(crate) fn new(file: File, mut ranges: Vec<Range<u64>>) -> Self {
        let mut end = 0;
        for range in &mut ranges {
            range.start = end.max(range.start - range.start % PAGE as u64);
            range.end = range.end.next_multiple_of(PAGE as u64);
            end = range.end;
        }
        ranges.reverse();
        Self {
            file,
            ranges,
            chunk_bytes: CHUNK_BYTES,
        }
    }

    /// The next chunk, encoded. A file that shrinks meanwhile just ends early.
    pub(crate) fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut chunk = Chunk::default();
        let mut buffer = vec![0; READ_BYTES];
        while chunk.data.len() < self.chunk_bytes
            && let Some(range) = self.ranges.last_mut()
        {
            let room = (self.chunk_bytes - chunk.data.len()).next_multiple_of(PAGE);
            let wanted = (range.end - range.start).min(READ_BYTES.min(room) as u64) as usize;
            let count = self.file.read_at(&mut buffer[..wanted], range.start)?;
            for page in buffer[..count].chunks(PAGE) {
                if *page != [0; PAGE][..page.len()] {
                    chunk.push(range.start, page);
                }
                range.start += page.len() as u64;
            }
            if count == 0 {
                self.ranges.pop();
            }
        }
        if chunk.data.is_empty() {
            return Ok(None);
        }
        ENVELOPE.encode(&chunk).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use proptest::collection::vec;
    use proptest::test_runner::TestRunner;

    use super::*;

    fn chunks_of(file: &File) -> Vec<Vec<u8>> {
        let ranges = spacelet_store::sparse::ranges_with_data(file).unwrap();
        let mut reader = ChunkReader::new(file.try_clone().unwrap(), ranges);
        reader.chunk_bytes = 3 * PAGE;
        std::iter::from_fn(|| reader.next().unwrap()).collect()
    }

    #[test]
    fn version_1_keeps_its_bytes() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(b"abc", 8192).unwrap();
        let chunk = &chunks_of(&file)[0];
        assert_eq!(chunk[..12], *b"SPLTBLOB\x01\0\0\0");
        assert_eq!(chunk[16..], *b"\x01\x80\x40\x03\x03abc");
    }

    #[test]
    fn chunks_in_any_order_give_the_file_wherever_its_holes_were() {
        let writes = vec((0..200_000_usize, 0..20_000_usize, 0..3_u8), 0..8);
        let check = |writes: Vec<(usize, usize, u8)>| {
            let [sparse, dense, mut copy] = [(); 3].map(|()| tempfile::tempfile().unwrap());
            let mut expected = Vec::new();
            for (offset, length, byte) in writes {
                expected.resize(expected.len().max(offset + length), 0);
                expected[offset..][..length].fill(byte);
                sparse
                    .write_all_at(&vec![byte; length], offset as u64)
                    .unwrap();
            }
            sparse.set_len(expected.len() as u64).unwrap();
            dense.write_all_at(&expected, 0).unwrap();
            let chunks = chunks_of(&sparse);
            assert!(chunks == chunks_of(&dense));
            copy.set_len(expected.len() as u64).unwrap();
            for chunk in chunks.iter().rev() {
                Chunk::decode(chunk).unwrap().write_to(&copy).unwrap();
            }
            let mut copied = Vec::new();
            copy.read_to_end(&mut copied).unwrap();
            assert!(copied == expected);
            Ok(())
        };
        TestRunner::deterministic().run(&writes, check).unwrap();
    }
}
