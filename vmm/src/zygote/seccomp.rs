//! The system calls that the zygote and its workers may make. Any other kills the process.
//!
//! The kernel compiles a filter at each install, so workers inherit the long one from the zygote
//! and add only a short one.

use libc::*;
use seccompiler::SeccompAction::{Allow, Errno, KillProcess};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, apply_filter,
};

use crate::vm::page_map;
use crate::x86::ioctls;

type Result<T> = seccompiler::Result<T>;
type Rules = Vec<(c_long, Vec<SeccompRule>)>;

#[rustfmt::skip]
const UNCONDITIONAL: &[c_long] = &[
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
    SYS_gettid, SYS_tgkill, SYS_pidfd_open, SYS_seccomp, SYS_exit, SYS_exit_group,
    SYS_clock_gettime, SYS_getrandom,
];

/// Confines the zygote, and so each worker from its first instruction.
pub(super) fn confine_zygote() -> Result<()> {
    const NAMESPACES: c_int = CLONE_NEWUSER
        | CLONE_NEWNS
        | CLONE_NEWPID
        | CLONE_NEWNET
        | CLONE_NEWIPC
        | CLONE_NEWUTS
        | CLONE_NEWCGROUP;
    // A filter can't read clone3's flags. When it is missing, libc falls back to clone.
    install(vec![(SYS_clone3, vec![])], Errno(ENOSYS as u32), Allow)?;

    let not_executable =
        || Ok::<_, seccompiler::Error>(vec![when(2, MaskedEq(PROT_EXEC as u64), 0)?]);
    let requests = ioctls::OPERATING.into_iter().chain(ioctls::CREATING);
    let options = [
        PR_SET_NAME,
        PR_SET_DUMPABLE,
        PR_SET_PDEATHSIG,
        PR_SET_NO_NEW_PRIVS,
    ];
    let mut allowed = vec![
        (SYS_ioctl, one_of(1, requests.chain([page_map::SCAN]))?),
        (SYS_mmap, not_executable()?),
        (SYS_mprotect, not_executable()?),
        (SYS_clone, vec![when(0, MaskedEq(NAMESPACES as u64), 0)?]),
        (SYS_socketpair, one_of(0, [AF_UNIX as u64])?),
        (SYS_fcntl, one_of(1, [F_GETFD as u64])?),
        (SYS_prctl, one_of(0, options.map(|option| option as u64))?),
    ];
    allowed.extend(UNCONDITIONAL.iter().map(|&call| (call, vec![])));
    install(allowed, Allow, KillProcess)
}

/// Takes from a worker what it needed only to make its VM, and its reach to other workers.
pub(super) fn confine_worker() -> Result<()> {
    let denied = vec![
        (SYS_ioctl, one_of(1, ioctls::CREATING)?),
        (SYS_clone, vec![when(0, MaskedEq(CLONE_THREAD as u64), 0)?]),
        (SYS_tgkill, vec![when(0, Ne, std::process::id().into())?]),
        (SYS_prctl, one_of(0, [PR_SET_PDEATHSIG as u64])?),
        (SYS_pidfd_open, vec![]),
        (SYS_seccomp, vec![]),
    ];
    install(denied, KillProcess, Allow)
}

fn when(argument: u8, operator: SeccompCmpOp, value: u64) -> Result<SeccompRule> {
    let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value)?;
    Ok(SeccompRule::new(vec![condition])?)
}

fn one_of(argument: u8, values: impl IntoIterator<Item = u64>) -> Result<Vec<SeccompRule>> {
    values
        .into_iter()
        .map(|value| when(argument, Eq, value))
        .collect()
}

fn install(rules: Rules, on_match: SeccompAction, otherwise: SeccompAction) -> Result<()> {
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(
        rules.into_iter().collect(),
        otherwise,
        on_match,
        architecture,
    )?;
    apply_filter(&BpfProgram::try_from(filter)?)
}
