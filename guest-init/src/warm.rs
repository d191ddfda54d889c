//! Interpreters that are started ahead of the snapshot, and wait for one program each.
//!
//! A runner inherits a socket, whose number is in `SPACELET_CHANNEL`, and imports the modules in
//! `SPACELET_IMPORTS`. It writes a line when it is
//! ready, with the number of its [twin](crate::process::Tree::twin) if it has one. It then
//! reads a [job](Program::job) up to the end of the stream, and becomes that program.
//! What it prints before that is discarded. A program that has succeeded, and has only its
//! interpreter's teardown left, may write a byte to the FIFO named in `SPACELET_FAREWELL` instead:
//! `0` if it holds no descriptor and will never run again, and otherwise `1`.

use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant, UNIX_EPOCH};

use rustix::event::PollFlags;
use rustix::fs::{CWD, Mode, OFlags, mkfifoat};
use rustix::process::Pid;
use spacelet_protocol::Language;

use crate::boot::make_folder;
use crate::error::{Context, Error, Result};
use crate::generators::{self, Caches};
use crate::preload::preload;
use crate::process::{Launcher, Process, wait_for};
use crate::program::{Program, interpreter};
use crate::resume::set_clock;
use crate::{daemon, memory, profile, scraps};

const FOLDER: &str = "/run/spacelet";
const PYTHON_RUNNER: &str = include_str!("../runners/python.py");
const PYTHON_EXIT: &str = include_str!("../runners/quick_exit.py");
const PYTHON_TWIN: &str = include_str!("../runners/spacelet_twin.py");
const NODE_RUNNER: &str = include_str!("../runners/node.js");

/// The wall clock while runners start, in 2001. OpenSSL's generators reseed from the kernel once
/// an hour has passed, so the step to the present makes each clone's do so before its first use.
const WARM_TIME: Duration = Duration::from_secs(1_000_000_000);
/// That hour, and ample time for warming up.
const SAFE_STEP: Duration = Duration::from_secs(2 * 3600);
/// Ample even for an image that preloads much, on a software CPU.
const PATIENCE: Duration = Duration::from_secs(480);

/// It must fit in the socket, since the runner may be frozen.
const LONGEST_JOB: usize = 64 << 10;

/// Commands that leave their files in the page cache. Python's also makes the folder that pip
/// installs into, since an interpreter only searches it if it was there at its start.
const PRIMERS: [(Language, &[&str]); 2] = [
    (Language::Bash, &["-c", "ls / | cat"]),
    (
        Language::Python,
        &[
            "-IBc",
            "import collections, csv, datetime, json, math, os, pathlib, random, re, site, \
             subprocess, traceback, typing; os.makedirs(site.getusersitepackages())",
        ],
    ),
];

#[derive(Default)]
pub struct Runners {
    waiting: Vec<Runner>,
    /// One whose program has said farewell.
    retired: Option<Process>,
    twin: Option<Pid>,
    /// Whether a process or a context has been started.
    has_company: bool,
    /// Whether the template's service, if it has one, has been started.
    is_served: bool,
    stage: Stage,
    earliest_safe_time: Duration,
}

#[derive(Default, PartialEq)]
enum Stage {
    /// The runners would repeat other clones' random values.
    #[default]
    Unseeded,
    Fresh,
    /// A program has run, and may have changed any file that the runners read as they started.
    Stale,
}

impl Runners {
    /// Returns the random bytes that the template's own code has drawn ahead.
    pub fn warm(&mut self, launcher: &Launcher) -> Result<Caches> {
        *self = Self::default();
        let time = warm_time();
        self.earliest_safe_time = time + SAFE_STEP;
        set_clock(time)?;
        make_folder(FOLDER)?;
        self.start_service(launcher, true)?;
        preload(memory::limit()? / 4);
        for (language, arguments) in PRIMERS {
            prime(launcher, language, arguments);
        }
        let settings = &profile::current().settings;
        for (language, imports) in [
            (Language::Python, &settings.python_imports),
            (Language::JavaScript, &settings.node_imports),
        ] {
            scraps::use_up();
            // Some interpreters can't be kept warm at all, which is no fault of the modules.
            let is_unsuited =
                || interpreter(language).is_ok() && Runner::start(launcher, language, &[]).is_err();
            match Runner::start(launcher, language, imports) {
                Ok(runner) => {
                    self.twin = self.twin.or(runner.process.tree.twin);
                    self.waiting.push(runner);
                }
                Err(error) if !imports.is_empty() && !is_unsuited() => {
                    let action = format!("import {}", imports.join(", "));
                    return Err(Error::new(action, io::Error::other(error.to_string())));
                }
                Err(error) => crate::log(format_args!("{language:?} will start cold: {error}")),
            }
        }
        rustix::fs::sync();
        self.waiting.iter().for_each(Runner::settle);
        let mut caches = Caches::default();
        if settings.service.is_some() || !settings.node_imports.is_empty() {
            caches = generators::prepare_for_copy(|pid| Some(pid) == self.twin)?;
        }
        scraps::wipe_next();
        scraps::use_up();
        Ok(caches)
    }

