//! Warming up before the snapshot, and handing programs to the interpreters that this starts.

mod context;
pub mod context_folder;
mod daemon;
mod memory_layout;
mod preload;
mod runner;

use std::io;
use std::mem::replace;
use std::time::{Duration, UNIX_EPOCH};

use rustix::process::Pid;
use spacelet_protocol::control::Run;
use spacelet_protocol::{Language, Settings};

use self::context::{RetiredRunner, WarmContext};
use self::context_folder::ContextFolder;
use self::runner::Runner;
use crate::cgroup::{Cgroups, memory_limit};
use crate::clock::set_wall_clock;
use crate::console::log;
use crate::error::{Error, Result};
use crate::process::Process;
use crate::process::program::{Program, interpreter};
use crate::random::{self, RandomCaches};
use crate::user::profile;

/// The wall clock while runners start, in 2001. OpenSSL's generators reseed from the kernel once
/// an hour has passed, so the jump to the present makes them reseed in each clone before any use.
const WARM_UP_TIME: Duration = Duration::from_secs(1_000_000_000);
/// That hour, plus ample time for warming up.
const MIN_CLOCK_JUMP: Duration = Duration::from_secs(2 * 3600);
/// A job must fit in the socket's buffer, since the runner may be frozen.
const MAX_JOB_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Runners {
    waiting: Vec<Runner>,
    /// It checks for itself whether it has gone stale, so it outlasts the runners.
    context: Option<WarmContext>,
    retired: Option<RetiredRunner>,
    /// A process that has made a quick exit, and has not been killed yet.
    deferred_kill: Option<Process>,
    cow_holder: Option<Pid>,
    /// Whether a process, a context or the template's service has been started.
    has_other_processes: bool,
    /// Whether the template's service, if it has one, has been started.
    daemon_started: bool,
    stage: Stage,
    /// From this wall time on, the runners' OpenSSL is due to reseed.
    reseed_due_at: Duration,
}

#[derive(Default, PartialEq)]
enum Stage {
    /// The runners would repeat other clones' random values.
    #[default]
    Unseeded,
    /// A runner would behave as a new interpreter does.
    Fresh,
    /// A program has run, and may have changed any file that the runners read as they started.
    Stale,
}

impl Runners {
    /// Fills the page cache and starts the runners. The order of the steps decides the layout of
    /// the snapshot's memory. Returns the caches of random bytes that the template's own code has
    /// filled.
    pub fn warm_up(&mut self, cgroups: &Cgroups) -> Result<RandomCaches> {
        *self = Self::default();
        let settings = &profile::current().settings;
        let time = warm_up_time(settings);
        self.reseed_due_at = time + MIN_CLOCK_JUMP;
        set_wall_clock(time)?;
        self.start_daemon(cgroups, true)?;
        let memory_limit = memory_limit::compute()?;
        preload::read_interpreters(memory_limit / 4);
        preload::run_common_commands(cgroups);
        for (language, imports) in [
            (Language::Python, &settings.python_imports),
            (Language::JavaScript, &settings.node_imports),
        ] {
            memory_layout::start_new_region();
            // Some interpreters can't be kept warm at all, and then the imports are not at fault.
            let fails_without_imports =
                || interpreter(language).is_ok() && Runner::start(cgroups, language, &[]).is_err();
            match Runner::start(cgroups, language, imports) {
                Ok(runner) => {
                    self.cow_holder = self.cow_holder.or(runner.process.tree.cow_holder);
                    self.waiting.push(runner);
                }
                Err(error) if !imports.is_empty() && !fails_without_imports() => {
                    let action = format!("import {}", imports.join(", "));
                    return Err(Error::new(action, io::Error::other(error)));
                }
                Err(error) => log(format_args!("{language:?} will start cold: {error}")),
            }
        }
        self.start_context(cgroups, memory_limit);
        self.prepare_for_snapshot(&[])
    }

    /// Lets the runners settle, and moves each of `groups` of page frames together. Returns what
    /// [`warm_up`](Self::warm_up) does.
    pub fn prepare_for_snapshot(&self, groups: &[Vec<u32>]) -> Result<RandomCaches> {
        let settings = &profile::current().settings;
        rustix::fs::sync();
        self.all_waiting().for_each(Runner::wait_until_asleep);
        let mut caches = RandomCaches::default();
        if settings.service.is_some() || !settings.node_imports.is_empty() {
            caches = random::prepare_for_copy(|pid| Some(pid) == self.cow_holder)?;
        }
        memory_layout::gather(groups);
        Ok(caches)
    }

    /// It comes last, so that its memory lies apart from all that a program touches.
    fn start_context(&mut self, cgroups: &Cgroups, memory_limit: u64) {
        let has_room = |runner: &Runner| {
            runner.language == Language::Python && WarmContext::fits(runner, memory_limit)
        };
        if self.waiting.iter().any(has_room) {
            memory_layout::start_new_region();
            self.context = WarmContext::start(cgroups)
                .inspect_err(|error| log(format_args!("contexts will start cold: {error}")))
                .ok();
        }
    }

