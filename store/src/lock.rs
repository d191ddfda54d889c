//! Locks between processes and threads.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// How to take a [`FileLock`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockMode {
    /// Waits until nobody holds it exclusively.
    Shared,
    /// Waits until nobody holds it.
    Exclusive,
    /// Fails with [`ErrorKind::WouldBlock`] if somebody holds it.
    TryExclusive,
}

/// An `flock`. It is released on drop, or by the kernel if its holder dies.
#[derive(Debug)]
pub struct FileLock(File);

impl FileLock {
    /// Locks the file `path`, which is created if need be.
    pub fn file(path: &Path, mode: LockMode) -> io::Result<Self> {
        Self::acquire(path, mode, || {
            File::options().create(true).append(true).open(path)
        })
    }

    /// Locks the folder `path`, which must exist.
    pub fn folder(path: &Path, mode: LockMode) -> io::Result<Self> {
        Self::acquire(path, mode, || File::open(path))
    }

    fn acquire(
        path: &Path,
        mode: LockMode,
        open: impl Fn() -> io::Result<File>,
    ) -> io::Result<Self> {
        loop {
            let file = open()?;
            let locked = match mode {
                LockMode::Shared => file.lock_shared(),
                LockMode::Exclusive => file.lock(),
                LockMode::TryExclusive => file.try_lock().map_err(io::Error::from),
            };
            match locked {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            let lock = Self(file);
            // The path may have been removed, and created again, during the wait.
            match path.metadata() {
                Ok(current) if current.ino() == lock.0.metadata()?.ino() => return Ok(lock),
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked shares the file.
        let _ = self.0.unlock();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;
    use std::{fs, thread};

    use super::*;

    #[test]
    fn readers_share_a_lock_and_keep_a_writer_out() {
        let folder = tempfile::tempdir().unwrap();
        let lock = |mode| FileLock::folder(folder.path(), mode);
        let readers = [LockMode::Shared; 2].map(|mode| lock(mode).unwrap());
        let refusal = lock(LockMode::TryExclusive).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::WouldBlock);
        drop(readers);
        lock(LockMode::TryExclusive).unwrap();
    }

    #[test]
    fn a_waiter_locks_the_new_file_if_the_old_one_was_removed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lock");
        let first = FileLock::file(&path, LockMode::Exclusive).unwrap();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| FileLock::file(&path, LockMode::Exclusive));
            thread::sleep(Duration::from_millis(50));
            assert!(!waiter.is_finished());
            fs::remove_file(&path).unwrap();
            drop(first);
            let _second = waiter.join().unwrap().unwrap();
            assert!(FileLock::file(&path, LockMode::TryExclusive).is_err());
        });
    }
}
