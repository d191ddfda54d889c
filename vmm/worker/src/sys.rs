//! The calls that have no safe wrapper. Most are process-wide calls of the zygote and of a mount's
//! server, each of which has a single thread and owns its process.
#![expect(unsafe_code, reason = "these calls have no safe wrapper")]

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::time::Duration;

use kvm_ioctls::Kvm;
use rustix::process::Pid;
use rustix::thread::UnshareFlags;

/// Sets the process up, and returns the socket that the supervisor gave it as standard input.
pub(crate) fn init_process(name: &CStr) -> OwnedFd {
    // SAFETY: this runs first, and once: nothing owns a descriptor, and there are no threads.
    unsafe {
        // The embedder may have left descriptors open across exec.
        libc::close_range(3, u32::MAX, 0);
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        // A write past a file size limit then fails, as on a full disk.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        // The kernel then reaps workers.
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        // An arena for each thread would cost it several calls, one of which opens a file.
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // Otherwise the process is named after the descriptor that it was run from.
        libc::prctl(libc::PR_SET_NAME, name.as_ptr());
        OwnedFd::from_raw_fd(0)
    }
}

/// The CPU time of all of a process's threads, which `/proc` gives only in steps of 10 ms.
pub(crate) fn cpu_time(pid: i32) -> io::Result<Duration> {
    let mut clock = 0;
    // SAFETY: the pointer is to a local variable of the right type.
    let error = unsafe { libc::clock_getcpuclockid(pid, &mut clock) };
    if error != 0 {
        return Err(io::Error::from_raw_os_error(error));
    }
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: as above.
    if unsafe { libc::clock_gettime(clock, &mut time) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// The child's id in the parent, and `None` in the child.
pub(crate) fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: only the zygote forks, and it never starts a thread.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// As [`fork`], with the child starting in `cgroup`.
pub(crate) fn fork_into(cgroup: OwnedFd) -> io::Result<Option<Pid>> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    // SAFETY: all zeros is a valid `clone_args`.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = CLONE_INTO_CGROUP;
    arguments.exit_signal = libc::SIGCHLD as u64;
    arguments.cgroup = cgroup.as_raw_fd() as u64;
    // SAFETY: as in `fork`. libc's copy of the main thread's id goes stale, which matters only
    // for signalling that thread and for its own mutexes, and a worker uses neither.
    match unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid as i32)),
    }
}

pub(crate) fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and that is masked out.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// Sets `attributes` on a mount, and on all mounts below it.
pub(crate) fn restrict_mounts(mount: BorrowedFd<'_>, attributes: u64) -> io::Result<()> {
    let change = libc::mount_attr {
        attr_set: attributes,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the path is a C string, and `change` has the size that is given.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &change,
            size_of_val(&change),
        )
    };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

pub(crate) fn adopt_kvm(device: OwnedFd) -> Kvm {
    // SAFETY: ownership of the descriptor passes to the result.
    unsafe { Kvm::from_raw_fd(device.into_raw_fd()) }
}

/// Ends the process from any thread, running no clean-up.
pub(crate) fn exit() -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(0) }
}

/// Closes a descriptor whose owner this process will never again use or drop.
pub(crate) fn close_borrowed(file: &impl AsRawFd) {
    // SAFETY: the process ends only by `exit`, so the owner never closes or uses the number again.
    unsafe { libc::close(file.as_raw_fd()) };
}
