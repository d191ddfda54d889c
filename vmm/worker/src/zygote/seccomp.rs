//! The system calls that the zygote and its workers may make. Any other kills the process.
//!
//! The kernel compiles a filter at each install, so workers inherit the long filter from the
//! zygote. Each of their threads adds only a short filter, which the zygote has assembled.

use libc::*;
use seccompiler::SeccompAction::{Allow, Errno, KillProcess};
use seccompiler::SeccompCmpOp::{MaskedEq, Ne};
use seccompiler::{BpfProgram, Result, apply_filter};
use spacelet_machine::arch::ioctls;
use spacelet_machine::memory::PageMap;
use spacelet_machine::vm::ThreadRole;

use crate::filter::{compile, first_two_equal, one_of, rule};

#[rustfmt::skip]
const UNCONDITIONAL_CALLS: &[c_long] = &[
    // Descriptors that are open already
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev,
    SYS_lseek, SYS_ftruncate, SYS_fstat, SYS_statx, SYS_close,
    SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg, SYS_shutdown,
    // Waiting
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_eventfd2, SYS_futex,
    SYS_sched_yield, SYS_restart_syscall, SYS_rt_sigtimedwait,
    // Memory
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise,
    // Threads and processes
    SYS_clone3, SYS_set_robust_list, SYS_rseq, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_getpid,
    SYS_gettid, SYS_tgkill, SYS_pidfd_open, SYS_exit, SYS_exit_group,
    SYS_clock_gettime, SYS_getrandom,
];

/// What each thread that serves a guest needs: locks, the allocator, eventfds, and a last report.
#[rustfmt::skip]
const COMMON_CALLS: &[c_long] = &[
    SYS_futex, SYS_sched_yield, SYS_restart_syscall, SYS_clock_gettime, SYS_brk, SYS_mmap,
    SYS_munmap, SYS_mremap, SYS_madvise, SYS_read, SYS_write, SYS_sendmsg, SYS_close,
    SYS_exit_group,
];
const STREAM_CALLS: &[c_long] = &[SYS_recvmsg, SYS_shutdown, SYS_socketpair, SYS_epoll_ctl];
const POLL_CALLS: &[c_long] = &[SYS_epoll_wait, SYS_epoll_pwait];
/// Stands for a worker's own PID until the fork. No process can have this value.
const PID_PLACEHOLDER: u32 = 0x7fff_fffe;

/// The filters that a worker's threads add to the zygote's.
pub(super) struct Filters {
    /// Only if the zygote needs `clone3` itself. Otherwise the zygote has installed this filter.
    no_clone3: Option<BpfProgram>,
    main_thread: BpfProgram,
    vcpu: BpfProgram,
    vsock: BpfProgram,
    disks: BpfProgram,
}

impl Filters {
    /// Confines a new worker, before it starts a thread.
    pub(super) fn confine_new_worker(&self) -> Result<()> {
        self.no_clone3
            .iter()
            .try_for_each(|program| apply_filter(program))
    }

    /// Forbids a worker's main thread the calls that create a VM, and those that reach other
    /// workers. The vCPU threads must exist already.
    pub(super) fn confine_main_thread(&self) -> Result<()> {
        let mut program = self.main_thread.clone();
        for instruction in &mut program {
            if instruction.k == PID_PLACEHOLDER {
                instruction.k = std::process::id();
            }
        }
        apply_filter(&program)
    }

    pub(super) fn confine_thread(&self, role: ThreadRole) -> Result<()> {
        apply_filter(match role {
            ThreadRole::Vcpu => &self.vcpu,
            ThreadRole::Vsock => &self.vsock,
            ThreadRole::Disks => &self.disks,
        })
    }
}

/// Confines the zygote, and so each worker from its first instruction.
pub(super) fn confine_zygote(forks_into_cgroups: bool) -> Result<Filters> {
    use ioctls::{PRE_FAULT_MEMORY, RUN, SIGNAL_MSI};
    let mut filters = Filters {
        // A filter can't read clone3's flags. When clone3 seems to be missing, libc falls back to clone.
        no_clone3: Some(compile(
            vec![(SYS_clone3, vec![])],
            Errno(ENOSYS as u32),
            Allow,
        )?),
        main_thread: main_thread_filter()?,
        // The guest's vsock packets are served on its vCPUs' threads.
        vcpu: role_filter(
            &[STREAM_CALLS, &[SYS_rt_sigtimedwait]],
            &[RUN, SIGNAL_MSI, PRE_FAULT_MEMORY],
        ),
        vsock: role_filter(&[STREAM_CALLS, POLL_CALLS], &[SIGNAL_MSI]),
        disks: role_filter(&[POLL_CALLS, &[SYS_preadv, SYS_pwritev]], &[SIGNAL_MSI]),
    };
    if let Some(program) = filters.no_clone3.take_if(|_| !forks_into_cgroups) {
        apply_filter(&program)?;
    }
    apply_filter(&zygote_filter()?).map(|()| filters)
}

