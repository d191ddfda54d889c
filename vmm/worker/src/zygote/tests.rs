//! Tries from inside the jail what a guest that has taken over its worker would.
#![expect(
    unsafe_code,
    reason = "a jailed process makes the raw calls that an attacker would"
)]

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::ptr::null;
use std::sync::Mutex;

use rustix::process::{Pid, WaitOptions, waitpid};
use spacelet_error::lock;
use spacelet_machine::arch::ioctls;
use spacelet_machine::vm::Role;
use tempfile::TempDir;

use super::{jail, seccomp, sys};
use crate::link::Link;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Layers {
    None,
    AllButSeccomp,
    /// As a worker's main thread has them, or else one with this role.
    All(Option<Role>),
}

#[derive(Debug, PartialEq)]
enum Outcome {
    Done,
    Failed,
    Killed,
}
use Outcome::{Done, Failed, Killed};

/// Held by each test that forks, so that no fork copies another test's descriptors.
static FORKING: Mutex<()> = Mutex::new(());

const THREADS: [Option<Role>; 4] = [None, Some(Role::Vcpu), Some(Role::Vsock), Some(Role::Disks)];

/// Runs `work` in a new process. It has one thread, which entering a namespace calls for.
fn spawn(work: impl FnOnce() -> bool) -> Pid {
    sys::fork().unwrap().unwrap_or_else(|| {
        let worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(worked.map_or(2, |done| (!done).into())) }
    })
}

/// Has a worker `attempt` something. It is told the number of its sibling.
fn try_within(layers: Layers, attempt: &dyn Fn(i32) -> bool) -> Outcome {
    let _alone = lock(&FORKING);
    let (mut results, mut report) = io::pipe().unwrap();
    let zygote = spawn(move || {
        if layers != Layers::None {
            let unused = Link(File::open("/dev/null").unwrap().into());
            assert_eq!(jail::enter(&unused, 1 << 20).unwrap(), [""; 0]);
            std::mem::forget(unused);
        }
        let (mut wait, release) = UnixStream::pair().unwrap();
        let sibling = spawn(|| wait.read(&mut [0]).is_ok());
        // The zygote's own filter would forbid this process to wait, so the worker takes that too.
        let worker = spawn(|| {
            if let Layers::All(role) = layers {
                let filters = seccomp::confine_zygote(role.is_none()).unwrap();
                filters.confine_newborn().unwrap();
                match role {
                    Some(role) => filters.confine(role).unwrap(),
                    None => filters.confine_control().unwrap(),
                }
            }
            attempt(sibling.as_raw_nonzero().get())
        });
        let (_, status) = waitpid(Some(worker), WaitOptions::empty())
            .unwrap()
            .unwrap();
        (&release).write_all(&[0]).unwrap();
        report.write_all(&status.as_raw().to_ne_bytes()).is_ok()
    });
    let mut status = [0; 4];
    results
        .read_exact(&mut status)
        .expect("this host must allow every layer of the jail");
    waitpid(Some(zygote), WaitOptions::empty()).unwrap();
    match i32::from_ne_bytes(status) {
        0 => Done,
        0x100 => Failed,
        status if libc::WTERMSIG(status) == libc::SIGSYS => Killed,
        status => panic!("the worker ended with {status:#x}"),
    }
}

/// It works with no jail, and kills each kind of thread. `without_seccomp` is what the rest does.
#[track_caller]
fn assert_stopped(without_seccomp: Outcome, attempt: impl Fn(i32) -> bool) {
    assert_eq!(try_within(Layers::None, &attempt), Done);
    assert_eq!(try_within(Layers::AllButSeccomp, &attempt), without_seccomp);
    for thread in THREADS {
        assert_eq!(
            try_within(Layers::All(thread), &attempt),
            Killed,
            "{thread:?}"
        );
    }
}

fn call(number: libc::c_long, [a, b, c]: [i64; 3]) -> bool {
    // SAFETY: the tests pass no pointer but to what outlives the call.
    unsafe { libc::syscall(number, a, b, c, 0, 0, 0) >= 0 }
}

#[test]
fn no_file_opens() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("secret"), "x").unwrap();
    assert_stopped(Failed, |_| File::open(folder.path().join("secret")).is_ok());
    assert_stopped(Failed, |_| File::create(folder.path().join("new")).is_ok());
}

