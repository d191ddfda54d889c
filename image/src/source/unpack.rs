//! Decompressing a layer into a file, with every check made on the way.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use sha2::{Digest as _, Sha256};

use super::compression::decompress;
use super::digest::{Digest, Measured};
use crate::problem::Problem;
use crate::tree::Budget;
use crate::tree::archive::{BLOCK, Input, Reader, unreadable};

/// A layer as its source has it, perhaps compressed.
pub(super) struct Packed<'a> {
    pub(super) input: Box<dyn Read + 'a>,
    pub(super) size: u64,
    pub(super) digest: Option<Digest>,
}

/// Writes the tar, whose digest must be `content`. The outer error is the host's fault, and the
/// inner one the image's.
pub(super) fn unpack(
    packed: Packed,
    content: Option<&Digest>,
    path: &Path,
    budget: &mut Budget,
    report: &dyn Fn(u64),
) -> io::Result<Result<(), Problem>> {
    let mut input = Measured::new(packed.input, packed.size, report);
    let mut output = Output {
        file: BufWriter::with_capacity(256 << 10, File::create(path)?),
        hasher: Sha256::new(),
        size: 0,
        failure: None,
    };
    let closed = match (copy_tar(&mut input, &mut output, budget), output.failure) {
        (_, Some(failure)) => return Err(failure),
        (Err(problem), _) => return Ok(Err(input.failure.unwrap_or(problem))),
        (Ok(closed), _) => closed,
    };
    // Some tools leave a layer without its end mark. Then only its digest shows that it is whole.
    if closed.is_err() {
        let end = output.size.next_multiple_of(BLOCK) - output.size + 2 * BLOCK;
        output.file.write_all(&vec![0; end as usize])?;
    }
    output.file.flush()?;
    Ok(input.finish().and_then(|found| {
        packed
            .digest
            .map_or(Ok(()), |digest| digest.check(&found))?;
        let Some(content) = content else {
            return closed;
        };
        let checked = content.check(&output.hasher.into());
        checked.map_err(|problem| format!("once unpacked, {problem}"))
    }))
}

/// Copies a tar while reading its headers, so that one past a limit is refused at the header that
/// shows it. The inner result tells whether it had its end mark.
fn copy_tar(
    input: &mut Measured,
    output: &mut Output,
    budget: &mut Budget,
) -> Result<Result<(), Problem>, Problem> {
    let mut tee = Tee {
        input: decompress(input)?,
        output,
    };
    let mut reader = Reader::new(&mut tee);
    let mut counted = 0;
    while let Some(member) = reader.next_member()? {
        let end = member.offset.saturating_add(member.size);
        budget.spend(1, end - counted)?;
        counted = end;
    }
    let closed = reader.check_closed();
    loop {
        let count = tee.skip(1 << 20).map_err(unreadable)?;
        budget.spend(0, tee.output.size - counted)?;
        counted = tee.output.size;
        if count == 0 {
            return Ok(closed);
        }
    }
}

struct Output {
    file: BufWriter<File>,
    hasher: Sha256,
    size: u64,
    failure: Option<io::Error>,
}

struct Tee<'a> {
    input: Box<dyn Read + 'a>,
    output: &'a mut Output,
}

impl Read for Tee<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.output.hasher.update(&buffer[..count]);
        self.output.size += count as u64;
        let written = self.output.file.write_all(&buffer[..count]);
        written.map_err(|error| self.output.failure.insert(error).kind())?;
        Ok(count)
    }
}

impl Input for Tee<'_> {
    fn skip(&mut self, count: u64) -> io::Result<u64> {
        io::copy(&mut self.take(count), &mut io::sink())
    }
}