/// Assembles a filter by hand. An install takes time for each instruction, and seccompiler emits
/// five for a call where one will do.
/// The zygote's filter, which applies too, checks the architecture and the other arguments.
fn role_filter(calls: &[&[c_long]], requests: &[u64]) -> BpfProgram {
    const NUMBER: u32 = 0;
    const SECOND_ARGUMENT: u32 = 24;
    let instruction = |code: u32, k, jt, jf| seccompiler::sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    };
    let load = |offset| instruction(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let compare =
        |value, if_equal, if_not| instruction(BPF_JMP | BPF_JEQ | BPF_K, value, if_equal, if_not);
    let calls = Vec::from_iter(calls.iter().copied().flatten().chain(COMMON_CALLS));
    // A jump counts the instructions that it skips. The last allows, and the one before it kills.
    let last = calls.len() + requests.len() + 4;
    let to_last = |program: &BpfProgram| (last - program.len() - 1) as u8;
    let mut program = vec![load(NUMBER)];
    for &call in calls {
        program.push(compare(call as u32, to_last(&program), 0));
    }
    program.push(compare(SYS_ioctl as u32, 0, to_last(&program) - 1));
    program.push(load(SECOND_ARGUMENT));
    for &request in requests {
        program.push(compare(request as u32, to_last(&program), 0));
    }
    let verdicts = [SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW];
    program.extend(verdicts.map(|verdict| instruction(BPF_RET | BPF_K, verdict, 0, 0)));
    program
}

fn zygote_filter() -> Result<BpfProgram> {
    const NAMESPACES: c_int = CLONE_NEWUSER
        | CLONE_NEWNS
        | CLONE_NEWPID
        | CLONE_NEWNET
        | CLONE_NEWIPC
        | CLONE_NEWUTS
        | CLONE_NEWCGROUP;
    let not_executable =
        || Ok::<_, seccompiler::Error>(vec![rule(2, MaskedEq(PROT_EXEC as u64), 0)?]);
    let requests = ioctls::OPERATE_VM.into_iter().chain(ioctls::CREATE_VM);
    let options = [
        PR_SET_NAME,
        PR_SET_DUMPABLE,
        PR_SET_PDEATHSIG,
        PR_SET_NO_NEW_PRIVS,
    ];
    let mut allowed = vec![
        (SYS_ioctl, one_of(1, requests.chain([PageMap::SCAN_IOCTL]))?),
        (SYS_mmap, not_executable()?),
        (SYS_mprotect, not_executable()?),
        (SYS_clone, vec![rule(0, MaskedEq(NAMESPACES as u64), 0)?]),
        // A datagram socket could send to any address.
        (
            SYS_socketpair,
            first_two_equal([AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC])?,
        ),
        (
            SYS_seccomp,
            first_two_equal([SECCOMP_SET_MODE_FILTER as c_int, 0])?,
        ),
        (SYS_fcntl, one_of(1, [F_GETFD as u64])?),
        (SYS_prctl, one_of(0, options.map(|option| option as u64))?),
    ];
    allowed.extend(UNCONDITIONAL_CALLS.iter().map(|&call| (call, vec![])));
    compile(allowed, Allow, KillProcess)
}

fn main_thread_filter() -> Result<BpfProgram> {
    let denied = vec![
        (
            SYS_ioctl,
            one_of(1, ioctls::CREATE_VM.into_iter().chain([ioctls::RUN]))?,
        ),
        (SYS_clone, vec![rule(0, MaskedEq(CLONE_THREAD as u64), 0)?]),
        (SYS_tgkill, vec![rule(0, Ne, PID_PLACEHOLDER.into())?]),
        (SYS_prctl, one_of(0, [PR_SET_PDEATHSIG as u64])?),
        (SYS_pidfd_open, vec![]),
    ];
    compile(denied, KillProcess, Allow)
}