    /// Our processes whose generators need no renewal in a copy: a twin never runs, and the OpenSSL
    /// of a waiting runner is due to reseed. Only a module that Node preloads can have drawn ahead.
    pub fn idle_processes(&self) -> Vec<Pid> {
        let has_imports = !profile::current().settings.node_imports.is_empty();
        let unused = (self.waiting.iter())
            .filter(|runner| runner.language == Language::Python || !has_imports)
            .map(|runner| runner.process.tree.pid());
        // Once the twin has ended, another process may get its number.
        let twin = self.twin.filter(|&pid| blocks_all_signals(pid));
        unused.chain(twin).collect()
    }

    /// Notes that the kernel is reseeded, and that the clock is set to `now`.
    pub fn resumed(&mut self, launcher: &Launcher, now: Duration) {
        // After a boot with no snapshot. A recovered sandbox is of use even without it.
        self.start_service(launcher, false)
            .unwrap_or_else(crate::log);
        if self.stage == Stage::Unseeded && now >= self.earliest_safe_time {
            self.stage = Stage::Fresh;
        }
    }

    fn start_service(&mut self, launcher: &Launcher, awaits_readiness: bool) -> Result<()> {
        if !std::mem::replace(&mut self.is_served, true)
            && let Some(service) = &profile::current().settings.service
        {
            self.has_company = true;
            daemon::start(launcher, service, awaits_readiness)?;
        }
        Ok(())
    }

    /// Leaves `process` to be killed before the next one starts. Most sandboxes never start one.
    /// Beside other code, which could miss what it holds, it is killed at once.
    pub fn retire(&mut self, process: Process) {
        self.retired = (!self.has_company).then_some(process);
    }

    pub fn kill_retired(&mut self) {
        self.retired = None;
    }

    /// Gives `program` to its runner, if that can do what a cold interpreter would.
    pub fn start(&mut self, program: &Program) -> Option<Process> {
        self.kill_retired();
        // The first program doesn't wait for the other runners to die; the second does.
        if std::mem::replace(&mut self.stage, Stage::Stale) != Stage::Fresh {
            self.waiting.clear();
        }
        self.adopt(program)
    }

    /// Notes that other code than a program's is about to run.
    pub fn spoil(&mut self) {
        self.has_company = true;
        self.kill_retired();
        if std::mem::replace(&mut self.stage, Stage::Stale) == Stage::Unseeded {
            self.waiting.clear();
        }
    }

    /// Gives `program` to its runner even if that is stale, as a context's interpreter may be.
    pub fn adopt(&mut self, program: &Program) -> Option<Process> {
        let index = (self.waiting.iter()).position(|it| it.language == program.language())?;
        let job = program.job().filter(|job| job.len() <= LONGEST_JOB)?;
        let mut runner = self.waiting.swap_remove(index);
        runner.process.tree.cgroup.start_freezing().ok()?;
        runner.channel.write_all(&job).ok()?;
        Some(runner.process)
    }
}

struct Runner {
    language: Language,
    process: Process,
    channel: UnixStream,
}

