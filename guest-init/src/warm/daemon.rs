//! A template's service, which is started ahead of the snapshot.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpStream};
use std::time::{Duration, Instant};

use spacelet_protocol::{Daemon, RunStatus};

use crate::cgroup::Cgroups;
use crate::error::{Context, Error, Result};
use crate::poll::{readable, wait_any, wait_until};
use crate::process::Process;
use crate::process::spawn::{SpawnOptions, spawn};
use crate::user::profile;

const LOG_FILE: &str = "/run/spacelet/service.log";
/// The log is in memory, so it is emptied at this size.
const MAX_LOG_BYTES: u64 = 1 << 20;
const READY_TIMEOUT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a service with neither a port nor a readiness check is watched for a failure.
const DEFAULT_WAIT: Duration = Duration::from_secs(1);
/// How much of the log's end an error message quotes.
const QUOTED_BYTES: usize = 600;

/// Starts the service. Once this has succeeded, guest-init kills none of its processes.
pub fn start(cgroups: &Cgroups, daemon: &Daemon, wait_until_ready: bool) -> Result<()> {
    let mut running = RunningDaemon {
        log: File::options()
            .append(true)
            .create(true)
            .open(LOG_FILE)
            .context(format_args!("open {LOG_FILE}"))?,
        process: spawn_shell(cgroups, &daemon.command)?,
    };
    if wait_until_ready {
        running.wait_until_ready(cgroups, daemon)?;
    }
    let log_output = move || {
        while running.process.outputs.iter().any(Option::is_some) {
            running.log_output(None);
        }
        let _ = running.process.tree.reap();
        // Dropping the process would kill its descendants in the background.
        std::mem::forget(running.process);
    };
    std::thread::Builder::new()
        .spawn(log_output)
        .map(drop)
        .context("start logging the service")
}

fn spawn_shell(cgroups: &Cgroups, script: &str) -> Result<Process> {
    let profile = profile::current();
    let mut command = profile.command(profile.shell()?);
    command.args(["-c", "--", script]);
    let mut process = spawn(cgroups, command, SpawnOptions::default())?;
    process.stdin = None;
    Ok(process)
}

struct RunningDaemon {
    process: Process,
    log: File,
}

impl RunningDaemon {
    fn wait_until_ready(&mut self, cgroups: &Cgroups, daemon: &Daemon) -> Result<()> {
        let start = Instant::now();
        let min_wait = match (daemon.port, &daemon.ready) {
            (None, None) => DEFAULT_WAIT,
            _ => Duration::ZERO,
        };
        loop {
            let next_check = Instant::now() + POLL_INTERVAL;
            while Instant::now() < next_check {
                self.log_output(Some(next_check));
            }
            if wait_until(readable(&self.process.pidfd), Instant::now()) {
                self.check_exit()?;
            }
            if start.elapsed() >= min_wait && is_ready(cgroups, daemon, start + READY_TIMEOUT)? {
                return Ok(());
            }
            if start.elapsed() > READY_TIMEOUT {
                return Err(
                    self.failure(&format!("was not ready in {} s", READY_TIMEOUT.as_secs()))
                );
            }
        }
    }

    /// Reaps the main process, which may only end successfully and leave others running.
    fn check_exit(&mut self) -> Result<()> {
        match self.process.tree.reap().context("wait for the service")? {
            RunStatus::Code(0) if self.process.tree.cgroup.is_populated() => Ok(()),
            RunStatus::Code(code) => Err(self.failure(&format!("ended with status {code}"))),
            RunStatus::Signal(signal) => Err(self.failure(&format!("got signal {signal}"))),
            RunStatus::TimedOut | RunStatus::OutOfMemory => Err(self.failure("was killed")),
        }
    }

    /// Waits for output, and appends it to the log.
    fn log_output(&mut self, deadline: Option<Instant>) {
        let ready = wait_any(self.process.output_interests(true), deadline);
        self.process.read_ready_output(ready, |_, chunk| {
            if self
                .log
                .metadata()
                .is_ok_and(|log| log.len() > MAX_LOG_BYTES)
            {
                let _ = self.log.set_len(0);
            }
            let _ = self.log.write_all(&chunk);
        });
    }

    fn failure(&mut self, outcome: &str) -> Error {
        self.log_output(Some(Instant::now()));
        let log = fs::read(LOG_FILE).unwrap_or_default();
        let tail = String::from_utf8_lossy(&log[log.len().saturating_sub(QUOTED_BYTES)..]);
        let cause = match tail.trim() {
            "" => format!("it {outcome}"),
            output => format!("it {outcome}, after: {}", output.replace('\n', " ")),
        };
        Error::new("start the template's service", io::Error::other(cause))
    }
}

fn is_ready(cgroups: &Cgroups, daemon: &Daemon, deadline: Instant) -> Result<bool> {
    let listens = |port| {
        TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()
            || TcpStream::connect((Ipv6Addr::LOCALHOST, port)).is_ok()
    };
    if !daemon.port.is_none_or(listens) {
        return Ok(false);
    }
    let Some(check) = &daemon.ready else {
        return Ok(true);
    };
    let mut check = spawn_shell(cgroups, &format!("exec >/dev/null 2>&1\n{check}"))?;
    Ok(wait_until(readable(&check.pidfd), deadline)
        && matches!(check.tree.reap_and_kill_rest(), Ok(RunStatus::Code(0))))
}
