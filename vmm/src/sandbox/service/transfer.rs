//! Reading and writing a file a chunk at a time.

use std::collections::VecDeque;
use std::io;
use std::marker::PhantomData;

use spacelet_error::{Error, Result};
use spacelet_protocol::CHUNK;
use spacelet_protocol::service::{Answer, Call};

use super::file_info::FileInfo;
use super::line::Line;
use crate::sandbox::{Blocking, Mode};

/// A file being read, from [`Files::open`](crate::Files::open). When blocking, it is an
/// [`io::Read`]. The guest decides how much comes, so set a limit of your own.
#[derive(Debug)]
pub struct FileReader<M: Mode = Blocking> {
    /// `None` at the end.
    line: Option<Line>,
    info: FileInfo,
    unread: VecDeque<u8>,
    mode: PhantomData<M>,
}

impl<M: Mode> FileReader<M> {
    pub(super) async fn new(mut line: Line) -> Result<Self> {
        Ok(Self {
            info: line.file().await?,
            line: Some(line),
            unread: VecDeque::new(),
            mode: PhantomData,
        })
    }

    /// Reads and drops the first `count` bytes.
    pub(super) async fn skip(mut self, mut count: u64) -> Result<Self> {
        while count > 0
            && let Some(mut chunk) = self.next_chunk().await?
        {
            let skipped = count.min(chunk.len() as u64);
            self.unread = chunk.split_off(skipped as usize).into();
            count -= skipped;
        }
        Ok(self)
    }

    /// The file as it was when it was opened.
    pub fn info(&self) -> &FileInfo {
        &self.info
    }

    /// The next bytes, or `None` at the end.
    pub fn chunk(&mut self) -> M::Result<'_, Option<Vec<u8>>> {
        M::drive(self.next_chunk())
    }

    pub(super) async fn next_chunk(&mut self) -> Result<Option<Vec<u8>>> {
        if !self.unread.is_empty() {
            return Ok(Some(std::mem::take(&mut self.unread).into()));
        }
        let Some(line) = &mut self.line else {
            return Ok(None);
        };
        match line.receive().await? {
            Answer::Data(bytes) if !bytes.is_empty() => return Ok(Some(bytes.into_vec())),
            Answer::Done => self.line = None,
            _ => return Err(line.out_of_turn()),
        }
        Ok(None)
    }
}

impl io::Read for FileReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            self.unread = self.chunk().map_err(as_io)?.unwrap_or_default().into();
        }
        self.unread.read(buffer)
    }
}

/// A file being written, from [`Files::create`](crate::Files::create). When blocking, it is an
/// [`io::Write`]. Unless it is [finished](Self::finish), the file stays as it was.
#[derive(Debug)]
#[must_use = "the file appears only when it is finished"]
pub struct FileWriter<M: Mode = Blocking> {
    line: Line,
    /// An append has failed, or its future was dropped.
    has_gap: bool,
    mode: PhantomData<M>,
}

impl<M: Mode> FileWriter<M> {
    pub(super) async fn new(mut line: Line) -> Result<Self> {
        line.done().await?;
        Ok(Self {
            line,
            has_gap: false,
            mode: PhantomData,
        })
    }

    /// Adds `bytes` to the file. A full disk may be reported only by a later call.
    pub fn append<'a>(&'a mut self, bytes: &'a [u8]) -> M::Result<'a, ()> {
        M::drive(self.send_all(bytes))
    }

    /// Puts the file in its place.
    pub fn finish(self) -> M::Result<'static, FileInfo> {
        M::drive(self.publish())
    }

    pub(super) async fn send_all(&mut self, bytes: &[u8]) -> Result<()> {
        self.check_whole()?;
        self.has_gap = true;
        for chunk in bytes.chunks(CHUNK) {
            self.line.send(&Call::Data(chunk.to_vec().into())).await?;
        }
        self.has_gap = false;
        Ok(())
    }

    pub(super) async fn publish(mut self) -> Result<FileInfo> {
        self.check_whole()?;
        self.line.send(&Call::DataEnd).await?;
        self.line.file().await
    }

    fn check_whole(&self) -> Result<()> {
        match self.has_gap {
            true => Err(Error::invalid(
                "the file",
                "lacks the rest of an earlier append",
            )),
            false => Ok(()),
        }
    }
}

impl io::Write for FileWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map(|()| bytes.len()).map_err(as_io)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn as_io(error: Error) -> io::Error {
    match error {
        // Callers would try an interrupted call again.
        Error::Guest { kind, .. } if kind != io::ErrorKind::Interrupted => {
            io::Error::new(kind, error)
        }
        _ => io::Error::other(error),
    }
}