    fn all_waiting(&self) -> impl Iterator<Item = &Runner> {
        let context = self.context.iter().map(|context| &context.runner);
        let retired = self.retired.iter().map(|retired| &retired.runner);
        self.waiting.iter().chain(context).chain(retired)
    }

    /// The processes whose generators need no reseeding in a copy. The copy-on-write holder never
    /// runs, and a waiting runner's OpenSSL is due to reseed anyway. A Node runner with imports is
    /// not among them, since a module may have filled Node's caches of random bytes.
    pub fn idle_processes(&self) -> Vec<Pid> {
        let has_imports = !profile::current().settings.node_imports.is_empty();
        let runners = self
            .all_waiting()
            .filter(|runner| runner.language == Language::Python || !has_imports)
            .map(|runner| runner.process.tree.pid());
        // Once the holder has exited, another process may get its pid.
        let cow_holder = self.cow_holder.filter(|&pid| blocks_all_signals(pid));
        runners.chain(cow_holder).collect()
    }

    /// Call this once the kernel is reseeded and the clock is set to `now`.
    pub fn after_reseed(&mut self, cgroups: &Cgroups, now: Duration) {
        // After a boot with no snapshot the service has yet to start. A failure is only logged,
        // since a recovered sandbox is useful without the service.
        self.start_daemon(cgroups, false).unwrap_or_else(log);
        if self.stage == Stage::Unseeded && now >= self.reseed_due_at {
            self.stage = Stage::Fresh;
        }
    }

    fn start_daemon(&mut self, cgroups: &Cgroups, wait_until_ready: bool) -> Result<()> {
        if !replace(&mut self.daemon_started, true)
            && let Some(service) = &profile::current().settings.service
        {
            self.has_other_processes = true;
            daemon::start(cgroups, service, wait_until_ready)?;
        }
        Ok(())
    }

    /// Puts off killing `process` until the next process starts, which in most sandboxes is never.
    /// If other processes run, it is killed at once, since they may need what it holds.
    pub fn defer_kill(&mut self, process: Process) {
        self.deferred_kill = Some(process).filter(|_| !self.has_other_processes);
    }

    pub fn kill_deferred(&mut self) {
        self.deferred_kill = None;
    }

    /// Gives `program` to its runner, if the runner would behave as a cold interpreter does.
    pub fn start_program(&mut self, program: &Program) -> Option<Process> {
        self.kill_deferred();
        // The unused runners are killed for the second program, so the first doesn't wait for that.
        if self.become_stale() != Stage::Fresh {
            self.waiting.clear();
        }
        self.start_even_if_stale(program)
    }

    /// Call this before the service starts a process or a context.
    pub fn mark_stale(&mut self) {
        self.has_other_processes = true;
        self.kill_deferred();
        self.become_stale();
    }

    /// Returns the stage that this ends.
    fn become_stale(&mut self) -> Stage {
        if self.stage == Stage::Unseeded {
            self.waiting.clear();
            self.context = None;
        }
        replace(&mut self.stage, Stage::Stale)
    }

    /// Gives the warm context the program that `describe` makes for its folder, if it can take it.
    pub fn start_warm_context(
        &mut self,
        cgroups: &Cgroups,
        describe: impl Fn(&ContextFolder) -> Run,
    ) -> Option<(Process, ContextFolder)> {
        let run = describe(&self.context.as_ref()?.folder);
        let job = job_of(&Program::new(&run).ok()?)?;
        let WarmContext { runner, folder, .. } = self.context.take()?;
        let process = runner.begin(&job)?;
        // No program can use this runner now, and it holds a second copy of the template's modules.
        let has_modules = |runner: &mut Runner| runner.process.tree.cow_holder.is_some();
        let unusable = self.waiting.extract_if(.., has_modules).next();
        self.retired = unusable.and_then(|runner| RetiredRunner::new(runner, cgroups).ok());
        Some((process, folder))
    }

    pub fn has_retired(&self) -> bool {
        self.retired.is_some()
    }

    pub fn kill_retired(&mut self) {
        self.retired = None;
    }

    /// Gives `program` to its runner. A stale runner is good enough for a context's interpreter.
    pub fn start_even_if_stale(&mut self, program: &Program) -> Option<Process> {
        let index = self
            .waiting
            .iter()
            .position(|runner| runner.language == program.run.language)?;
        let job = job_of(program)?;
        self.waiting.swap_remove(index).begin(&job)
    }
}

fn job_of(program: &Program) -> Option<Vec<u8>> {
    program.job().filter(|job| job.len() <= MAX_JOB_BYTES)
}

fn blocks_all_signals(pid: Pid) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| status.contains("SigBlk:\tffff"))
}

/// A template's own code may check dates, such as a certificate's, so it gets nearly the right
/// time.
fn warm_up_time(settings: &Settings) -> Duration {
    if settings.service.is_none()
        && settings.python_imports.is_empty()
        && settings.node_imports.is_empty()
    {
        return WARM_UP_TIME;
    }
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    now.saturating_sub(MIN_CLOCK_JUMP + MIN_CLOCK_JUMP / 2)
        .max(WARM_UP_TIME)
}
