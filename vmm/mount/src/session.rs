//! Reads a guest's requests from the stream, and answers them in order.

use std::convert::Infallible;
use std::io::{self, BufReader, ErrorKind, Write};
use std::mem::take;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuse_backend_rs::abi::fuse_abi::{InHeader, InterruptIn, LkIn, Opcode, ReadIn};
use fuse_backend_rs::api::server::Server;
use fuse_backend_rs::transport::{FuseBuf, FuseDevWriter, Reader};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use spacelet_protocol::mount::{
    Header, Hello, MAX_DATA, MAX_MESSAGE, MAX_STATE_MESSAGE, REPLY_HEADER_BYTES,
    REQUEST_HEADER_BYTES, new_reply, notice, read_message, request,
};

use crate::folder::Folder;
use crate::fuse::{Fuse, new_lock};
use crate::locks::{Lock, MAX_WAITERS};
use crate::quota::{REPORT_INTERVAL, Reserve};
use crate::root::{Root, Stat};

/// The host's kernel can't tell one thread that any of several locks has become free.
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(10);

const LOOK_UP: i32 = Opcode::Lookup as i32;
const READ: i32 = Opcode::Read as i32;
const SET_LOCK: i32 = Opcode::Setlk as i32;
const WAIT_FOR_LOCK: i32 = Opcode::Setlkw as i32;
const INTERRUPT: i32 = Opcode::Interrupt as i32;

/// Serves `root` over a stream that blocks. It ends with an error: `UnexpectedEof` if the guest
/// has closed the stream, and another if the guest has broken the protocol.
///
/// With `reserve`, all that the guest writes needs its consent.
pub fn serve(root: Root, mut stream: &UnixStream, reserve: Option<Reserve>) -> io::Error {
    let run = || {
        stream.write_all(&new_reply(notice::READY, 0, &[]))?;
        let mut requests = BufReader::new(stream);
        let hello = read_hello(&mut requests)?;
        Session::new(root, stream, reserve, hello)?.run(requests)
    };
    let Err(error) = run();
    error
}

fn read_hello(requests: &mut BufReader<&UnixStream>) -> io::Result<Hello> {
    let mut buffer = Vec::new();
    let message = read_message(requests, &mut buffer, MAX_STATE_MESSAGE)?;
    if Header::of(message)?.code != request::HELLO {
        return Err(ErrorKind::InvalidData.into());
    }
    let body = message.get(REQUEST_HEADER_BYTES..).unwrap_or_default();
    postcard::from_bytes(body).map_err(io::Error::other)
}

struct Session<'a> {
    stream: &'a UnixStream,
    fuse: Arc<Fuse>,
    server: Server<Arc<Fuse>>,
    reply: Vec<u8>,
    next_lock_retry: Instant,
}

impl<'a> Session<'a> {
    fn new(
        root: Root,
        stream: &'a UnixStream,
        reserve: Option<Reserve>,
        hello: Hello,
    ) -> io::Result<Self> {
        let device = Stat::of(&root.folder)?.device();
        let mut folder = Folder::new(root, hello.first_id, reserve);
        if !hello.state.is_empty() {
            folder.restore(&hello.state)?;
        }
        // Anything may have changed since the guest's previous server.
        folder.tree.invalidate_all();
        let fuse = Arc::new(Fuse::new(folder, (hello.uid, hello.gid), device));
        Ok(Self {
            stream,
            server: Server::new(fuse.clone()),
            fuse,
            reply: vec![0; MAX_MESSAGE],
            next_lock_retry: Instant::now(),
        })
    }

    fn run(mut self, mut requests: BufReader<&UnixStream>) -> io::Result<Infallible> {
        let mut buffer = Vec::new();
        loop {
            self.fuse.folder().send_notices(self.stream)?;
            if self.wait(!requests.buffer().is_empty())? {
                self.answer(read_message(&mut requests, &mut buffer, MAX_MESSAGE)?)?;
            }
            self.retry_locks()?;
            self.fuse.folder().report_if_due();
        }
    }

