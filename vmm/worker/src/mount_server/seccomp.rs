//! The system calls that a mount's server may make. Any other kills the process.

use libc::*;
use seccompiler::SeccompAction::{Allow, KillProcess};
use seccompiler::SeccompCmpOp::MaskedEq;
use seccompiler::{Result, apply_filter};

use crate::filter::{compile, one_of, rule};

#[rustfmt::skip]
const UNCONDITIONAL_CALLS: &[c_long] = &[
    // The stream and the supervisor's socket
    SYS_read, SYS_write, SYS_writev, SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg, SYS_ppoll,
    // Files
    SYS_openat2, SYS_close, SYS_statx, SYS_fstatfs, SYS_getdents64, SYS_lseek, SYS_readlinkat,
    SYS_pread64, SYS_pwritev2, SYS_ftruncate, SYS_fallocate, SYS_fsync, SYS_flock,
    // Entries and attributes
    SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_linkat, SYS_unlinkat, SYS_renameat2, SYS_fchmod,
    SYS_fchmodat, SYS_utimensat,
    SYS_inotify_init1, SYS_inotify_add_watch, SYS_inotify_rm_watch,
    // The runtime
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_futex, SYS_getrandom, SYS_clock_gettime,
    SYS_clock_nanosleep, SYS_restart_syscall, SYS_exit_group,
];

pub(super) fn confine() -> Result<()> {
    let commands = [F_OFD_SETLK, F_OFD_GETLK, F_DUPFD_CLOEXEC];
    let mut allowed = vec![
        (SYS_mmap, vec![rule(2, MaskedEq(PROT_EXEC as u64), 0)?]),
        (
            SYS_fcntl,
            one_of(1, commands.map(|command| command as u64))?,
        ),
    ];
    allowed.extend(UNCONDITIONAL_CALLS.iter().map(|&call| (call, vec![])));
    apply_filter(&compile(allowed, Allow, KillProcess)?)
}
