//! Runs the command inside, and relays its streams.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::process::Command;
use std::thread;

use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::time::{ClockId, clock_settime};

use super::sockets::Sockets;
use crate::emulated::error::{Context, Error};
use crate::emulated::link::{Link, Router};
use crate::emulated::sys;
use crate::emulated::wire::{Message, STDERR, STDIN, STDOUT, Start, User};

/// Returns the command's status once no process is left and all output is sent.
pub fn run(start: &Start, user: &User, port: BufReader<File>, link: &Link) -> Result<u8, Error> {
    inherit_settings(start).context("take over the clock, the limits and the current folder")?;
    let new_pipe = || pipe(user).context("make a pipe");
    let (stdin, input) = new_pipe()?;
    let (output, stdout) = new_pipe()?;
    let (errors, mut stderr) = new_pipe()?;
    if start.joined_output {
        stderr = stdout.try_clone().context("make a pipe")?;
    }

    let mut router = Router::default();
    let stream = router.incoming(STDIN, link);
    thread::spawn(|| stream.pump(input));
    let outputs = [(STDOUT, output), (STDERR, errors)].map(|(id, source)| {
        let (stream, credits) = router.outgoing(id, link);
        (thread::spawn(|| stream.pump(source)), credits)
    });
    let sockets =
        Sockets::listen(&start.sockets, user, &mut router, link).context("make the sockets")?;

    let child = spawn(start, user, [stdin, stdout, stderr]).context("start the command")?;
    thread::spawn(move || listen(port, router, child.ok()));
    let status = match child {
        Ok(pid) => wait_for(pid).context("wait for the command")?,
        Err(status) => status,
    };
    end_all_processes();
    sockets.finish();
    for (_, credits) in &outputs {
        credits.flush();
    }
    for (pump, _) in outputs {
        let outcome = pump
            .join()
            .unwrap_or_else(|_| Err(io::Error::other("a thread panicked")));
        outcome.context("send the command's output")?;
    }
    Ok(status)
}

fn inherit_settings(start: &Start) -> io::Result<()> {
    clock_settime(
        ClockId::Realtime,
        start.wall_time.try_into().map_err(io::Error::other)?,
    )?;
    process::umask(start.umask.into());
    let (current, maximum) = start.open_files;
    if let Some(ceiling) = maximum.filter(|&limit| limit > 1 << 20) {
        std::fs::write("/proc/sys/fs/nr_open", ceiling.to_string())?;
    }
    process::setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
    std::env::set_current_dir(&start.folder)
}

/// It belongs to the user, or `/dev/stdout` couldn't be opened.
fn pipe(user: &User) -> io::Result<(File, File)> {
    let (reader, writer) = io::pipe()?;
    fchown(&reader, Some(user.uid), Some(user.gid))?;
    Ok((OwnedFd::from(reader).into(), OwnedFd::from(writer).into()))
}

/// A program that can't be run gets a line and a status, as from a shell.
fn spawn(start: &Start, user: &User, streams: [File; 3]) -> io::Result<Result<Pid, u8>> {
    let [stdin, stdout, mut stderr] = streams;
    let nothing = OsString::new();
    let program = start.command.first().unwrap_or(&nothing);
    let mut command = Command::new(program);
    command
        .args(start.command.iter().skip(1))
        .env_clear()
        .envs(start.env.iter().cloned());
    command
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr.try_clone()?);
    sys::run_as(&mut command, user);
    match command.spawn() {
        Ok(child) => Ok(Ok(Pid::from_child(&child))),
        Err(error) => {
            stderr.write_all(format!("spacelet: cannot run {program:?}: {error}\n").as_bytes())?;
            Ok(Err(if error.kind() == ErrorKind::NotFound {
                127
            } else {
                126
            }))
        }
    }
}

fn listen(mut port: BufReader<File>, mut router: Router, child: Option<Pid>) {
    while let Ok(message) = Message::read(&mut port) {
        match (message, child) {
            (Message::Stream(id, flow), _) => router.route(id, flow),
            // To the whole group, as from a terminal.
            (Message::Interrupt, Some(pid)) => _ = process::kill_process_group(pid, Signal::INT),
            _ => {}
        }
    }
}

/// Reaps orphans along the way.
fn wait_for(child: Pid) -> io::Result<u8> {
    loop {
        match process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == child => {
                let signaled = status.terminating_signal().map(|number| 128 + number);
                return Ok(signaled
                    .or(status.exit_status())
                    .map_or(u8::MAX, |code| code as u8));
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// Closes the pipes and files that background processes still hold.
fn end_all_processes() {
    // Group 1 stands for every process but ourselves.
    _ = process::kill_process_group(Pid::INIT, Signal::KILL);
    while let Ok(_) | Err(Errno::INTR) = process::wait(WaitOptions::empty()) {}
}