    /// Waits for a request or a change, and returns whether there is a request.
    fn wait(&self, has_request: bool) -> io::Result<bool> {
        let folder = &mut self.fuse.folder();
        let timeout = if has_request {
            Some(Timespec::default())
        } else if !folder.locks.waiters.is_empty() {
            LOCK_RETRY_INTERVAL.try_into().ok()
        } else if folder.needs_reports() {
            REPORT_INTERVAL.try_into().ok()
        } else {
            None
        };
        let sources = [Some(self.stream.as_fd()), folder.tree.events()];
        let mut sources: Vec<_> = sources
            .into_iter()
            .flatten()
            .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN))
            .collect();
        retry_on_intr(|| poll(&mut sources, timeout.as_ref()))?;
        let is_ready = |index| {
            sources
                .get(index)
                .is_some_and(|source: &PollFd<'_>| !source.revents().is_empty())
        };
        let has_request = has_request || is_ready(0);
        if is_ready(1) {
            folder.tree.read_events();
            folder.send_notices(self.stream)?;
        }
        Ok(has_request)
    }

    fn answer(&mut self, message: &mut [u8]) -> io::Result<()> {
        let Header { code, id } = Header::of(message)?;
        let mut fields = Reader::<()>::from_fuse_buffer(FuseBuf::new(message)).map_err(invalid)?;
        if code == LOOK_UP {
            // Ahead of the reply, so that the listing starts before the guest's next lookup.
            let parent = fields.clone().read_obj::<InHeader>()?.nodeid;
            let folder = &mut self.fuse.folder();
            let _ = folder.tree.prefetch_if_worthwhile(parent);
            folder.send_notices(self.stream)?;
        }
        match code {
            request::SYNC => self.reply_after_changes(notice::SYNCED, id),
            request::SAVE => {
                let state = self.fuse.folder().save()?;
                self.stream.write_all(&new_reply(notice::SAVED, id, &state))
            }
            READ => {
                fields.read_obj::<InHeader>()?;
                self.read(id, fields.read_obj()?)
            }
            SET_LOCK | WAIT_FOR_LOCK => {
                let node = fields.read_obj::<InHeader>()?.nodeid;
                let wanted: LkIn = fields.read_obj()?;
                let lock = new_lock(
                    node,
                    wanted.fh,
                    wanted.owner,
                    wanted.lk.into(),
                    wanted.lk_flags,
                );
                self.set_lock(id, lock, code == WAIT_FOR_LOCK)
            }
            INTERRUPT => {
                fields.read_obj::<InHeader>()?;
                self.interrupt(fields.read_obj::<InterruptIn>()?.unique)
            }
            _ => {
                let writer = FuseDevWriter::new(self.stream.as_raw_fd(), &mut self.reply);
                let writer = writer.map_err(invalid)?.into();
                let answered = self.server.handle_message(fields, writer, None, None);
                answered.map(drop).map_err(invalid)
            }
        }
    }

    /// The library sends a reply with one `write`, which a stream may cut short for a long one.
    fn read(&mut self, id: u64, request: ReadIn) -> io::Result<()> {
        let data = &mut self.reply[REPLY_HEADER_BYTES..][..MAX_DATA.min(request.size as usize)];
        let folder = self.fuse.folder();
        let file = folder.files.get(request.fh);
        let length = match file.and_then(|open| open.file.read_at(data, request.offset)) {
            Ok(length) => length,
            Err(error) => return self.stream.write_all(&new_reply(code_of(&error), id, &[])),
        };
        let header = Header { code: 0, id }.encode(length);
        self.reply[..REPLY_HEADER_BYTES].copy_from_slice(&header);
        self.stream
            .write_all(&self.reply[..REPLY_HEADER_BYTES + length])
    }

    fn set_lock(&mut self, id: u64, lock: Lock, waits: bool) -> io::Result<()> {
        let mut folder = self.fuse.folder();
        let code = match folder.set_lock(&lock) {
            Ok(()) => 0,
            Err(error) if waits && error.kind() == ErrorKind::WouldBlock => {
                if folder.locks.waiters.len() < MAX_WAITERS {
                    folder.locks.waiters.push((id, lock));
                    return Ok(());
                }
                -Errno::NOLCK.raw_os_error()
            }
            Err(error) => code_of(&error),
        };
        drop(folder);
        self.reply_after_changes(code, id)
    }

    fn retry_locks(&mut self) -> io::Result<()> {
        if self.fuse.folder().locks.waiters.is_empty() || Instant::now() < self.next_lock_retry {
            return Ok(());
        }
        let waiters = take(&mut self.fuse.folder().locks.waiters);
        for (id, lock) in waiters {
            self.set_lock(id, lock, true)?;
        }
        self.next_lock_retry = Instant::now() + LOCK_RETRY_INTERVAL;
        Ok(())
    }

    /// Only a wait for a lock can be interrupted. Any other request has been answered.
    fn interrupt(&mut self, id: u64) -> io::Result<()> {
        let waiters = &mut self.fuse.folder().locks.waiters;
        if let Some(index) = waiters.iter().position(|&(waiter, _)| waiter == id) {
            waiters.remove(index);
            let code = -Errno::INTR.raw_os_error();
            self.stream.write_all(&new_reply(code, id, &[]))?;
        }
        Ok(())
    }

    /// Sends the invalidations for all changes so far, and then a reply with no body.
    fn reply_after_changes(&mut self, code: i32, id: u64) -> io::Result<()> {
        let folder = &mut self.fuse.folder();
        folder.tree.read_events();
        folder.send_notices(self.stream)?;
        self.stream.write_all(&new_reply(code, id, &[]))
    }
}

fn code_of(error: &io::Error) -> i32 {
    -error.raw_os_error().unwrap_or(libc::EIO)
}

fn invalid(error: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, error.to_string())
}
