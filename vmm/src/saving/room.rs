//! Keeps saves from filling the disk, which would end every running sandbox that writes to it.

use std::io;
use std::path::Path;
use std::sync::{Condvar, Mutex, PoisonError};

use spacelet_error::lock;

/// What a save leaves free, or else a twentieth of a small disk.
const RESERVE: u64 = 256 << 20;

/// The bytes of the files that this process is copying.
static CLAIMED: Mutex<u64> = Mutex::new(0);
static RELEASED: Condvar = Condvar::new();

/// Bytes that other copies must leave free, until it is dropped.
pub(super) struct Claim(u64);

pub(crate) fn check_room(folder: &Path, bytes: u64) -> io::Result<()> {
    let disk = rustix::fs::statvfs(folder)?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    let size = disk.f_blocks.saturating_mul(disk.f_frsize);
    // Some file systems tell no size.
    if size > 0 && free < bytes.saturating_add(RESERVE.min(size / 20)) {
        return Err(rustix::io::Errno::NOSPC.into());
    }
    Ok(())
}

/// Waits for the copies that are under way, if there is no room beside them.
pub(super) fn claim_room(folder: &Path, bytes: u64) -> io::Result<Claim> {
    let mut claimed = lock(&CLAIMED);
    while let Err(error) = check_room(folder, claimed.saturating_add(bytes)) {
        if *claimed == 0 {
            return Err(error);
        }
        claimed = (RELEASED.wait(claimed)).unwrap_or_else(PoisonError::into_inner);
    }
    *claimed += bytes;
    Ok(Claim(bytes))
}

impl Drop for Claim {
    fn drop(&mut self) {
        *lock(&CLAIMED) -= self.0;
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
        let first = claim_room(&folder, bytes).unwrap();
        let second = thread::spawn(move || claim_room(&folder, bytes));
        thread::sleep(Duration::from_millis(50));
        assert!(!second.is_finished());
        drop(first);
        assert!(second.join().unwrap().is_ok());
    }
}