impl Runner {
    fn start(launcher: &Launcher, language: Language, imports: &[String]) -> Result<Self> {
        let mut command = match language {
            Language::Python => python()?,
            _ => node()?,
        };
        command.env("SPACELET_IMPORTS", imports.join(" "));
        let (mut channel, theirs) = UnixStream::pair().context("make a runner's channel")?;
        command.env("SPACELET_CHANNEL", theirs.as_raw_fd().to_string());
        let path = format!("{FOLDER}/farewell-{language:?}");
        command.env("SPACELET_FAREWELL", &path);
        let farewell = make_fifo(&path).context(format_args!("make {path}"))?;
        let mut process = launcher.spawn(command, Some(theirs.into()))?;
        process.farewell = Some(farewell);
        let answered = wait_for(&channel, PollFlags::IN, Instant::now() + PATIENCE);
        let mut line = [0; 16];
        if !answered || !matches!(channel.read(&mut line), Ok(1..)) {
            return Err(Error::new(
                "warm it",
                io::Error::other(last_words(&process)),
            ));
        }
        let twin = str::from_utf8(&line)
            .ok()
            .and_then(|it| it.lines().next()?.parse::<u32>().ok());
        process.tree.twin = twin.and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
        process.tree.cgroup.stop_freezing();
        for output in process.outputs.iter().flatten() {
            while let Ok(1..) = rustix::io::read(output, &mut [0; 4096]) {}
        }
        Ok(Self {
            language,
            process,
            channel,
        })
    }

    /// Waits until all its threads sleep, so that no clone repeats the rest of its start-up.
    fn settle(&self) {
        let threads = format!("/proc/{}/task", self.process.tree.pid().as_raw_pid());
        let is_busy = |thread: fs::DirEntry| {
            let status = fs::read_to_string(thread.path().join("status")).unwrap_or_default();
            status.contains("State:\tR") || status.contains("State:\tD")
        };
        for _ in 0..1000 {
            if !fs::read_dir(&threads).is_ok_and(|all| all.flatten().any(is_busy)) {
                break;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

fn blocks_all_signals(pid: Pid) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| status.contains("SigBlk:\tffff"))
}

/// A template's own code may date things, such as certificates, so it gets nearly the right time.
fn warm_time() -> Duration {
    let it = &profile::current().settings;
    if it.service.is_none() && it.python_imports.is_empty() && it.node_imports.is_empty() {
        return WARM_TIME;
    }
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    now.saturating_sub(SAFE_STEP + SAFE_STEP / 2).max(WARM_TIME)
}

fn python() -> Result<Command> {
    let mut command = interpreter(Language::Python)?;
    install("sitecustomize.py", PYTHON_RUNNER)?;
    install("quick_exit.py", PYTHON_EXIT)?;
    install("spacelet_twin.py", PYTHON_TWIN)?;
    prepend(&mut command, "PYTHONPATH", FOLDER, ":");
    command.args(["-m", "program"]);
    Ok(command)
}

fn node() -> Result<Command> {
    let mut command = interpreter(Language::JavaScript)?;
    let runner = install("runner.cjs", NODE_RUNNER)?;
    install("empty.js", "")?;
    // In the working folder, Node would remember that there was no package.json.
    command.current_dir(FOLDER).arg("program");
    prepend(
        &mut command,
        "NODE_OPTIONS",
        &format!("--require={runner}"),
        " ",
    );
    Ok(command)
}

/// The image's own value follows ours, and the runner restores it.
fn prepend(command: &mut Command, name: &str, ours: &str, separator: &str) {
    let images = command
        .get_envs()
        .find(|it| it.0 == name)
        .and_then(|it| it.1);
    let images = images.map(|value| format!("{separator}{}", value.display()));
    command.env(name, format!("{ours}{}", images.unwrap_or_default()));
}

fn install(name: &str, source: &str) -> Result<String> {
    let path = format!("{FOLDER}/{name}");
    fs::write(&path, source).context(format_args!("write {path}"))?;
    Ok(path)
}

/// Open for writing too, so that it never reads as closed.
fn make_fifo(path: &str) -> io::Result<OwnedFd> {
    let _ = fs::remove_file(path);
    mkfifoat(CWD, path, Mode::empty())?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o622))?;
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?)
}

fn prime(launcher: &Launcher, language: Language, arguments: &[&str]) {
    let Ok(mut command) = interpreter(language) else {
        return;
    };
    command.args(arguments);
    if let Ok(process) = launcher.spawn(command, None) {
        wait_for(&process.ended, PollFlags::IN, Instant::now() + PATIENCE);
    }
}

/// What a runner that failed wrote to standard error, on one line.
fn last_words(process: &Process) -> String {
    let mut text = [0; 1024];
    let length = (process.outputs[1].as_ref())
        .and_then(|stderr| rustix::io::read(stderr, &mut text).ok())
        .unwrap_or(0);
    match String::from_utf8_lossy(&text[..length]).trim() {
        "" => "it never became ready".into(),
        words => words.replace('\n', " "),
    }
}
