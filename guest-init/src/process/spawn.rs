//! Starts a process as a user, in a session and a cgroup of its own.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;

use rustix::fs::fchown;
use rustix::io::ioctl_fionbio;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{PidfdFlags, pidfd_open};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use spacelet_protocol::service::TerminalSize;

use super::{Process, ProcessTree};
use crate::cgroup::Cgroups;
use crate::error::{Context, Result};
use crate::sys::ChildSetup;
use crate::user::{Credentials, profile};

#[derive(Default)]
pub struct SpawnOptions {
    /// The default is the template's account. The supplementary groups are the calling thread's.
    pub user: Option<Credentials>,
    /// A descriptor that the program inherits.
    pub inherited: Option<OwnedFd>,
    /// The size of a terminal to run on. The default is a pipe for each standard stream.
    pub terminal: Option<TerminalSize>,
}

pub fn spawn(cgroups: &Cgroups, mut command: Command, options: SpawnOptions) -> Result<Process> {
    try_spawn(cgroups, &mut command, options).context(format_args!(
        "start {:.4096}",
        command.get_program().to_string_lossy()
    ))
}

fn try_spawn(
    cgroups: &Cgroups,
    command: &mut Command,
    options: SpawnOptions,
) -> io::Result<Process> {
    let user = options
        .user
        .unwrap_or_else(|| profile::current().account.credentials);
    let ([stdin, stdout, stderr], [child_stdin, child_stdout, child_stderr]) =
        match options.terminal {
            Some(size) => open_terminal(user, size)?,
            None => open_pipes(user)?,
        };
    for stream in [&stdin, &stdout, &stderr] {
        ioctl_fionbio(stream, true)?;
    }
    let cgroup = cgroups.create()?;
    let setup = ChildSetup {
        cgroup: cgroup.open_procs_file()?,
        inherited: options.inherited,
        has_terminal: options.terminal.is_some(),
        uid: user.uid,
        gid: user.gid,
    };
    setup.apply_to(
        command
            .stdin(child_stdin)
            .stdout(child_stdout)
            .stderr(child_stderr),
    );
    let tree = ProcessTree {
        main: command.spawn()?,
        cow_holder: None,
        cgroup,
    };
    Ok(Process {
        pidfd: pidfd_open(tree.pid(), PidfdFlags::empty())?,
        tree,
        exit_fifo: None,
        stdin: Some(stdin),
        outputs: [
            Some(stdout),
            Some(stderr).filter(|_| options.terminal.is_none()),
        ],
    })
}

/// Our ends of the standard streams, and the child's.
type Streams = ([OwnedFd; 3], [OwnedFd; 3]);

fn open_pipes(user: Credentials) -> io::Result<Streams> {
    let pipe = || -> io::Result<_> {
        let ends = pipe_with(PipeFlags::CLOEXEC)?;
        // Otherwise the program would be refused when it opens `/dev/stdout`.
        fchown(&ends.0, Some(user.uid), Some(user.gid))?;
        Ok(ends)
    };
    let (child_stdin, stdin) = pipe()?;
    let (stdout, child_stdout) = pipe()?;
    let (stderr, child_stderr) = pipe()?;
    Ok((
        [stdin, stdout, stderr],
        [child_stdin, child_stdout, child_stderr],
    ))
}

fn open_terminal(user: Credentials, size: TerminalSize) -> io::Result<Streams> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    resize_terminal(&master, size)?;
    let slave = ioctl_tiocgptpeer(&master, flags)?;
    fchown(&slave, Some(user.uid), None)?;
    let three_copies = |end: OwnedFd| io::Result::Ok([end.try_clone()?, end.try_clone()?, end]);
    Ok((three_copies(master)?, three_copies(slave)?))
}

pub fn resize_terminal(terminal: impl AsFd, size: TerminalSize) -> rustix::io::Result<()> {
    let size = Winsize {
        ws_col: size.columns,
        ws_row: size.rows,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    tcsetwinsize(terminal, size)
}
