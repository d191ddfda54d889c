//! The lock that keeps two builders from doing the same work.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::Path;

use rustix::io::Errno;

/// An exclusive `flock`, which the kernel releases if its holder dies.
pub(super) struct Lock(File);

impl Lock {
    /// Takes the lock, calling `on_wait` before it blocks. `None` if the file system has no locks.
    pub(super) fn wait(path: &Path, on_wait: impl FnOnce()) -> io::Result<Option<Self>> {
        let file = File::options().create(true).append(true).open(path)?;
        let result = match file.try_lock() {
            Ok(()) => Ok(()),
            Err(TryLockError::Error(error)) => Err(error),
            Err(TryLockError::WouldBlock) => {
                on_wait();
                block_on(&file)
            }
        };
        match result {
            Ok(()) => Ok(Some(Self(file))),
            Err(error) if is_unsupported(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether someone holds the lock, if that can be told.
    pub(super) fn is_held(path: &Path) -> Option<bool> {
        let file = File::options().append(true).open(path).ok()?;
        match file.try_lock() {
            Ok(()) => {
                drop(Self(file));
                Some(false)
            }
            Err(TryLockError::WouldBlock) => Some(true),
            Err(TryLockError::Error(_)) => None,
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked shares the file.
        let _ = self.0.unlock();
    }
}

fn block_on(file: &File) -> io::Result<()> {
    loop {
        match file.lock() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

fn is_unsupported(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::NOLCK | Errno::NOSYS | Errno::OPNOTSUPP | Errno::INVAL)
    )
}
