//! Decompressing a layer into a file, with every check made on the way.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use sha2::{Digest as _, Sha256};

use super::digest::Digest;
use super::digest_reader::DigestReader;
use crate::compression::decompress;
use crate::problem::{Problem, read_problem};
use crate::tree::Budget;
use crate::tree::reader::{BLOCK, Input, TarHeaderReader};

/// A layer as its source has it, perhaps compressed.
pub(super) struct PackedLayer<'a> {
    pub(super) input: Box<dyn Read + 'a>,
    pub(super) size: u64,
    pub(super) digest: Option<Digest>,
}

/// Writes the tar, whose digest must be `tar_digest`. The outer error is the host's fault, and the
/// inner one the image's.
pub(super) fn unpack(
    packed: PackedLayer,
    tar_digest: Option<&Digest>,
    path: &Path,
    budget: &mut Budget,
    report: &dyn Fn(u64),
) -> io::Result<Result<(), Problem>> {
    let mut input = DigestReader::new(packed.input, packed.size, report);
    let mut output = HashingWriter {
        file: BufWriter::with_capacity(256 << 10, File::create(path)?),
        hasher: Sha256::new(),
        size: 0,
        failure: None,
    };
    let end_marker = match (copy_tar(&mut input, &mut output, budget), output.failure) {
        (_, Some(failure)) => return Err(failure),
        (Err(problem), _) => return Ok(Err(input.failure.unwrap_or(problem))),
        (Ok(end_marker), _) => end_marker,
    };
    // Some tools leave a layer without its end marker. Then only its digest shows it complete.
    if end_marker.is_err() {
        let end = output.size.next_multiple_of(BLOCK) - output.size + 2 * BLOCK;
        output.file.write_all(&vec![0; end as usize])?;
    }
    output.file.flush()?;
    Ok(input.finish().and_then(|found| {
        if let Some(expected) = packed.digest {
            expected.check(&found)?;
        }
        let Some(tar_digest) = tar_digest else {
            return end_marker;
        };
        tar_digest
            .check(&output.hasher.into())
            .map_err(|problem| format!("once unpacked, {problem}"))
    }))
}

/// Copies a tar while reading its headers, so that a tar past a limit is refused at the first
/// header that shows it. The inner result tells whether the tar had its end marker.
fn copy_tar(
    input: &mut DigestReader,
    output: &mut HashingWriter,
    budget: &mut Budget,
) -> Result<Result<(), Problem>, Problem> {
    let mut tee = Tee {
        input: decompress(input)?,
        output,
    };
    let mut reader = TarHeaderReader::new(&mut tee);
    let mut counted = 0;
    while let Some(member) = reader.next_member()? {
        let end = member.offset.saturating_add(member.size);
        budget.charge(1, end - counted)?;
        counted = end;
    }
    let end_marker = reader.check_end_marker();
    loop {
        let count = tee.skip(1 << 20).map_err(read_problem)?;
        budget.charge(0, tee.output.size - counted)?;
        counted = tee.output.size;
        if count == 0 {
            return Ok(end_marker);
        }
    }
}

struct HashingWriter {
    file: BufWriter<File>,
    hasher: Sha256,
    size: u64,
    failure: Option<io::Error>,
}

/// Writes all that is read from `input` to `output`.
struct Tee<'a> {
    input: Box<dyn Read + 'a>,
    output: &'a mut HashingWriter,
}

impl Read for Tee<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.output.hasher.update(&buffer[..count]);
        self.output.size += count as u64;
        self.output
            .file
            .write_all(&buffer[..count])
            .map_err(|error| self.output.failure.insert(error).kind())?;
        Ok(count)
    }
}

impl Input for Tee<'_> {
    fn skip(&mut self, count: u64) -> io::Result<u64> {
        io::copy(&mut self.take(count), &mut io::sink())
    }
}
