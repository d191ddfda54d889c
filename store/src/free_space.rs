//! Keeps copies from filling the disk, which would end every running sandbox that writes to it.

use std::io;
use std::path::Path;
use std::sync::{Condvar, Mutex, PoisonError};

/// How many bytes must stay free, or else a twentieth of a small disk.
const MIN_FREE: u64 = 256 << 20;

/// The bytes of the files that this process is copying.
static RESERVED: Mutex<u64> = Mutex::new(0);
static RELEASED: Condvar = Condvar::new();

/// Fails with `ENOSPC` if `bytes` more would leave the file system of `folder` nearly full.
pub fn check_free_space(folder: &Path, bytes: u64) -> io::Result<()> {
    let disk = rustix::fs::statvfs(folder)?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    let size = disk.f_blocks.saturating_mul(disk.f_frsize);
    // Some file systems report no size.
    if size > 0 && free < bytes.saturating_add(MIN_FREE.min(size / 20)) {
        return Err(rustix::io::Errno::NOSPC.into());
    }
    Ok(())
}

/// Bytes that this process's other copies must leave free, until it is dropped.
pub(crate) struct Reservation(u64);

impl Reservation {
    /// Waits for the copies that are under way, if there is no space beside them.
    pub(crate) fn new(folder: &Path, bytes: u64) -> io::Result<Self> {
        let mut reserved = RESERVED.lock().unwrap_or_else(PoisonError::into_inner);
        while let Err(error) = check_free_space(folder, reserved.saturating_add(bytes)) {
            if *reserved == 0 {
                return Err(error);
            }
            reserved = RELEASED
                .wait(reserved)
                .unwrap_or_else(PoisonError::into_inner);
        }
        *reserved += bytes;
        Ok(Self(bytes))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        *RESERVED.lock().unwrap_or_else(PoisonError::into_inner) -= self.0;
        RELEASED.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn two_copies_that_fit_only_one_at_a_time_take_turns() {
        let folder = std::env::temp_dir();
        let disk = rustix::fs::statvfs(&folder).unwrap();
        let bytes = disk.f_bavail * disk.f_frsize / 10 * 6;
        let first = Reservation::new(&folder, bytes).unwrap();
        let second = thread::spawn(move || Reservation::new(&folder, bytes));
        thread::sleep(Duration::from_millis(50));
        assert!(!second.is_finished());
        drop(first);
        assert!(second.join().unwrap().is_ok());
    }
}
