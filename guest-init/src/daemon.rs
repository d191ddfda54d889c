//! A template's service, which is started ahead of the snapshot.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use spacelet_protocol::{Daemon, Ending};

use crate::boot::make_folder;
use crate::error::{Context, Error, Result};
use crate::process::{Launcher, Process, wait_for};
use crate::profile;

const LOG: &str = "/run/spacelet/service.log";
/// It takes memory, so it is emptied at this size.
const LONGEST_LOG: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(300);
const POLL_EVERY: Duration = Duration::from_millis(100);
/// How long one with no sign of readiness is watched for a failure.
const PROBATION: Duration = Duration::from_secs(1);
const QUOTED_BYTES: usize = 600;

/// Starts it. It runs on, with all that it starts, until it ends by itself.
pub fn start(launcher: &Launcher, daemon: &Daemon, awaits_readiness: bool) -> Result<()> {
    make_folder("/run/spacelet")?;
    let log = File::options().append(true).create(true).open(LOG);
    let mut running = Running {
        log: log.context(format_args!("open {LOG}"))?,
        process: shell(launcher, &daemon.command)?,
    };
    if awaits_readiness {
        running.await_readiness(launcher, daemon)?;
    }
    let attend = move || {
        while running.process.outputs.iter().any(Option::is_some) {
            running.copy_output(None);
        }
        let _ = running.process.tree.reap();
        // Dropping it would kill what has gone into the background.
        std::mem::forget(running.process);
    };
    (std::thread::Builder::new().spawn(attend).map(drop)).context("attend the service")
}

fn shell(launcher: &Launcher, script: &str) -> Result<Process> {
    let profile = profile::current();
    let mut command = profile.command(profile.shell()?);
    command.args(["-c", "--", script]);
    let mut process = launcher.spawn(command, None)?;
    process.stdin = None;
    Ok(process)
}

struct Running {
    process: Process,
    log: File,
}

impl Running {
    fn await_readiness(&mut self, launcher: &Launcher, daemon: &Daemon) -> Result<()> {
        let start = Instant::now();
        let least = match (daemon.port, &daemon.ready) {
            (None, None) => PROBATION,
            _ => Duration::ZERO,
        };
        loop {
            let next = Instant::now() + POLL_EVERY;
            while let Some(left) = next.checked_duration_since(Instant::now()) {
                self.copy_output(Some(left));
            }
            if wait_for(&self.process.ended, PollFlags::IN, Instant::now()) {
                match self.process.tree.reap().context("wait for the service")? {
                    Ending::Code(0) if self.process.tree.cgroup.is_populated() => {}
                    Ending::Code(code) => {
                        return Err(self.failure(&format!("ended with status {code}")));
                    }
                    Ending::Signal(signal) => {
                        return Err(self.failure(&format!("got signal {signal}")));
                    }
                }
            }
            if start.elapsed() >= least && is_ready(launcher, daemon, start + PATIENCE)? {
                return Ok(());
            }
            if start.elapsed() > PATIENCE {
                return Err(self.failure(&format!("was not ready in {} s", PATIENCE.as_secs())));
            }
        }
    }

    /// Waits for some, and logs it.
    fn copy_output(&mut self, patience: Option<Duration>) {
        let open = self.process.outputs.iter().flatten();
        let mut open =
            Vec::from_iter(open.map(|it| PollFd::from_borrowed_fd(it.as_fd(), PollFlags::IN)));
        let _ = poll(
            &mut open,
            patience.and_then(|it| Timespec::try_from(it).ok()).as_ref(),
        );
        let mut bytes = [0; 16 << 10];
        for output in &mut self.process.outputs {
            match output.as_ref().map(|it| rustix::io::read(it, &mut bytes)) {
                None | Some(Err(Errno::AGAIN | Errno::INTR)) => {}
                Some(Ok(count @ 1..)) => {
                    if self.log.metadata().is_ok_and(|it| it.len() > LONGEST_LOG) {
                        let _ = self.log.set_len(0);
                    }
                    let _ = self.log.write_all(&bytes[..count]);
                }
                Some(_) => *output = None,
            }
        }
    }

    fn failure(&mut self, what: &str) -> Error {
        self.copy_output(Some(Duration::ZERO));
        let log = fs::read(LOG).unwrap_or_default();
        let tail = String::from_utf8_lossy(&log[log.len().saturating_sub(QUOTED_BYTES)..]);
        let cause = match tail.trim() {
            "" => format!("it {what}"),
            words => format!("it {what}, after: {}", words.replace('\n', " ")),
        };
        Error::new("start the template's service", io::Error::other(cause))
    }
}

fn is_ready(launcher: &Launcher, daemon: &Daemon, deadline: Instant) -> Result<bool> {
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
    let mut check = shell(launcher, &format!("exec >/dev/null 2>&1\n{check}"))?;
    Ok(wait_for(&check.ended, PollFlags::IN, deadline)
        && matches!(check.tree.finish(), Ok(Ending::Code(0))))
}
