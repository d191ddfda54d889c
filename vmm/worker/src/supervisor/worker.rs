//! A handle on one worker. Its guest may have taken it over, so nothing here waits on it for long,
//! and all that it says is bounded and escaped.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Signal, pidfd_send_signal};
use spacelet_error::{During, Error, Result, StopReason, lock, printable, printable_lines};
use spacelet_machine::memory::WorkingSet;
use spacelet_machine::snapshot::SnapshotFiles;

use super::Zygote;
use super::cgroup::Cgroup;
use super::process::DIED;
use crate::link::{Link, wait_for};
use crate::messages::{Command, Event, PHASES, monotonic_nanos};

/// For an answer that takes no work.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);
pub(super) const START_PATIENCE: Duration = Duration::from_secs(60);
pub(super) const SAVE_PATIENCE: Duration = Duration::from_secs(1800);
/// How soon a wait for an answer notices that another thread has read it.
const GLANCE: Duration = Duration::from_millis(50);

/// Dropping it kills the worker, without waiting for its teardown.
#[derive(Debug)]
pub struct Worker {
    link: Link,
    heard: Mutex<Heard>,
    /// Held from a command to its answer.
    asking: Mutex<()>,
    /// The file that takes the guest's writes to its disk.
    pub(super) top_layer: Mutex<File>,
    /// The file that takes its writes to blank memory, up to its first capture.
    pub(super) growth: File,
    /// Says which parts of `top_layer` hold data, once the guest has ended.
    pub(super) final_map: File,
    /// Whether this process has ended it, which can be asked without waiting for `heard`.
    was_ended: AtomicBool,
    cgroup: Option<Cgroup>,
    /// The zygote that forked it.
    pub zygote: Arc<Zygote>,
}

#[derive(Debug, Default)]
struct Heard {
    pidfd: Option<OwnedFd>,
    first_exit: Option<[u64; PHASES.len()]>,
    answer: Option<Event>,
    end: Option<(StopReason, String)>,
}

impl Worker {
    pub(super) fn new(
        link: Link,
        top_layer: File,
        growth: File,
        final_map: File,
        cgroup: Option<Cgroup>,
        zygote: Arc<Zygote>,
    ) -> Self {
        Self {
            link,
            heard: Mutex::default(),
            asking: Mutex::default(),
            top_layer: Mutex::new(top_layer),
            growth,
            final_map,
            was_ended: AtomicBool::new(false),
            cgroup,
            zygote,
        }
    }

    /// Takes in its pidfd now, while a lack of descriptors can cost only a sandbox that is new.
    pub fn meet(&self) -> Result<()> {
        let mut heard = lock(&self.heard);
        self.listen(&mut heard, PATIENCE, |heard| heard.pidfd.is_some());
        match heard.pidfd {
            Some(_) => Ok(()),
            None => Err(self.end_locked(&mut heard, StopReason::Unresponsive)),
        }
    }

    /// The time from `start` to the guest's first exit, waiting for that if need be.
    pub fn time_to_first_exit(&self, start: Instant) -> Result<Duration> {
        self.phase_ends(start)
            .map(|[.., first_exit, _, _]| first_exit)
    }

    /// The time from `start` to the end of each of the [`PHASES`], waiting for them if need be.
    pub fn phase_ends(&self, start: Instant) -> Result<[Duration; PHASES.len()]> {
        let mut heard = lock(&self.heard);
        self.listen(&mut heard, START_PATIENCE, |heard| {
            heard.first_exit.is_some()
        });
        let Some(ends) = heard.first_exit else {
            return Err(self.end_locked(&mut heard, StopReason::Unresponsive));
        };
        // Read in this order, the two clocks can only overstate the result.
        let (now, elapsed) = (monotonic_nanos(), start.elapsed());
        Ok(ends.map(|at| elapsed.saturating_sub(Duration::from_nanos(now.saturating_sub(at)))))
    }

    /// Pauses the guest, and has it written to `files`.
    pub fn save(&self, files: &SnapshotFiles) -> Result<()> {
        self.make_room_for_a_copy()?;
        let page_map = self.page_map().ok();
        let files = Vec::from_iter(files.all().chain(&page_map).map(AsFd::as_fd));
        self.ask(&Command::Save, &files, SAVE_PATIENCE).map(drop)
    }

    pub(super) fn make_room_for_a_copy(&self) -> Result<()> {
        (self.cgroup.iter().try_for_each(Cgroup::make_room)).during("raise a worker's memory limit")
    }

    /// Pauses the guest, and finds what it has touched since its restore.
    pub fn working_set(&self, page_map: &File) -> Result<WorkingSet> {
        match self.ask(&Command::Survey, &[page_map.as_fd()], START_PATIENCE)? {
            Event::Surveyed(set) => Ok(set),
            _ => Err(self.end(StopReason::Unresponsive)),
        }
    }

    /// Opens the worker's `pagemap`, which the jail keeps it from doing itself.
    pub fn page_map(&self) -> Result<File> {
        self.ask(&Command::Expose(true), &[], PATIENCE)?;
        let opened = (self.pid()).and_then(|pid| File::open(format!("/proc/{pid}/pagemap")));
        // An answer also shows that the number was still the worker's.
        self.ask(&Command::Expose(false), &[], PATIENCE)?;
        opened.during("open a worker's page map")
    }

    /// The worker's number here, which is another process's once the worker has ended.
    pub(super) fn pid(&self) -> io::Result<i32> {
        let mut heard = lock(&self.heard);
        self.listen(&mut heard, START_PATIENCE, |heard| heard.pidfd.is_some());
        let pidfd = heard.pidfd.as_ref().ok_or(Errno::SRCH)?.as_raw_fd();
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{pidfd}"))?;
        let pid = info.lines().find_map(|line| line.strip_prefix("Pid:\t"));
        let pid = pid.and_then(|pid| pid.parse().ok()).filter(|pid| *pid > 0);
        Ok(pid.ok_or(Errno::SRCH)?)
    }

