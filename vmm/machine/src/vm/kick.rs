//! Gets a vCPU thread out of `KVM_RUN`, with no signal handler and so no process-wide state.
//!
//! The kick signal is blocked in the thread except while it is inside `KVM_RUN`. So it is never
//! delivered, only left pending, and a kick that is sent just before the call is not lost.
#![expect(unsafe_code, reason = "signal masks have no safe wrapper")]

use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::thread::{JoinHandleExt, RawPthread};
use std::thread::{Builder, JoinHandle};
use std::{io, ptr};

use kvm_ioctls::VcpuFd;

use crate::arch::ioctls::SET_SIGNAL_MASK;

const STACK_BYTES: usize = 256 * 1024;
const FIRST_REALTIME_SIGNAL: i32 = 32;

/// Starts a thread with every signal blocked, so that it takes none meant for the embedder.
pub(super) fn spawn<T: Send + 'static>(
    name: String,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let mut all = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = Builder::new()
        .name(name)
        .stack_size(STACK_BYTES)
        .spawn(work);
    // SAFETY: `before` was written above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread
}

/// Lets the kick interrupt `vcpu`.
pub(super) fn enable(vcpu: &VcpuFd) -> io::Result<()> {
    #[repr(C)]
    struct SignalMask {
        length: u32,
        blocked: [u8; 8],
    }
    // libc keeps the real-time signals below SIGRTMIN for itself, and never blocks them.
    let unblocked: u64 = (FIRST_REALTIME_SIGNAL..=libc::SIGRTMIN())
        .map(|signal| 1 << (signal - 1))
        .sum();
    let mask = SignalMask {
        length: 8,
        blocked: (!unblocked).to_ne_bytes(),
    };
    // SAFETY: KVM only reads the struct, which is as long as it says.
    match unsafe { libc::ioctl(vcpu.as_raw_fd(), SET_SIGNAL_MASK, &mask) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Discards any kick that is pending for this thread.
pub(super) fn clear() {
    let mut kicks = MaybeUninit::uninit();
    let no_wait = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the set is written before it is read, and no details of the signal are asked for.
    unsafe {
        libc::sigemptyset(kicks.as_mut_ptr());
        libc::sigaddset(kicks.as_mut_ptr(), libc::SIGRTMIN());
        while libc::sigtimedwait(kicks.as_ptr(), ptr::null_mut(), &no_wait) > 0 {}
    }
}

/// Kicks one thread. It must be dropped before that thread is joined.
#[derive(Debug)]
pub(super) struct Kicker(RawPthread);

impl Kicker {
    pub(super) fn new<T>(thread: &JoinHandle<T>) -> Self {
        Self(thread.as_pthread_t())
    }

    pub(super) fn kick(self) {
        // SAFETY: the thread has not been joined, so its handle is valid even if it has ended.
        unsafe { libc::pthread_kill(self.0, libc::SIGRTMIN()) };
    }
}