#[test]
fn nothing_connects() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    assert_stopped(Failed, |_| TcpStream::connect(address).is_ok());

    let folder = TempDir::new().unwrap();
    let paths = ["stream", "datagram"].map(|name| folder.path().join(name));
    let _servers = (
        UnixListener::bind(&paths[0]).unwrap(),
        UnixDatagram::bind(&paths[1]).unwrap(),
    );
    assert_stopped(Failed, |_| UnixStream::connect(&paths[0]).is_ok());
    assert_stopped(Failed, |_| {
        UnixDatagram::pair()
            .and_then(|it| it.0.send_to(b"x", &paths[1]))
            .is_ok()
    });
}

#[test]
fn no_program_or_process_starts_and_no_code_is_made() {
    let folder = TempDir::new().unwrap();
    let program = folder.path().join("true");
    std::os::unix::fs::symlink("/bin/true", &program).unwrap();
    let program = CString::new(program.as_os_str().as_bytes()).unwrap();
    let arguments = [program.as_ptr(), null()];
    let pointers = [program.as_ptr() as i64, arguments.as_ptr() as i64, 0];
    assert_stopped(Failed, |_| call(libc::SYS_execve, pointers));
    assert_stopped(Done, |_| sys::fork().is_ok());

    // No filter can read its flags. A worker whose zygote needs it has to give it up.
    let is_missing = |_| {
        !call(libc::SYS_clone3, [0; 3])
            && io::Error::last_os_error().raw_os_error() == Some(libc::ENOSYS)
    };
    assert_eq!(try_within(Layers::All(None), &is_missing), Done);

    let page = vm_memory::MmapRegion::<()>::new(4096).unwrap();
    let executable = [page.as_ptr() as i64, 4096, libc::PROT_EXEC.into()];
    assert_stopped(Done, |_| call(libc::SYS_mprotect, executable));
}

#[test]
fn no_other_process_is_signalled_traced_or_read() {
    let signal = libc::SIGCONT.into();
    let outside = std::process::id().into();
    assert_stopped(Failed, |_| call(libc::SYS_kill, [outside, signal, 0]));
    assert_stopped(Done, |sibling| {
        call(libc::SYS_kill, [sibling.into(), signal, 0])
    });
    assert_stopped(Done, |sibling| {
        call(libc::SYS_tgkill, [sibling.into(), sibling.into(), signal])
    });
    assert_stopped(Done, |sibling| {
        call(libc::SYS_pidfd_open, [sibling.into(), 0, 0])
    });

    // Whether these work with no jail depends on the host's Yama.
    let trace = |it: i32| call(libc::SYS_ptrace, [libc::PTRACE_SEIZE.into(), it.into(), 0]);
    let read = |sibling| {
        let mut byte = 0u8;
        let span = libc::iovec {
            iov_base: (&raw mut byte).cast(),
            iov_len: 1,
        };
        // SAFETY: the one byte is ours to write.
        unsafe { libc::process_vm_readv(sibling, &span, 1, &span, 1, 0) == 1 }
    };
    for attempt in [&trace as &dyn Fn(i32) -> bool, &read] {
        assert_eq!(try_within(Layers::AllButSeccomp, attempt), Failed);
        let outcomes = THREADS.map(|thread| try_within(Layers::All(thread), attempt));
        assert_eq!(outcomes, [const { Killed }; 4]);
    }
}

#[test]
fn each_thread_has_only_its_own_calls_and_ioctls() {
    let pair = UnixStream::pair().unwrap();
    let (socket, mut count) = (i64::from(pair.0.as_raw_fd()), 0i32);
    let count = (&raw mut count) as i64;
    assert_stopped(Done, |_| {
        call(libc::SYS_ioctl, [socket, libc::FIONREAD as i64, count])
    });

    // On no descriptor, a call that the filter lets through only fails.
    let survivors = |number, second: u64| {
        let attempt = |_| call(number, [-1, second as i64, 0]);
        THREADS.map(|thread| try_within(Layers::All(thread), &attempt) == Failed)
    };
    for request in ioctls::CREATING {
        assert_eq!(survivors(libc::SYS_ioctl, request), [false; 4]);
    }
    assert_eq!(survivors(libc::SYS_ioctl, ioctls::SIGNAL_MSI), [true; 4]);
    assert_eq!(
        survivors(libc::SYS_ioctl, ioctls::RUN),
        [false, true, false, false]
    );
    assert_eq!(
        survivors(libc::SYS_ioctl, ioctls::OPERATING[28]),
        [true, false, false, false]
    );
    assert_eq!(survivors(libc::SYS_pwritev, 0), [true, false, false, true]);
    assert_eq!(survivors(libc::SYS_shutdown, 0), [true, true, true, false]);
}
