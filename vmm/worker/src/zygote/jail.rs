//! The jail that the zygote enters once, and its workers inherit. It needs no privilege.

use std::io;

use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount,
};
use rustix::process::{Resource, WaitOptions, chdir, pivot_root, waitpid};
use rustix::thread::UnshareFlags;

use crate::confine::{drop_privileges, landlock, set_limit};
use crate::ipc::MessageSocket;
use crate::sys;

/// Enters all of the jail but seccomp, and names each layer that this host refuses.
///
/// A new PID namespace takes a fork, so this may return in a child of the calling process.
pub(super) fn enter(supervisor: &MessageSocket, max_file_size: u64) -> io::Result<Vec<String>> {
    let mut refused = Vec::new();
    let mut attempt = |layer: &str, result: io::Result<()>| {
        if let Err(error) = &result {
            refused.push(format!("{layer}: {error}"));
        }
        result.is_ok()
    };
    if attempt("user namespace", sys::unshare(UnshareFlags::NEWUSER)) {
        let others = UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
        attempt("network and IPC namespaces", sys::unshare(others));
        attempt("empty root", empty_root());
        if attempt("PID namespace", sys::unshare(UnshareFlags::NEWPID)) {
            become_pid_1(supervisor)?;
        }
    }
    attempt("Landlock", landlock(None));
    set_limit(Resource::Fsize, max_file_size)?;
    drop_privileges()?;
    Ok(refused)
}

fn empty_root() -> io::Result<()> {
    sys::unshare(UnshareFlags::NEWNS)?;
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    // Any folder would do, and this one exists, since the zygote was started through it.
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("empty", "/proc", "tmpfs", flags, None)?;
    chdir("/proc")?;
    pivot_root(".", ".")?;
    Ok(unmount(".", UnmountFlags::DETACH)?)
}

/// When a namespace's first process ends, the kernel kills the rest: workers can't outlive it.
fn become_pid_1(supervisor: &MessageSocket) -> io::Result<()> {
    let Some(zygote) = sys::fork()? else {
        return Ok(());
    };
    // The supervisor waits for this process, which therefore stays, but closes the socket.
    sys::close_borrowed(&supervisor.0);
    let _ = drop_privileges();
    let _ = rustix::io::retry_on_intr(|| waitpid(Some(zygote), WaitOptions::empty()));
    sys::exit()
}
