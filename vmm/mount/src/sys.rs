//! Calls and values for which the libraries have no safe form.
#![expect(unsafe_code, reason = "these have no safe wrapper")]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use fuse_backend_rs::api::filesystem::OpenOptions;

/// Sets a lock that belongs to the open file, and not to the process. It never waits.
pub(crate) fn set_lock(file: &File, mut lock: libc::flock) -> io::Result<()> {
    // SAFETY: this command takes a pointer to a `flock`.
    check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw mut lock) })
}

/// A lock that conflicts with `lock`, or else one of the type `F_UNLCK`.
pub(crate) fn find_conflict(file: &File, mut lock: libc::flock) -> io::Result<libc::flock> {
    // SAFETY: this command takes a pointer to a `flock`.
    check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) })?;
    Ok(lock)
}

pub(crate) fn statvfs(file: BorrowedFd<'_>) -> io::Result<libc::statvfs64> {
    // SAFETY: all zeros is a valid `statvfs64`, and the call writes only to that.
    unsafe {
        let mut stats = std::mem::zeroed();
        check(libc::fstatvfs64(file.as_raw_fd(), &raw mut stats)).map(|()| stats)
    }
}

/// `FOPEN_NOFLUSH`, with which closing a file doesn't wait for the server.
// SAFETY: the flags are only ever sent as a number.
pub(crate) const NO_FLUSH: OpenOptions = unsafe { OpenOptions::from_bits_unchecked(1 << 5) };

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
