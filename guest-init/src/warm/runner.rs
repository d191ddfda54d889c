//! A runner: an interpreter that is started before the snapshot, and waits for one program.
//!
//! A runner inherits a socket, whose descriptor is in `SPACELET_CHANNEL`, and imports the modules
//! in `SPACELET_IMPORTS`. When it is ready it writes a line, with the pid of its [copy-on-write
//! holder](crate::process::ProcessTree::cow_holder) if it has one. It then reads a
//! [job](crate::process::program::Program::job) up to the end of the stream, and becomes that
//! program. What it prints before that is discarded.
//!
//! It also loads the interpreter's own modules that `SPACELET_HIDDEN_IMPORTS` names, in a way that
//! a program can't see.
//!
//! A program that has ended may skip its interpreter's teardown with a quick exit. It writes two
//! bytes to the FIFO named in `SPACELET_EXIT_FIFO`. The first is `0` if it holds no descriptor and
//! will never run again, and otherwise `1`. The second is its exit status.

use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, fchmod};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use spacelet_protocol::Language;

use super::context_folder::script;
use crate::cgroup::Cgroups;
use crate::cgroup::memory_limit::{self, MIB};
use crate::error::{Context, Error, Result};
use crate::files::{RUNTIME_FOLDER, make_fifo};
use crate::mutex::lock;
use crate::poll::{readable, wait_until};
use crate::process::program::interpreter;
use crate::process::spawn::{SpawnOptions, spawn};
use crate::process::{Process, Stream};

/// Ample even for an image that preloads much, on an emulated CPU.
pub const START_TIMEOUT: Duration = Duration::from_secs(480);
/// Below this limit, programs need the memory more than they need hidden modules.
const MIN_MEMORY_FOR_HIDDEN_IMPORTS: u64 = 160 * MIB;

pub struct Runner {
    pub language: Language,
    pub process: Process,
    channel: UnixStream,
}

impl Runner {
    /// Returns once the runner is ready for its job.
    pub fn start(cgroups: &Cgroups, language: Language, imports: &[String]) -> Result<Self> {
        let mut command = match language {
            Language::Python => python_command()?,
            _ => node_command()?,
        };
        let path = format!("{RUNTIME_FOLDER}/exit-{language:?}");
        command.env("SPACELET_EXIT_FIFO", &path);
        let exit_fifo = make_exit_fifo(&path).context(format_args!("make {path}"))?;
        let mut runner = Self::spawn(cgroups, language, command, imports)?;
        runner.process.exit_fifo = Some(exit_fifo);
        Ok(runner)
    }

    /// Starts `command` as a runner with no quick exit, and returns once it is ready for its job.
    pub fn spawn(
        cgroups: &Cgroups,
        language: Language,
        mut command: Command,
        imports: &[String],
    ) -> Result<Self> {
        let (mut channel, child_end) = UnixStream::pair().context("make a runner's channel")?;
        command
            .env("SPACELET_IMPORTS", imports.join(" "))
            .env("SPACELET_HIDDEN_IMPORTS", hidden_imports(language)?)
            .env("SPACELET_CHANNEL", child_end.as_raw_fd().to_string());
        let options = SpawnOptions {
            inherited: Some(child_end.into()),
            ..SpawnOptions::default()
        };
        let mut process = spawn(cgroups, command, options)?;
        let answered = wait_until(readable(&channel), Instant::now() + START_TIMEOUT);
        let mut line = [0; 16];
        if !answered || !matches!(channel.read(&mut line), Ok(1..)) {
            return Err(Error::new(
                "warm it",
                io::Error::other(failure_message(&mut process)),
            ));
        }
        process.tree.cow_holder = parse_pid(&line);
        process.tree.cgroup.exclude_from_freezes();
        for output in process.outputs.iter().flatten() {
            while let Ok(1..) = rustix::io::read(output, &mut [0; 4096]) {}
        }
        Ok(Self {
            language,
            process,
            channel,
        })
    }

    /// Makes it the program that `job` describes. `None` if the runner has ended.
    pub fn begin(mut self, job: &[u8]) -> Option<Process> {
        self.process.tree.cgroup.include_in_freezes().ok()?;
        self.channel.write_all(job).ok()?;
        Some(self.process)
    }