    /// Sends `command` and waits for its answer. A worker that gives none is ended.
    pub(super) fn ask(
        &self,
        command: &Command,
        files: &[BorrowedFd<'_>],
        time: Duration,
    ) -> Result<Event> {
        let _asking = lock(&self.asking);
        let (sent, deadline) = (self.tell(command, files).is_ok(), Instant::now() + time);
        while sent && Instant::now() < deadline {
            // Without the lock, so that a kill need not wait for a long save.
            let _ = wait_for(&self.link.0, PollFlags::IN, Instant::now() + GLANCE);
            let mut heard = lock(&self.heard);
            if heard.end.is_none() {
                self.hear_one(&mut heard, Instant::now());
            }
            match heard.answer.take() {
                Some(answer) => return Ok(answer),
                None if heard.end.is_some() => break,
                None => {}
            }
        }
        Err(self.end(StopReason::Unresponsive))
    }

    /// Asks for `stream` to be joined to a vsock port of the guest.
    pub fn connect(&self, port: u32, stream: UnixStream) -> io::Result<()> {
        self.tell(&Command::Connect(port), &[stream.as_fd()])
    }

    pub(super) fn tell(&self, command: &Command, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.link.send(command, files) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    wait_for(&self.link.0, PollFlags::OUT, deadline)?;
                }
                result => return result,
            }
        }
    }

    /// Gives the guest a moment to end by itself.
    pub fn await_end(&self) {
        self.listen(&mut lock(&self.heard), PATIENCE, |_| false);
    }

    /// It never waits.
    pub fn has_ended(&self) -> bool {
        self.was_ended.load(Ordering::SeqCst)
            || wait_for(&self.link.0, PollFlags::RDHUP, Instant::now()).is_ok()
    }

    /// Fails if the worker has ended.
    pub fn check_alive(&self) -> Result<()> {
        if self.has_ended() {
            return Err(self.end(StopReason::Killed));
        }
        Ok(())
    }

    /// Ends the worker for `reason`. If it has ended already, the error has the true reason.
    pub fn end(&self, reason: StopReason) -> Error {
        self.end_locked(&mut lock(&self.heard), reason)
    }

    /// Kills the worker, and waits until the host has torn it down.
    pub fn kill_and_wait(&self) {
        let heard = self.kill();
        if let Some(pidfd) = &heard.pidfd {
            let _ = wait_for(pidfd, PollFlags::IN, Instant::now() + PATIENCE);
        }
    }

    fn kill(&self) -> MutexGuard<'_, Heard> {
        let mut heard = lock(&self.heard);
        self.listen(&mut heard, PATIENCE, |heard| heard.pidfd.is_some());
        heard.kill();
        heard
    }

    fn end_locked(&self, heard: &mut Heard, ours: StopReason) -> Error {
        self.was_ended.store(true, Ordering::SeqCst);
        if heard.end.is_none() {
            // Asked first, for the sake of its console.
            let _ = self.link.send(&Command::Stop, &[]);
            self.listen(heard, PATIENCE, |_| false);
            if let Some((reason @ StopReason::Killed, _)) = &mut heard.end {
                *reason = ours.clone();
            }
        }
        heard.kill();
        let (reason, console) = heard.end.get_or_insert((ours, String::new())).clone();
        Error::stopped(reason, console)
    }

    /// Takes in events until `enough`, the worker's end or the deadline.
    fn listen(&self, heard: &mut Heard, patience: Duration, enough: impl Fn(&Heard) -> bool) {
        let deadline = Instant::now() + patience;
        while heard.end.is_none() && !enough(heard) && Instant::now() < deadline {
            self.hear_one(heard, deadline);
        }
    }

    fn hear_one(&self, heard: &mut Heard, deadline: Instant) {
        match wait_for(&self.link.0, PollFlags::IN, deadline).and_then(|()| self.link.receive()) {
            Ok(Some((event, files))) => heard.note(event, files),
            Ok(None) => heard.fail(format!("its worker process {DIED}")),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {}
            Err(error) => heard.fail(format!("its worker process is unintelligible: {error}")),
        }
    }
}

impl Heard {
    fn note(&mut self, event: Event, mut files: Vec<OwnedFd>) {
        match event {
            // Only the first counts: a later one could name another process.
            Event::Started if self.pidfd.is_none() => {
                self.pidfd = files.pop();
                if self.pidfd.is_none() {
                    self.fail("this process has too many files open".into());
                }
            }
            Event::Started => {}
            Event::FirstExit(at) => self.first_exit = self.first_exit.or(Some(at)),
            Event::Done | Event::Surveyed(_) | Event::Failed(_) => self.answer = Some(event),
            Event::Stopped { reason, console } => {
                let reason = match reason {
                    StopReason::Misbehaved(text) => StopReason::Misbehaved(printable(&text)),
                    StopReason::HostFailure(text) => StopReason::HostFailure(printable(&text)),
                    without_text => without_text,
                };
                self.end = Some((reason, printable_lines(&console)));
            }
        }
    }

    fn fail(&mut self, how: String) {
        self.end = Some((StopReason::HostFailure(how), String::new()));
    }

    fn kill(&self) {
        if let Some(pidfd) = &self.pidfd {
            // It fails only if the worker is dead already.
            let _ = pidfd_send_signal(pidfd, Signal::KILL);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        drop(self.kill());
    }
}
