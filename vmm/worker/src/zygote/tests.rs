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
use spacelet_machine::vm::ThreadRole;
use tempfile::TempDir;

use super::{jail, seccomp};
use crate::ipc::MessageSocket;
use crate::sys;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Confinement {
    None,
    AllButSeccomp,
    /// Every layer, with the filter of a thread of this role, or else of the main thread.
    All(Option<ThreadRole>),
}

#[derive(Debug, PartialEq)]
enum Outcome {
    Done,
    Failed,
    Killed,
}
use Outcome::{Done, Failed, Killed};

/// Held by each test that forks, so that no fork copies another test's descriptors.
static FORK_LOCK: Mutex<()> = Mutex::new(());

const THREADS: [Option<ThreadRole>; 4] = [
    None,
    Some(ThreadRole::Vcpu),
    Some(ThreadRole::Vsock),
    Some(ThreadRole::Disks),
];

/// Runs `work` in a new process. It has one thread, as entering a namespace requires.
fn spawn(work: impl FnOnce() -> bool) -> Pid {
    sys::fork().unwrap().unwrap_or_else(|| {
        let worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(worked.map_or(2, |done| (!done).into())) }
    })
}

/// Runs `attempt` in a worker, and passes it the PID of a sibling worker.
fn run_confined(confinement: Confinement, attempt: &dyn Fn(i32) -> bool) -> Outcome {
    let _guard = lock(&FORK_LOCK);
    let (mut results, mut report) = io::pipe().unwrap();
    let zygote = spawn(move || {
        if confinement != Confinement::None {
            let unused = MessageSocket(File::open("/dev/null").unwrap().into());
            assert_eq!(jail::enter(&unused, 1 << 20).unwrap(), [""; 0]);
            std::mem::forget(unused);
        }
        let (mut wait, release) = UnixStream::pair().unwrap();
        let sibling = spawn(|| wait.read(&mut [0]).is_ok());
        // The zygote's own filter would forbid this process to wait, so the worker installs it.
        let worker = spawn(|| {
            if let Confinement::All(role) = confinement {
                let filters = seccomp::confine_zygote(role.is_none()).unwrap();
                filters.confine_new_worker().unwrap();
                match role {
                    Some(role) => filters.confine_thread(role).unwrap(),
                    None => filters.confine_main_thread().unwrap(),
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

/// Asserts that `attempt` works with no jail, and kills each kind of thread in the full jail.
/// `without_seccomp` is the outcome under the jail's other layers alone.
#[track_caller]
fn assert_blocked(without_seccomp: Outcome, attempt: impl Fn(i32) -> bool) {
    assert_eq!(run_confined(Confinement::None, &attempt), Done);
    assert_eq!(
        run_confined(Confinement::AllButSeccomp, &attempt),
        without_seccomp
    );
    for thread in THREADS {
        assert_eq!(
            run_confined(Confinement::All(thread), &attempt),
            Killed,
            "{thread:?}"
        );
    }
}

fn call(number: libc::c_long, [first, second, third]: [i64; 3]) -> bool {
    // SAFETY: the tests pass no pointer but to what outlives the call.
    unsafe { libc::syscall(number, first, second, third, 0, 0, 0) >= 0 }
}

#[test]
fn no_file_opens() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("secret"), "x").unwrap();
    assert_blocked(Failed, |_| File::open(folder.path().join("secret")).is_ok());
    assert_blocked(Failed, |_| File::create(folder.path().join("new")).is_ok());
}

#[test]
fn nothing_connects() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    assert_blocked(Failed, |_| TcpStream::connect(address).is_ok());

    let folder = TempDir::new().unwrap();
    let paths = ["stream", "datagram"].map(|name| folder.path().join(name));
    let _servers = (
        UnixListener::bind(&paths[0]).unwrap(),
        UnixDatagram::bind(&paths[1]).unwrap(),
    );
    assert_blocked(Failed, |_| UnixStream::connect(&paths[0]).is_ok());
    assert_blocked(Failed, |_| {
        UnixDatagram::pair()
            .and_then(|(socket, _)| socket.send_to(b"x", &paths[1]))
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
    assert_blocked(Failed, |_| call(libc::SYS_execve, pointers));
    assert_blocked(Done, |_| sys::fork().is_ok());

    // No filter can read clone3's flags, so a worker gives it up even if its zygote needs it.
    let is_missing = |_| {
        !call(libc::SYS_clone3, [0; 3])
            && io::Error::last_os_error().raw_os_error() == Some(libc::ENOSYS)
    };
    assert_eq!(run_confined(Confinement::All(None), &is_missing), Done);

    let page = vm_memory::MmapRegion::<()>::new(4096).unwrap();
    let executable = [page.as_ptr() as i64, 4096, libc::PROT_EXEC.into()];
    assert_blocked(Done, |_| call(libc::SYS_mprotect, executable));
}

#[test]
fn no_other_process_is_signalled_traced_or_read() {
    let signal = libc::SIGCONT.into();
    let outside = std::process::id().into();
    assert_blocked(Failed, |_| call(libc::SYS_kill, [outside, signal, 0]));
    assert_blocked(Done, |sibling| {
        call(libc::SYS_kill, [sibling.into(), signal, 0])
    });
    assert_blocked(Done, |sibling| {
        call(libc::SYS_tgkill, [sibling.into(), sibling.into(), signal])
    });
    assert_blocked(Done, |sibling| {
        call(libc::SYS_pidfd_open, [sibling.into(), 0, 0])
    });

    // Whether these work with no jail depends on the host's Yama.
    let trace = |pid: i32| call(libc::SYS_ptrace, [libc::PTRACE_SEIZE.into(), pid.into(), 0]);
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
        assert_eq!(run_confined(Confinement::AllButSeccomp, attempt), Failed);
        let outcomes = THREADS.map(|thread| run_confined(Confinement::All(thread), attempt));
        assert_eq!(outcomes, [const { Killed }; 4]);
    }
}

#[test]
fn each_thread_has_only_its_own_calls_and_ioctls() {
    let pair = UnixStream::pair().unwrap();
    let socket = i64::from(pair.0.as_raw_fd());
    let mut count = 0i32;
    let count = (&raw mut count) as i64;
    assert_blocked(Done, |_| {
        call(libc::SYS_ioctl, [socket, libc::FIONREAD as i64, count])
    });

    // With an invalid descriptor, a call that the filter lets through only fails.
    let allowed_threads = |number, second: u64| {
        let attempt = |_| call(number, [-1, second as i64, 0]);
        THREADS.map(|thread| run_confined(Confinement::All(thread), &attempt) == Failed)
    };
    for request in ioctls::CREATE_VM {
        assert_eq!(allowed_threads(libc::SYS_ioctl, request), [false; 4]);
    }
    assert_eq!(
        allowed_threads(libc::SYS_ioctl, ioctls::SIGNAL_MSI),
        [true; 4]
    );
    assert_eq!(
        allowed_threads(libc::SYS_ioctl, ioctls::RUN),
        [false, true, false, false]
    );
    assert_eq!(
        allowed_threads(libc::SYS_ioctl, ioctls::OPERATE_VM[28]),
        [true, false, false, false]
    );
    assert_eq!(
        allowed_threads(libc::SYS_pwritev, 0),
        [true, false, false, true]
    );
    assert_eq!(
        allowed_threads(libc::SYS_shutdown, 0),
        [true, true, true, false]
    );
}
