//! Reading and writing a file a chunk at a time.

use std::collections::VecDeque;
use std::io;
use std::marker::PhantomData;

use spacelet_error::{Error, Result};
use spacelet_protocol::MAX_CHUNK;
use spacelet_protocol::service::{Request, Response};

use super::file_info::FileInfo;
use crate::sandbox::call::ServiceCall;
use crate::sandbox::guest::ConnectionFault;
use crate::sandbox::mode::{Blocking, Mode};

/// A file being read, from [`Files::open`](crate::Files::open). When blocking, it is an
/// [`io::Read`]. The guest decides how much comes, so set a limit of your own.
#[derive(Debug)]
pub struct FileReader<M: Mode = Blocking> {
    /// `None` at the end.
    call: Option<ServiceCall>,
    info: FileInfo,
    pub(super) unread: VecDeque<u8>,
    mode: PhantomData<M>,
}

impl<M: Mode> FileReader<M> {
    pub(super) async fn new(call: ServiceCall) -> Result<Self> {
        Ok(Self {
            info: call.receive_as(FileInfo::from_response).await?,
            call: Some(call),
            unread: VecDeque::new(),
            mode: PhantomData,
        })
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
        let Some(call) = &self.call else {
            return Ok(None);
        };
        match call.receive().await? {
            Response::Data(bytes) if !bytes.is_empty() => return Ok(Some(bytes.into_vec())),
            Response::Done => self.call = None,
            _ => return Err(call.end_guest(ConnectionFault::UNEXPECTED_MESSAGE).await),
        }
        Ok(None)
    }
}

impl io::Read for FileReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            self.unread = self
                .chunk()
                .map_err(to_io_error)?
                .unwrap_or_default()
                .into();
        }
        self.unread.read(buffer)
    }
}

/// A file being written, from [`Files::create`](crate::Files::create). When blocking, it is an
/// [`io::Write`]. Unless it is [finished](Self::finish), the file stays as it was.
#[derive(Debug)]
#[must_use = "the file appears only when it is finished"]
pub struct FileWriter<M: Mode = Blocking> {
    call: ServiceCall,
    /// An append has failed, or its future was dropped.
    has_gap: bool,
    mode: PhantomData<M>,
}

impl<M: Mode> FileWriter<M> {
    pub(super) async fn new(call: ServiceCall) -> Result<Self> {
        call.receive_done().await?;
        Ok(Self {
            call,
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
        M::drive(self.commit())
    }

    pub(super) async fn send_all(&mut self, bytes: &[u8]) -> Result<()> {
        self.check_no_gap()?;
        self.has_gap = true;
        for chunk in bytes.chunks(MAX_CHUNK) {
            self.call
                .send(&Request::Data(chunk.to_vec().into()))
                .await?;
        }
        self.has_gap = false;
        Ok(())
    }

    pub(super) async fn commit(self) -> Result<FileInfo> {
        self.check_no_gap()?;
        self.call.send(&Request::DataEnd).await?;
        self.call.receive_as(FileInfo::from_response).await
    }

    fn check_no_gap(&self) -> Result<()> {
        if self.has_gap {
            return Err(Error::invalid(
                "the file",
                "lacks the rest of an earlier append",
            ));
        }
        Ok(())
    }
}

impl io::Write for FileWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes)
            .map(|()| bytes.len())
            .map_err(to_io_error)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn to_io_error(error: Error) -> io::Error {
    match error {
        // Callers would retry on `Interrupted`.
        Error::Guest { kind, .. } if kind != io::ErrorKind::Interrupted => {
            io::Error::new(kind, error)
        }
        _ => io::Error::other(error),
    }
}
