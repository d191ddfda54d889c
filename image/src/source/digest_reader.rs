//! Reading a blob while its size and digest are measured.

use std::io::{self, Read};

use sha2::{Digest as _, Sha256};

use super::digest::Digest;
use super::http;
use crate::problem::{Problem, read_problem};

/// Hashes all that is read, and fails unless the input has the expected size.
pub(super) struct DigestReader<'a> {
    input: Box<dyn Read + 'a>,
    hasher: Sha256,
    done: u64,
    size: u64,
    report: &'a dyn Fn(u64),
    /// The first failure. It is kept because a decompressor would replace its message.
    pub(super) failure: Option<Problem>,
}

impl<'a> DigestReader<'a> {
    const REPORT_EVERY_BYTES: u64 = 1 << 20;

    pub(super) fn new(input: Box<dyn Read + 'a>, size: u64, report: &'a dyn Fn(u64)) -> Self {
        report(0);
        Self {
            input,
            hasher: Sha256::new(),
            done: 0,
            size,
            report,
            failure: None,
        }
    }

    /// Reads the rest, and returns the digest of the whole.
    pub(super) fn finish(mut self) -> Result<Digest, Problem> {
        io::copy(&mut self, &mut io::sink()).map_err(read_problem)?;
        Ok(self.hasher.into())
    }

    fn read_and_hash(&mut self, buffer: &mut [u8]) -> Result<usize, Problem> {
        let before = self.done;
        let size = self.size;
        let cut = || format!("it was cut short after {before} of {size} bytes");
        let count = loop {
            match self.input.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    return Err(format!("{}: {}", cut(), http::describe_error(error.into())));
                }
                Ok(0) if before < size && !buffer.is_empty() => return Err(cut()),
                Ok(count) => break count,
            }
        };
        self.done += count as u64;
        if self.done > size {
            return Err(format!(
                "it is longer than the {size} bytes that it should be"
            ));
        }
        self.hasher.update(&buffer[..count]);
        let is_due = self.done == size
            || self.done / Self::REPORT_EVERY_BYTES > before / Self::REPORT_EVERY_BYTES;
        if is_due && count > 0 {
            (self.report)(self.done);
        }
        Ok(count)
    }
}

impl Read for DigestReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = match self.failure.take() {
            Some(problem) => Err(problem),
            None => self.read_and_hash(buffer),
        };
        result.map_err(|problem| io::Error::other(self.failure.insert(problem).clone()))
    }
}
