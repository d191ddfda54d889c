//! Where a file's bytes are in a layer.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::reader::Input;

/// A part of a file. Reading it moves its start, and never the file's own position.
#[derive(Clone)]
pub(crate) struct Extent {
    pub(super) file: Arc<File>,
    pub(super) offset: u64,
    pub(super) size: u64,
}

impl Extent {
    pub(crate) fn whole(file: File) -> io::Result<Self> {
        Ok(Self {
            size: file.metadata()?.len(),
            file: file.into(),
            offset: 0,
        })
    }
}

impl Read for Extent {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.size.min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        if count == 0 && wanted > 0 {
            return Err(io::Error::other("a layer has shrunk"));
        }
        self.skip(count as u64)?;
        Ok(count)
    }
}

impl Input for Extent {
    fn skip(&mut self, count: u64) -> io::Result<u64> {
        let count = count.min(self.size);
        self.offset += count;
        self.size -= count;
        Ok(count)
    }
}
