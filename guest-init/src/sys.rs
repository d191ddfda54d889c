//! The system calls for which neither std nor rustix has a safe form.
#![allow(
    unsafe_code,
    reason = "raw ioctls, vsock addresses, signals, mappings and `pre_exec`"
)]

use std::ffi::{c_int, c_ulong};
use std::io;
use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::null_mut;

use rustix::io::FdFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{Gid, Pid, Uid};

const RNDADDENTROPY: c_ulong = 0x4008_5203;
const RNDRESEEDCRNG: c_ulong = 0x5207;
const VSOCK_CONNECT_TIMEOUT: c_int = 6;

fn check_errno(result: c_int) -> io::Result<()> {
    if result == -1 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// # Safety
///
/// `request` must take a pointer to a `T`, and only read it.
unsafe fn ioctl<T>(fd: impl AsFd, request: c_ulong, argument: &T) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the caller vouches for the argument's type.
    check_errno(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request, argument as *const T) })
}

/// The signature of `connect` and `bind`.
type ConnectOrBind = unsafe extern "C" fn(c_int, *const libc::sockaddr, libc::socklen_t) -> c_int;

fn vsock(connect_or_bind: ConnectOrBind, cid: u32, port: u32) -> io::Result<OwnedFd> {
    let socket = socket_with(
        AddressFamily::VSOCK,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as _,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: cid,
        svm_zero: [0; 4],
    };
    // The default of 2 s is too short for a busy host.
    let timeout = libc::timeval {
        tv_sec: 60,
        tv_usec: 0,
    };
    let fd = socket.as_raw_fd();
    // SAFETY: each pointer and length describe the value that they were taken from.
    unsafe {
        check_errno(libc::setsockopt(
            fd,
            libc::AF_VSOCK,
            VSOCK_CONNECT_TIMEOUT,
            (&raw const timeout).cast(),
            size_of_val(&timeout) as _,
        ))?;
        check_errno(connect_or_bind(
            fd,
            (&raw const address).cast(),
            size_of_val(&address) as _,
        ))?;
    }
    Ok(socket)
}

pub fn connect_to_host(port: u32) -> io::Result<OwnedFd> {
    vsock(libc::connect, libc::VMADDR_CID_HOST, port)
}

/// A listening socket that doesn't block.
pub fn listen_to_host(port: u32, backlog: i32) -> io::Result<OwnedFd> {
    let socket = vsock(libc::bind, libc::VMADDR_CID_ANY, port)?;
    rustix::net::listen(&socket, backlog)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(socket)
}

/// Credits `entropy` to the kernel's pool, and reseeds all its generators, the vDSO's included.
pub fn reseed_kernel(random: impl AsFd, entropy: [u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        bits: c_int,
        length: c_int,
        bytes: [u8; 32],
    }
    let info = PoolInfo {
        bits: 256,
        length: 32,
        bytes: entropy,
    };
    // SAFETY: `PoolInfo` is a `rand_pool_info` with `length` bytes; the reseed takes no argument.
    unsafe {
        ioctl(&random, RNDADDENTROPY, &info)?;
        ioctl(&random, RNDRESEEDCRNG, &())
    }
}

/// Sends any signal, real-time ones included, to the group that `leader` leads.
pub fn signal_group(leader: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: `killpg` takes no pointers.
    check_errno(unsafe { libc::killpg(leader.as_raw_pid(), signal) })
}

/// Lets the calling thread run ahead of all ordinary threads.
pub fn become_real_time() -> io::Result<()> {
    let lowest = libc::sched_param { sched_priority: 1 };
    // SAFETY: the call only reads `lowest`.
    check_errno(unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &lowest) })
}

pub fn unshare_cgroup_namespace() -> io::Result<()> {
    // SAFETY: `unshare` takes no pointers, and this flag leaves the descriptors shared.
    check_errno(unsafe { libc::unshare(libc::CLONE_NEWCGROUP) })
}

fn signal_set(signals: &[c_int]) -> libc::sigset_t {
    // SAFETY: all zeros is the empty set, to which `sigaddset` adds in place.
    unsafe {
        let mut set = zeroed();
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

fn set_signal_mask(signals: &libc::sigset_t) -> io::Result<()> {
    // SAFETY: the set is valid, and the old one isn't asked for.
    check_errno(unsafe { libc::sigprocmask(libc::SIG_SETMASK, signals, null_mut()) })
}

/// Reaps orphans, which the kernel makes children of the main thread. It leaves the children of
/// other threads for those threads to wait for.
pub struct Reaper(libc::sigset_t);

impl Reaper {
    /// Call this before starting threads, which inherit the blocked signal.
    pub fn new() -> io::Result<Self> {
        let set = signal_set(&[libc::SIGCHLD]);
        set_signal_mask(&set)?;
        Ok(Self(set))
    }

    pub fn run(self) -> ! {
        let flags = libc::WNOHANG | libc::__WALL | libc::__WNOTHREAD;
        loop {
            // SAFETY: the set is valid, and both calls accept null for their results.
            unsafe {
                libc::sigwaitinfo(&self.0, null_mut());
                while libc::waitpid(-1, null_mut(), flags) > 0 {}
            }
        }
    }
}

/// What a child does between `fork` and `exec`.
pub struct ChildSetup {
    /// The `cgroup.procs` file of the cgroup to join.
    pub cgroup: OwnedFd,
    /// A descriptor that the program inherits.
    pub inherited: Option<OwnedFd>,
    /// Whether standard input is to be its controlling terminal.
    pub has_terminal: bool,
    pub uid: Uid,
    pub gid: Gid,
}

impl ChildSetup {
    pub fn apply_to(self, command: &mut Command) {
        // SAFETY: `run_in_child` makes only system calls; it neither allocates nor locks.
        unsafe { command.pre_exec(move || self.run_in_child()) };
    }

    fn run_in_child(&self) -> io::Result<()> {
        rustix::io::write(&self.cgroup, b"0")?;
        rustix::process::setsid()?;
        if self.has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        if let Some(fd) = &self.inherited {
            rustix::io::fcntl_setfd(fd, FdFlags::empty())?;
        }
        set_signal_mask(&signal_set(&[]))?;
        rustix::thread::set_thread_gid(self.gid)?;
        Ok(rustix::thread::set_thread_uid(self.uid)?)
    }
}
