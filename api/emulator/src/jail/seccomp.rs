//! Refuses the system calls that reach past QEMU's files: sockets, other processes and keyrings.
//!
//! QEMU's own filter allows these, and a host may have neither namespaces nor Landlock. It is a
//! deny-list because what QEMU and its libraries call differs between releases.

use std::collections::BTreeMap;
use std::{env, process};

use libc::c_long;
use seccompiler::SeccompCmpOp::{Eq, Ne};
use seccompiler::{
    BpfProgram, Result, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, apply_filter,
};

const DENIED: &[c_long] = &[
    libc::SYS_socket,
    libc::SYS_socketpair,
    libc::SYS_connect,
    libc::SYS_bind,
    // seccomp doesn't see io_uring's operations.
    libc::SYS_io_uring_setup,
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_open,
    libc::SYS_pidfd_getfd,
    libc::SYS_pidfd_send_signal,
    libc::SYS_tkill,
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_keyctl,
    libc::SYS_unshare,
    libc::SYS_setns,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
];
/// Calls that send a signal to the process in their first argument.
const SIGNAL_CALLS: [c_long; 4] = [
    libc::SYS_kill,
    libc::SYS_tgkill,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
];
// Like `F_SETOWN`, these choose the process that gets a descriptor's signals. libc lacks them.
const F_SETOWN_EX: u64 = 15;
const FIOSETOWN: u64 = 0x8901;
const SIOCSPGRP: u64 = 0x8902;

/// Also sets "no new privileges".
pub fn install() -> Result<()> {
    let mut rules = BTreeMap::from_iter(DENIED.iter().map(|&call| (call, Vec::new())));
    for call in SIGNAL_CALLS {
        rules.insert(call, match_argument(0, Ne, &[process::id().into()])?);
    }
    rules.insert(libc::SYS_prlimit64, match_argument(0, Ne, &[0])?);
    let set_owner = [libc::F_SETOWN as u64, F_SETOWN_EX];
    rules.insert(libc::SYS_fcntl, match_argument(1, Eq, &set_owner)?);
    rules.insert(
        libc::SYS_ioctl,
        match_argument(1, Eq, &[FIOSETOWN, SIOCSPGRP])?,
    );
    // Without its parent-death signal, QEMU could outlive the outer process.
    let death_signal = [libc::PR_SET_PDEATHSIG as u64];
    rules.insert(libc::SYS_prctl, match_argument(0, Eq, &death_signal)?);

    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let architecture = env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, architecture)?;
    apply_filter(&BpfProgram::try_from(filter)?)
}

/// Matches if the comparison of that argument holds for any of the values.
fn match_argument(
    argument: u8,
    operator: SeccompCmpOp,
    values: &[u64],
) -> Result<Vec<SeccompRule>> {
    values
        .iter()
        .map(|&value| {
            let condition =
                SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator.clone(), value)?;
            Ok(SeccompRule::new(vec![condition])?)
        })
        .collect()
}
