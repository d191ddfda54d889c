//! Runs the command inside, and relays its streams.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::process::Command;
use std::thread;

use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::time::{ClockId, clock_settime};

use super::link::LinkRelay;
use crate::error::{Context, Error, exec_error_status};
use crate::frame::{read_frame, write_frame};
use crate::mux::BlockingChannel;
use crate::protocol::{AgentMessage, Channels, Interrupt, Start, User, copy_stream};
use crate::sys;

/// Returns the command's exit status, once no process is left and all output is sent.
pub fn run(start: &Start, user: &User, channels: Channels) -> Result<u8, Error> {
    inherit_settings(start).context("take over the clock, the limits and the current folder")?;
    let new_pipe = || pipe(user).context("make a pipe");
    let (stdin_reader, stdin_writer) = new_pipe()?;
    let (stdout_reader, stdout_writer) = new_pipe()?;
    let (stderr_reader, mut stderr_writer) = new_pipe()?;
    if start.joined_output {
        stderr_writer = stdout_writer.try_clone().context("make a pipe")?;
    }
    thread::spawn(|| copy_stream(channels.stdin, stdin_writer));
    let output_threads = [
        thread::spawn(|| copy_stream(stdout_reader, channels.stdout)),
        thread::spawn(|| copy_stream(stderr_reader, channels.stderr)),
    ];
    let link = start
        .has_link
        .then(|| LinkRelay::start(channels.link, user))
        .transpose()
        .context("make the link's socket")?;

    let status = match spawn(start, user, [stdin_reader, stdout_writer, stderr_writer])
        .context("start the command")?
    {
        Ok(child) => {
            let control = channels.control.clone();
            thread::spawn(move || forward_interrupts(control, child));
            wait_for(child).context("wait for the command")?
        }
        Err(status) => status,
    };
    kill_all_processes();
    if let Some(link) = link {
        link.finish();
    }
    write_frame(channels.control, &AgentMessage::CommandEnded).context("use the port")?;
    for thread in output_threads {
        // A copy fails if the output's reader has left, which is no error.
        _ = thread.join();
    }
    Ok(status)
}

fn inherit_settings(start: &Start) -> io::Result<()> {
    clock_settime(
        ClockId::Realtime,
        start.wall_time.try_into().map_err(io::Error::other)?,
    )?;
    process::umask(start.umask.into());
    let (current, maximum) = start.open_files_limit;
    if let Some(ceiling) = maximum.filter(|&limit| limit > 1 << 20) {
        std::fs::write("/proc/sys/fs/nr_open", ceiling.to_string())?;
    }
    process::setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
    std::env::set_current_dir(&start.current_folder)
}

/// The pipe belongs to the user, or the command couldn't open `/dev/stdout`.
fn pipe(user: &User) -> io::Result<(File, File)> {
    let (reader, writer) = io::pipe()?;
    fchown(&reader, Some(user.uid), Some(user.gid))?;
    Ok((OwnedFd::from(reader).into(), OwnedFd::from(writer).into()))
}

/// If the program can't be run, writes the reason to `stderr` and returns a shell's status for it.
fn spawn(
    start: &Start,
    user: &User,
    [stdin, stdout, mut stderr]: [File; 3],
) -> io::Result<Result<Pid, u8>> {
    let program = start.command.first().cloned().unwrap_or_default();
    let mut command = Command::new(&program);
    command
        .args(start.command.iter().skip(1))
        .env_clear()
        .envs(start.env.iter().cloned())
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr.try_clone()?);
    sys::run_as(&mut command, user);
    match command.spawn() {
        Ok(child) => Ok(Ok(Pid::from_child(&child))),
        Err(error) => {
            stderr.write_all(format!("spacelet: cannot run {program:?}: {error}\n").as_bytes())?;
            Ok(Err(exec_error_status(&error)))
        }
    }
}

/// Signals the whole process group, as a terminal does.
fn forward_interrupts(mut control: BlockingChannel, child: Pid) {
    while let Ok(Interrupt) = read_frame(&mut control) {
        _ = process::kill_process_group(child, Signal::INT);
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

/// This closes the pipes and files that background processes still hold.
fn kill_all_processes() {
    // Group 1 stands for every process but this one.
    _ = process::kill_process_group(Pid::INIT, Signal::KILL);
    while let Ok(_) | Err(Errno::INTR) = process::wait(WaitOptions::empty()) {}
}
