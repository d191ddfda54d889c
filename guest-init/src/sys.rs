//! The system calls for which neither std nor rustix has a safe form.
#![allow(
    unsafe_code,
    reason = "raw ioctls, vsock addresses, signals, mappings and `pre_exec`"
)]

use std::ffi::{c_int, c_ulong, c_void};
use std::io;
use std::mem::zeroed;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::null_mut;

use rustix::io::FdFlags;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{Gid, Pid, Uid};

const RNDADDENTROPY: c_ulong = 0x4008_5203;
const RNDRESEEDCRNG: c_ulong = 0x5207;
const LOOPBACK_INDEX: c_int = 1;
const VSOCK_CONNECT_TIMEOUT: c_int = 6;

fn check(result: c_int) -> io::Result<()> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// # Safety
///
/// `request` must take a pointer to a `T`, and only read it.
unsafe fn ioctl<T>(fd: impl AsFd, request: c_ulong, argument: &T) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the caller vouches for the argument's type.
    check(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request, argument as *const T) })
}

fn socket(family: AddressFamily, kind: SocketType) -> io::Result<OwnedFd> {
    Ok(socket_with(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// The signature of `connect` and `bind`.
type Attach = unsafe extern "C" fn(c_int, *const libc::sockaddr, libc::socklen_t) -> c_int;

fn vsock(attach: Attach, cid: u32, port: u32) -> io::Result<OwnedFd> {
    let socket = socket(AddressFamily::VSOCK, SocketType::STREAM)?;
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as _,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: cid,
        svm_zero: [0; 4],
    };
    let length = size_of_val(&address) as _;
    // The default of 2 s is too short for a busy host.
    let patience = libc::timeval {
        tv_sec: 60,
        tv_usec: 0,
    };
    let (fd, patience_length) = (socket.as_raw_fd(), size_of_val(&patience) as _);
    // SAFETY: each pointer and length describe the value that they were taken from.
    unsafe {
        check(libc::setsockopt(
            fd,
            libc::AF_VSOCK,
            VSOCK_CONNECT_TIMEOUT,
            (&raw const patience).cast(),
            patience_length,
        ))?;
        check(attach(fd, (&raw const address).cast(), length))?;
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

/// Credits `entropy` to the kernel's pool and makes every generator, the vDSO's too, draw anew.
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

/// A `struct ifreq`.
#[repr(C)]
struct InterfaceRequest {
    name: [u8; 16],
    value: [u8; 24],
}

impl InterfaceRequest {
    fn new(name: &str, value: &[u8]) -> Self {
        let mut request = Self {
            name: [0; 16],
            value: [0; 24],
        };
        request.name[..name.len()].copy_from_slice(name.as_bytes());
        request.value[..value.len()].copy_from_slice(value);
        request
    }
}

/// Brings `lo` up, with `extra` as a second address.
pub fn start_loopback(extra: Ipv4Addr) -> io::Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM)?;
    let up = InterfaceRequest::new("lo", &(libc::IFF_UP as u16).to_ne_bytes());
    let family = (libc::AF_INET as u16).to_ne_bytes();
    let address = InterfaceRequest::new("lo:1", &[&family[..], &[0; 2], &extra.octets()].concat());
    // SAFETY: both requests read an `ifreq`.
    unsafe {
        ioctl(&socket, libc::SIOCSIFFLAGS, &up)?;
        ioctl(&socket, libc::SIOCSIFADDR, &address)
    }
}

pub fn add_loopback_ipv6(address: Ipv6Addr) -> io::Result<()> {
    #[repr(C)]
    struct Ipv6Request {
        address: [u8; 16],
        prefix_length: u32,
        interface: c_int,
    }
    let request = Ipv6Request {
        address: address.octets(),
        prefix_length: 128,
        interface: LOOPBACK_INDEX,
    };
    let socket = socket(AddressFamily::INET6, SocketType::DGRAM)?;
    // SAFETY: on an IPv6 socket this request reads an `in6_ifreq`, which `Ipv6Request` is.
    unsafe { ioctl(&socket, libc::SIOCSIFADDR, &request) }
}

/// Sends any signal, real-time ones included, to the group that `leader` leads.
pub fn signal_group(leader: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: `killpg` takes no pointers.
    check(unsafe { libc::killpg(leader.as_raw_pid(), signal) })
}

fn occupy(length: usize) -> io::Result<*mut c_void> {
    let (access, flags) = (
        ProtFlags::READ | ProtFlags::WRITE,
        MapFlags::PRIVATE | MapFlags::POPULATE,
    );
    // SAFETY: the kernel chooses a free place.
    Ok(unsafe { mmap_anonymous(null_mut(), length, access, flags) }?)
}

/// Takes `length` bytes of memory, which zeroes them, and gives them back.
pub fn occupy_briefly(length: usize) -> io::Result<()> {
    // SAFETY: the mapping is new, and nothing points into it.
    Ok(unsafe { munmap(occupy(length)?, length) }?)
}

/// Takes `length` bytes of memory for good, unless the kernel runs short.
pub fn occupy_until_needed(length: usize) -> io::Result<()> {
    let start = occupy(length)?;
    // SAFETY: the mapping is new, and nothing ever reads it.
    unsafe {
        // Or starting a process would copy its page tables.
        madvise(start, length, Advice::LinuxDontFork)?;
        Ok(madvise(start, length, Advice::LinuxFree)?)
    }
}

/// Waits until the serial port has sent what was written to it.
pub fn drain_console() {
    // SAFETY: `tcdrain` takes no pointers.
    unsafe { libc::tcdrain(libc::STDERR_FILENO) };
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

fn block_only(signals: &libc::sigset_t) -> io::Result<()> {
    // SAFETY: the set is valid, and the old one isn't asked for.
    check(unsafe { libc::sigprocmask(libc::SIG_SETMASK, signals, null_mut()) })
}

/// Reaps orphans, which the kernel hands to the main thread, and no other thread's children.
pub struct Reaper(libc::sigset_t);

impl Reaper {
    /// Call this before starting threads, which inherit the blocked signal.
    pub fn new() -> io::Result<Self> {
        let set = signal_set(&[libc::SIGCHLD]);
        block_only(&set)?;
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
    pub fn attach(self, command: &mut Command) {
        // SAFETY: `enter` makes only system calls; it neither allocates nor locks.
        unsafe { command.pre_exec(move || self.enter()) };
    }

    fn enter(&self) -> io::Result<()> {
        rustix::io::write(&self.cgroup, b"0")?;
        rustix::process::setsid()?;
        if self.has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        if let Some(fd) = &self.inherited {
            rustix::io::fcntl_setfd(fd, FdFlags::empty())?;
        }
        block_only(&signal_set(&[]))?;
        rustix::thread::set_thread_gid(self.gid)?;
        Ok(rustix::thread::set_thread_uid(self.uid)?)
    }
}