    /// The runner's process, and its copy-on-write holder if it has one.
    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        let tree = &self.process.tree;
        [tree.pid()].into_iter().chain(tree.cow_holder)
    }

    /// Has it killed before any program runs out of memory, until the result is dropped. It takes
    /// the place of the runner that was expendable before.
    pub fn make_expendable(&self, cgroups: &Cgroups) -> io::Result<Arc<Vec<OwnedFd>>> {
        let pidfds = self.pids().map(|pid| pidfd_open(pid, PidfdFlags::empty()));
        let pidfds = Arc::new(pidfds.collect::<rustix::io::Result<_>>()?);
        *lock(&cgroups.expendable) = Arc::downgrade(&pidfds);
        Ok(pidfds)
    }

    /// Waits until all the runner's threads sleep, so that no clone repeats the end of its
    /// start-up.
    pub fn wait_until_asleep(&self) {
        let threads = format!("/proc/{}/task", self.process.tree.pid().as_raw_pid());
        let is_busy = |thread: fs::DirEntry| {
            let status = fs::read_to_string(thread.path().join("status")).unwrap_or_default();
            status.contains("State:\tR") || status.contains("State:\tD")
        };
        for _ in 0..1000 {
            if !fs::read_dir(&threads).is_ok_and(|entries| entries.flatten().any(is_busy)) {
                break;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// One name to a line.
fn hidden_imports(language: Language) -> Result<&'static str> {
    if memory_limit::compute()? < MIN_MEMORY_FOR_HIDDEN_IMPORTS {
        return Ok("");
    }
    Ok(match language {
        Language::Python => include_str!("../../runners/preloaded-python.txt"),
        _ => include_str!("../../runners/preloaded-node.txt"),
    })
}

fn python_command() -> Result<Command> {
    let mut command = interpreter(Language::Python)?;
    install("sitecustomize.py", include_str!("../../runners/python.py"))?;
    for (name, source) in [
        script!("quick_exit.py"),
        script!("spacelet_cow_holder.py"),
        script!("spacelet_finalizers.py"),
        script!("spacelet_heap.py"),
        script!("spacelet_hidden.py"),
        script!("spacelet_import_log.py"),
        script!("spacelet_preload.py"),
    ] {
        install(name, source)?;
    }
    prepend_to_variable(&mut command, "PYTHONPATH", RUNTIME_FOLDER, ":");
    command.args(["-m", "program"]);
    Ok(command)
}

fn node_command() -> Result<Command> {
    let mut command = interpreter(Language::JavaScript)?;
    let runner = install("runner.cjs", include_str!("../../runners/node.js"))?;
    install("warm-up.cjs", include_str!("../../runners/node_warm_up.js"))?;
    install("empty.js", "")?;
    // If it started in the working folder, Node would remember that there was no package.json.
    command.current_dir(RUNTIME_FOLDER).arg("program");
    prepend_to_variable(
        &mut command,
        "NODE_OPTIONS",
        &format!("--require={runner}"),
        " ",
    );
    Ok(command)
}

/// The image's own value follows `prefix`, and the runner restores that value.
fn prepend_to_variable(command: &mut Command, name: &str, prefix: &str, separator: &str) {
    let value = match command.get_envs().find(|&(key, _)| key == name) {
        Some((_, Some(old))) => format!("{prefix}{separator}{}", old.display()),
        _ => prefix.into(),
    };
    command.env(name, value);
}

/// Writes a script to guest-init's folder, and returns its path.
fn install(name: &str, source: &str) -> Result<String> {
    let path = format!("{RUNTIME_FOLDER}/{name}");
    fs::write(&path, source).context(format_args!("write {path}"))?;
    Ok(path)
}

/// Any account may write to this FIFO.
fn make_exit_fifo(path: &str) -> io::Result<OwnedFd> {
    let _ = fs::remove_file(path);
    let fifo = make_fifo(path)?;
    fchmod(&fifo, Mode::from_raw_mode(0o622))?;
    Ok(fifo)
}

fn parse_pid(line: &[u8]) -> Option<Pid> {
    let pid: u32 = str::from_utf8(line).ok()?.lines().next()?.parse().ok()?;
    Pid::from_raw(pid.try_into().ok()?)
}

/// What a runner that failed wrote to standard error, on one line.
fn failure_message(process: &mut Process) -> String {
    let stderr = process
        .read_output(Stream::Stderr, 1024)
        .unwrap_or_default();
    match String::from_utf8_lossy(&stderr).trim() {
        "" => "it never became ready".into(),
        message => message.replace('\n', " "),
    }
}
