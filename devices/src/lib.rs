//! The devices of a Spacelet guest: block and vsock over virtio-mmio, and a serial port.
//!
//! A device knows guest [`Memory`] and an [`Interrupt`], and nothing of the hypervisor. It starts
//! no thread and opens no file. Each device has its own locks, so vCPU threads and device threads
//! share it through an `Arc`. The devices run in the jailed worker, and log nothing.
//!
//! Besides those of the allocator, of locks, and the `fcntl(F_GETFD)` with which debug builds check
//! a descriptor before closing it, the devices make these system calls:
//!
//! | Device | When built | When running |
//! |---|---|---|
//! | [`Block`] | `fstat`, `eventfd2` | `read`, `write`, `preadv`, `pwritev` |
//! | [`Vsock`] | `eventfd2`, `epoll_create1`, `epoll_ctl` | `read`, `write`, `epoll_ctl`, `epoll_pwait`, `recvmsg`, `sendmsg`, `shutdown`, `close` |

mod block;
mod error;
mod event_fd;
mod serial;
mod virtio;
mod vsock;

use std::os::fd::BorrowedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use block::{Block, BlockState, Disk, FrozenLayer, IoCounts, LayerMap};
pub use error::DeviceError;
pub use serial::{Serial, SerialState};
pub use vsock::{Listener, Vsock, VsockState};

/// The guest's memory. A clone shares the mapping.
pub type Memory = vm_memory::GuestMemoryMmap;

/// The length of one virtio device's register window.
pub const MMIO_SIZE: u64 = 0x1000;

/// A device's interrupt line.
pub trait Interrupt: Send + Sync {
    /// Raises one edge. The device may be locked, so this must not call back into it.
    fn trigger(&self);
}

/// A device that the guest drives through a window of [`MMIO_SIZE`] bytes.
pub trait MmioDevice: Send + Sync {
    /// Fills `data` from `offset` in the window. An offset with no register reads as zero.
    fn read(&self, offset: u64, data: &mut [u8]);

    /// Writes `data` at `offset` in the window.
    fn write(&self, offset: u64, data: &[u8]) -> Result<(), DeviceError>;
}

/// A device with work to do on the host's side.
pub trait PollableDevice: Send + Sync {
    /// Readable while [`process`](Self::process) has work, and only then.
    fn ready_fd(&self) -> BorrowedFd<'_>;

    /// Does a bounded batch of the work. It is harmless to call when there is no work.
    fn process(&self) -> Result<(), DeviceError>;
}

/// Locks a mutex and ignores poisoning, since a panic on another thread ends the VM anyway.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
