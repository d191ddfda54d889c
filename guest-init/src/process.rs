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
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, kill_process, pidfd_open, waitpid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use spacelet_protocol::Ending;
use spacelet_protocol::service::Size;

use crate::cgroup::{Cgroup, Cgroups};
use crate::error::{Context, Result};
use crate::profile;
use crate::sys::{self, ChildSetup};
use crate::user::User;

pub struct Launcher {
    pub cgroups: Cgroups,
}

impl Launcher {
    /// Starts `command` in a session and a cgroup of its own, with pipes as its standard streams.
    pub fn spawn(&self, command: Command, inherited: Option<OwnedFd>) -> Result<Process> {
        self.spawn_as(profile::current().account.user, command, inherited, None)
    }

    /// Likewise as `user`, with this thread's groups, and on a terminal if that has a size.
    pub fn spawn_as(
        &self,
        user: User,
        mut command: Command,
        inherited: Option<OwnedFd>,
        terminal: Option<Size>,
    ) -> Result<Process> {
        self.try_spawn(user, &mut command, inherited, terminal)
            .context(format_args!(
                "start {:.4096}",
                command.get_program().to_string_lossy()
            ))
    }

    fn try_spawn(
        &self,
        user: User,
        command: &mut Command,
        inherited: Option<OwnedFd>,
        terminal: Option<Size>,
    ) -> io::Result<Process> {
        let ([stdin, stdout, stderr], [child_stdin, child_stdout, child_stderr]) = match terminal {
            Some(size) => open_terminal(user, size)?,
            None => open_pipes(user)?,
        };
        for ours in [&stdin, &stdout, &stderr] {
            ioctl_fionbio(ours, true)?;
        }
        let cgroup = self.cgroups.create()?;
        let setup = ChildSetup {
            cgroup: cgroup.entrance()?,
            inherited,
            has_terminal: terminal.is_some(),
            uid: user.uid,
            gid: user.gid,
        };
        setup.attach(
            command
                .stdin(child_stdin)
                .stdout(child_stdout)
                .stderr(child_stderr),
        );
        let tree = Tree {
            main: command.spawn()?,
            twin: None,
            cgroup,
        };
        let ended = pidfd_open(tree.pid(), PidfdFlags::empty())?;
        Ok(Process {
            tree,
            ended,
            farewell: None,
            stdin: Some(stdin),
            outputs: [Some(stdout), terminal.is_none().then_some(stderr)],
        })
    }
}

/// Our ends of the standard streams, and the child's.
type Streams = ([OwnedFd; 3], [OwnedFd; 3]);

fn open_pipes(user: User) -> io::Result<Streams> {
    let pipe = || -> io::Result<_> {
        let ends = pipe_with(PipeFlags::CLOEXEC)?;
        // Or opening `/dev/stdout` would be refused.
        fchown(&ends.0, Some(user.uid), Some(user.gid))?;
        Ok(ends)
    };
    let (input, output, errors) = (pipe()?, pipe()?, pipe()?);
    Ok(([input.1, output.0, errors.0], [input.0, output.1, errors.1]))
}

fn open_terminal(user: User, size: Size) -> io::Result<Streams> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    resize_terminal(&ours, size)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    fchown(&theirs, Some(user.uid), None)?;
    let thrice = |end: OwnedFd| io::Result::Ok([end.try_clone()?, end.try_clone()?, end]);
    Ok((thrice(ours)?, thrice(theirs)?))
}

pub fn resize_terminal(terminal: impl AsFd, size: Size) -> rustix::io::Result<()> {
    let size = Winsize {
        ws_col: size.columns,
        ws_row: size.rows,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    tcsetwinsize(terminal, size)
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
    /// A child of ours that only shares the main process's memory, and so ends with it.
    pub twin: Option<Pid>,
    pub cgroup: Cgroup,
}

impl Tree {
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.main)
    }

    /// Whether nothing that the main process started is left.
    pub fn is_alone(&self) -> bool {
        self.cgroup.holds_only([Some(self.pid()), self.twin])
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
        let ending = self.reap()?;
        self.cgroup.clear();
        Ok(ending)
    }

    /// Waits for the main process alone.
    pub fn reap(&mut self) -> io::Result<Ending> {
        let status = self.main.wait()?;
        if let Some(twin) = self.twin.take() {
            let _ = kill_process(twin, Signal::KILL);
            let _ = retry_on_intr(|| waitpid(Some(twin), WaitOptions::empty()));
        }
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
