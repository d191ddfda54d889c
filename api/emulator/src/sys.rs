//! The few calls that have no safe form.
#![allow(
    unsafe_code,
    reason = "hooks between fork and exec, and calls that rustix lacks"
)]

use std::ffi::{CStr, OsStr, c_int, c_long, c_void};
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{io, mem, ptr};

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::{AddressFamily, SocketType, socket};
use rustix::process::{self, Gid, Signal, Uid};
use rustix::thread::{UnshareFlags, set_thread_gid, set_thread_groups, set_thread_uid};

use crate::protocol::User;

/// Makes the child inherit only `files` and its standard streams, miss the terminal's signals, and
/// die with the calling *thread*. The files must stay open until the child is spawned.
pub fn tie_to_parent(command: &mut Command, files: &[BorrowedFd]) {
    let files: Vec<RawFd> = files.iter().map(AsRawFd::as_raw_fd).collect();
    let parent = process::getpid();
    let hook = move || {
        process::setsid()?;
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(parent) {
            return Err(Errno::SRCH.into());
        }
        // SAFETY: it closes nothing now. It marks all descriptors, even inherited ones, close-on-exec.
        unsafe {
            libc::syscall(
                libc::SYS_close_range,
                3,
                u32::MAX,
                libc::CLOSE_RANGE_CLOEXEC,
            )
        };
        for &file in &files {
            // SAFETY: the caller keeps it open, and the child has no other thread to close it.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(file) }, FdFlags::empty())?;
        }
        Ok(())
    };
    // SAFETY: the hook only makes system calls.
    unsafe { command.pre_exec(hook) };
}

/// The path by which a child opens a file that it has inherited.
pub fn inherited_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Makes the child run as `user`, in a session of its own.
pub fn run_as(command: &mut Command, user: &User) {
    let groups: Vec<_> = user.groups.iter().copied().map(Gid::from_raw).collect();
    let uid = Uid::from_raw(user.uid);
    let gid = Gid::from_raw(user.gid);
    let hook = move || {
        process::setsid()?;
        set_thread_groups(&groups)?;
        set_thread_gid(gid)?;
        Ok(set_thread_uid(uid)?)
    };
    // SAFETY: the hook only makes system calls.
    unsafe { command.pre_exec(hook) };
}

pub fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and that is masked out.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// Sets `MOUNT_ATTR_*` flags on a mount and on all those below it.
pub fn set_mount_attributes(tree: BorrowedFd, attributes: u64) -> io::Result<()> {
    // SAFETY: zeroes are a valid `mount_attr`, and the call only reads it and the path.
    let outcome = unsafe {
        let mut request: libc::mount_attr = mem::zeroed();
        request.attr_set = attributes;
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
            &request,
            size_of_val(&request),
        )
    };
    check_outcome(outcome)
}

/// Whether this process ignores `signal`, as it does if `nohup` or a shell started it so.
pub fn is_signal_ignored(signal: c_int) -> bool {
    // SAFETY: zeroes are a valid `sigaction`, and without a new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// The dynamic loader and this process's shared libraries, by the paths under which they were found.
pub fn loaded_libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn add_library(
        info: *mut libc::dl_phdr_info,
        _: usize,
        list: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, whose name is a C string.
        let name = unsafe { CStr::from_ptr((*info).dlpi_name) };
        // SAFETY: the loader passes on the pointer to the list below.
        let list = unsafe { &mut *list.cast::<Vec<PathBuf>>() };
        list.push(OsStr::from_bytes(name.to_bytes()).into());
        0
    }
    let mut list = Vec::<PathBuf>::new();
    // SAFETY: `add_library` runs only during this call, while the list lives.
    unsafe { libc::dl_iterate_phdr(Some(add_library), (&raw mut list).cast()) };
    // The program itself and the vDSO have no path.
    list.retain(|path| path.is_absolute());
    list
}

pub fn timestamp_counter() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

pub fn bring_up_loopback() -> io::Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: zeroes are a valid `ifreq`, and the request only reads it.
    let outcome = unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    };
    check_outcome(outcome.into())
}

/// For a call that returns 0 on success, and otherwise sets `errno`.
fn check_outcome(outcome: c_long) -> io::Result<()> {
    match outcome {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
