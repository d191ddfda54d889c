//! Digests, and reading what must match one.

use std::fmt;
use std::io::{self, Read};

use sha2::{Digest as _, Sha256};

use crate::problem::{Problem, quoted};
use crate::tree::archive::unreadable;

/// `sha256:` and 64 hexadecimal digits, so it is safe in a path or a URL.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Digest(String);

impl Digest {
    pub(super) fn parse(text: &str) -> Result<Self, Problem> {
        let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        match text.strip_prefix("sha256:") {
            Some(hex) if hex.len() == 64 && hex.bytes().all(is_digit) => Ok(Self(text.into())),
            _ => Err(format!("{} is not a sha256 digest", quoted(text))),
        }
    }

    pub(super) fn of(bytes: &[u8]) -> Self {
        Self::from(Sha256::new_with_prefix(bytes))
    }

    pub(super) fn hex(&self) -> &str {
        &self.0["sha256:".len()..]
    }

    pub(super) fn check(&self, found: &Self) -> Result<(), Problem> {
        if self != found {
            return Err(format!("it is corrupt: its digest is {found}, not {self}"));
        }
        Ok(())
    }
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(format!("sha256:{:x}", hasher.finalize()))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Reads what must have a known size, and takes its digest on the way.
pub(super) struct Measured<'a> {
    input: Box<dyn Read + 'a>,
    hasher: Sha256,
    done: u64,
    size: u64,
    report: &'a dyn Fn(u64),
    /// The first failure, which a decoder would pass on in its own words.
    pub(super) failure: Option<Problem>,
}

impl<'a> Measured<'a> {
    const REPORT_EVERY: u64 = 1 << 20;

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

    /// Reads the rest.
    pub(super) fn finish(mut self) -> Result<Digest, Problem> {
        io::copy(&mut self, &mut io::sink()).map_err(unreadable)?;
        Ok(self.hasher.into())
    }

    fn advance(&mut self, buffer: &mut [u8]) -> Result<usize, Problem> {
        let (before, size) = (self.done, self.size);
        let cut = || format!("it was cut short after {before} of {size} bytes");
        let count = loop {
            match self.input.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    return Err(format!("{}: {}", cut(), super::http::explain(error.into())));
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
        let is_due =
            self.done == size || self.done / Self::REPORT_EVERY > before / Self::REPORT_EVERY;
        if is_due && count > 0 {
            (self.report)(self.done);
        }
        Ok(count)
    }
}

impl Read for Measured<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = match self.failure.take() {
            Some(problem) => Err(problem),
            None => self.advance(buffer),
        };
        result.map_err(|problem| io::Error::other(self.failure.insert(problem).clone()))
    }
}
