//! Starting a process as the user, and ending it with all its descendants.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::fchown;
use rustix::io::{ioctl_fionbio, retry_on_intr};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use spacelet_guest_init::Ending;

use crate::cgroup::{Cgroup, Cgroups};
use crate::error::{Context, Result};
use crate::sys::{self, ChildSetup};
use crate::user::User;

pub struct Launcher {
    pub user: User,
    pub cgroups: Cgroups,
}

impl Launcher {
    /// Starts `command` in a session and a cgroup of its own, with pipes as its standard streams.
    pub fn spawn(&self, mut command: Command, inherited: Option<OwnedFd>) -> Result<Process> {
        self.try_spawn(&mut command, inherited)
            .context(format_args!("start {}", command.get_program().display()))
    }

    fn try_spawn(&self, command: &mut Command, inherited: Option<OwnedFd>) -> io::Result<Process> {
        let (child_stdin, stdin) = self.pipe()?;
        let (stdout, child_stdout) = self.pipe()?;
        let (stderr, child_stderr) = self.pipe()?;
        for ours in [&stdin, &stdout, &stderr] {
            ioctl_fionbio(ours, true)?;
        }
        let cgroup = self.cgroups.create()?;
        let setup = ChildSetup {
            cgroup: cgroup.entrance()?,
            inherited,
            uid: self.user.uid,
            gid: self.user.gid,
        };
        setup.attach(
            command
                .stdin(child_stdin)
                .stdout(child_stdout)
                .stderr(child_stderr),
        );
        let tree = Tree {
            main: command.spawn()?,
            cgroup,
        };
        let ended = pidfd_open(tree.pid(), PidfdFlags::empty())?;
        Ok(Process {
            tree,
            ended,
            farewell: None,
            stdin: Some(stdin),
            outputs: [Some(stdout), Some(stderr)],
        })
    }

    /// The user owns it, or opening `/dev/stdout` would be refused.
    fn pipe(&self) -> io::Result<(OwnedFd, OwnedFd)> {
        let ends = pipe_with(PipeFlags::CLOEXEC)?;
        fchown(&ends.0, Some(self.user.uid), Some(self.user.gid))?;
        Ok(ends)
    }
}

/// A running program. Our ends of its pipes never block, and are `None` once closed.
pub struct Process {
    pub tree: Tree,
    /// Readable once the main process has ended.
    pub ended: OwnedFd,
    /// Readable once a warm runner's program has succeeded, and waits to be killed.
    pub farewell: Option<OwnedFd>,
    pub stdin: Option<OwnedFd>,
    /// Standard output, then standard error.
    pub outputs: [Option<OwnedFd>; 2],
}

/// A main process and its descendants, none of which outlives this value.
pub struct Tree {
    main: Child,
    pub cgroup: Cgroup,
}

impl Tree {
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.main)
    }

    pub fn signal(&self, signal: i32) {
        // Like a terminal, this has nobody to tell of a failure.
        let _ = sys::signal_group(self.pid(), signal);
    }

    pub fn kill(&mut self) {
        self.cgroup.kill();
        // With sudo it may have left the cgroup.
        let _ = self.main.kill();
    }

    /// Waits for the main process, then kills what it left behind.
    pub fn finish(&mut self) -> io::Result<Ending> {
        let status = self.main.wait()?;
        self.cgroup.clear();
        Ok(match status.signal() {
            Some(signal) => Ending::Signal(signal as u8),
            None => Ending::Code(status.code().unwrap_or(-1) as u8),
        })
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let _ = self.main.kill();
        let _ = self.finish();
    }
}

/// Whether `fd` became ready before the deadline.
pub fn wait_for(fd: impl AsFd, events: PollFlags, deadline: Instant) -> bool {
    let ready = retry_on_intr(|| {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
        poll(&mut [PollFd::new(&fd, events)], left.ok().as_ref())
    });
    ready == Ok(1)
}
