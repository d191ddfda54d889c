//! Moves bytes straight between [`Buffers`] and files or sockets.
#![expect(
    unsafe_code,
    reason = "safe vectored I/O takes Rust slices, which guest memory can't be: \
              its parts may overlap, and the guest may change them at any time"
)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use super::Buffers;

/// Some kernels probe all the rest of a write's source before each page that they copy, so the
/// cost of one call grows with the square of its length.
const MAX_WRITE_LEN: usize = 64 << 10;

impl Buffers<'_> {
    /// Fills the buffers from `file` at `offset`.
    pub fn read_exact_at(&self, file: &File, offset: u64) -> io::Result<()> {
        self.transfer_all(offset, self.len(), |vectors, offset| {
            // SAFETY: the vectors describe writable memory that `self` borrows.
            unsafe {
                libc::preadv(
                    file.as_raw_fd(),
                    vectors.as_ptr(),
                    vectors.len() as _,
                    offset,
                )
            }
        })
    }

    /// Writes all of the buffers to `file` at `offset`.
    pub fn write_all_at(&self, file: &File, offset: u64) -> io::Result<()> {
        self.transfer_all(offset, MAX_WRITE_LEN, |vectors, offset| {
            // SAFETY: the vectors describe memory that `self` borrows.
            unsafe {
                libc::pwritev(
                    file.as_raw_fd(),
                    vectors.as_ptr(),
                    vectors.len() as _,
                    offset,
                )
            }
        })
    }

    /// Receives what `socket` holds, without blocking.
    pub fn receive(&self, socket: &UnixStream) -> io::Result<usize> {
        self.transfer(|vectors| {
            // SAFETY: the message names only the vectors, which describe writable memory that
            // `self` borrows.
            unsafe {
                libc::recvmsg(
                    socket.as_raw_fd(),
                    &mut message(vectors),
                    libc::MSG_DONTWAIT,
                )
            }
        })
    }

    /// Sends what `socket` has room for, without blocking or raising `SIGPIPE`.
    pub fn send(&self, socket: &UnixStream) -> io::Result<usize> {
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        self.transfer(|vectors| {
            // SAFETY: the message names only the vectors, which describe memory that `self`
            // borrows.
            unsafe { libc::sendmsg(socket.as_raw_fd(), &message(vectors), flags) }
        })
    }

    /// Repeats `syscall`, on at most `max_len` bytes at a time, until all bytes are transferred.
    fn transfer_all(
        &self,
        offset: u64,
        max_len: usize,
        syscall: impl Fn(&[libc::iovec], i64) -> isize,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < self.len() {
            let offset = i64::try_from(offset + done as u64).map_err(io::Error::other)?;
            let part = self.part(done..self.len().min(done + max_len));
            match part.transfer(|vectors| syscall(vectors, offset))? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => done += count,
            }
        }
        Ok(())
    }

    fn transfer(&self, syscall: impl Fn(&[libc::iovec]) -> isize) -> io::Result<usize> {
        let slices = self.slices.iter().take(libc::UIO_MAXIOV as usize);
        // Guest memory stays mapped, so a pointer remains valid after its guard is dropped.
        let vectors: Vec<_> = slices
            .map(|slice| libc::iovec {
                iov_base: slice.ptr_guard_mut().as_ptr().cast(),
                iov_len: slice.len(),
            })
            .collect();
        loop {
            match usize::try_from(syscall(&vectors)).map_err(|_| io::Error::last_os_error()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }
}

fn message(vectors: &[libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeros is a valid `msghdr`, with no address and no control data.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = vectors.as_ptr().cast_mut();
    message.msg_iovlen = vectors.len() as _;
    message
}
