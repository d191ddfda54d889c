//! A handle on one worker. The guest may have taken the worker over, so every wait has a timeout,
//! and all that the worker sends is bounded and escaped.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Signal, pidfd_send_signal};
use spacelet_error::{During, Error, Result, StopReason, lock, printable, printable_lines};
use spacelet_machine::memory::WorkingSet;
use spacelet_machine::snapshot::SnapshotFiles;
use tracing::debug;

use super::cgroup::Cgroup;
use super::process::DIED;
use super::zygote::Zygote;
use crate::ipc::{BestEffort, MessageSocket, receive, wait_for};
use crate::messages::{Command, Event, LayerFiles, PHASES, PhaseEnds, monotonic_nanos};

/// For a response that takes no work.
const SHORT_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const START_TIMEOUT: Duration = Duration::from_secs(60);
pub(super) const SAVE_TIMEOUT: Duration = Duration::from_secs(1800);
/// How soon a wait for a response notices that another thread has read the response.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A jailed process that runs one guest. Dropping this kills it, without waiting for its teardown.
#[derive(Debug)]
pub struct Worker {
    socket: MessageSocket,
    status: Mutex<Status>,
    /// Held from a command until its response.
    call_lock: Mutex<()>,
    /// The file that takes the guest's writes to its disk.
    pub(super) top_layer: Mutex<File>,
    /// The file that takes the guest's writes to zero-filled memory, until the first capture.
    pub(super) zero_fill: File,
    /// Says which parts of `top_layer` hold data, once the guest has ended.
    pub(super) final_map: File,
    /// Whether this process has ended the worker. It can be read without waiting for `status`.
    was_ended: AtomicBool,
    /// Set once the worker has started.
    pid: OnceLock<i32>,
    cgroup: Option<Cgroup>,
    /// The zygote that forked the worker.
    pub zygote: Arc<Zygote>,
}

/// What the worker's events have said so far.
#[derive(Debug, Default)]
struct Status {
    pidfd: Option<File>,
    phase_ends: Option<PhaseEnds>,
    response: Option<Event>,
    /// The reason, and the last of the console's output.
    stopped: Option<(StopReason, String)>,
}

impl Worker {
    pub(super) fn new(
        socket: MessageSocket,
        top_layer: File,
        zero_fill: File,
        final_map: File,
        cgroup: Option<Cgroup>,
        zygote: Arc<Zygote>,
    ) -> Self {
        Self {
            socket,
            status: Mutex::default(),
            call_lock: Mutex::default(),
            top_layer: Mutex::new(top_layer),
            zero_fill,
            final_map,
            was_ended: AtomicBool::new(false),
            pid: OnceLock::new(),
            cgroup,
            zygote,
        }
    }

    /// Waits for the worker's pidfd. Call it early, so that a lack of descriptors fails a new
    /// sandbox rather than one that is in use.
    pub fn wait_for_start(&self) -> Result<()> {
        let mut status = self.receive_until(SHORT_TIMEOUT, Status::has_started);
        if !status.has_started() {
            return Err(self.end_locked(&mut status, StopReason::Unresponsive));
        }
        Ok(())
    }

    /// Stops the whole process, or lets it go on.
    pub fn set_suspended(&self, is_suspended: bool) {
        let signal = if is_suspended {
            Signal::STOP
        } else {
            Signal::CONT
        };
        if let Some(pidfd) = &self.receive_until(SHORT_TIMEOUT, Status::has_started).pidfd {
            // This fails only if the worker is dead.
            let _ = pidfd_send_signal(pidfd, signal);
        }
    }

    /// Waits for the guest's first exit, and returns its time from `start`.
    pub fn time_to_first_exit(&self, start: Instant) -> Result<Duration> {
        self.phase_ends(start)
            .map(|[.., first_exit, _, _]| first_exit)
    }

    /// Waits for the end of all the [`PHASES`], and returns each one's time from `start`.
    pub fn phase_ends(&self, start: Instant) -> Result<[Duration; PHASES.len()]> {
        let mut status = self.receive_until(START_TIMEOUT, |status| status.phase_ends.is_some());
        let Some(ends) = status.phase_ends else {
            return Err(self.end_locked(&mut status, StopReason::Unresponsive));
        };
        // Read in this order, the two clocks can only overstate the result.
        let now = monotonic_nanos();
        let elapsed = start.elapsed();
        Ok(ends.map(|end| elapsed.saturating_sub(Duration::from_nanos(now.saturating_sub(end)))))
    }

    /// Pauses the guest, and has a snapshot of it written to `files`.
    pub fn save(&self, files: &SnapshotFiles) -> Result<()> {
        debug!("saving a worker's guest");
        self.raise_memory_limit()?;
        let page_map = self.page_map().ok();
        let command = Command::Save {
            state: files.state.as_fd(),
            memory: files.memory.as_fd(),
            disk_layers: files.layers.iter().map(File::as_fd).collect(),
            page_map: BestEffort(page_map.as_ref().map(File::as_fd)),
        };
        self.call(&command, SAVE_TIMEOUT).map(drop)
    }

    /// Allows for one more copy of the guest's memory.
    pub(super) fn raise_memory_limit(&self) -> Result<()> {
        self.cgroup
            .iter()
            .try_for_each(Cgroup::raise_memory_limit)
            .during("raise a worker's memory limit")
    }

    /// Pauses the guest, and finds what it has touched since its restore.
    pub fn working_set(&self, page_map: &File) -> Result<WorkingSet> {
        let page_map = page_map.as_fd();
        match self.call(&Command::GetWorkingSet { page_map }, START_TIMEOUT)? {
            Event::WorkingSet { set } => Ok(set),
            _ => Err(self.end(StopReason::Unresponsive)),
        }
    }

    /// Asks for the pages of the working set at index `set` to be copied and mapped. It is a hint.
    pub fn prefault(&self, set: u8) {
        let _ = self.send(&Command::Prefault { set });
    }

    /// Call this before the first rewind, with the `layers` that the worker was spawned from.
    pub fn prepare_rewind(&self, layers: Option<LayerFiles<BorrowedFd<'_>>>) -> Result<()> {
        let page_map = self.page_map()?;
        let page_map = page_map.as_fd();
        self.call(&Command::PrepareRewind { page_map, layers }, START_TIMEOUT)
            .map(drop)
    }

    /// Puts the guest back as it started, with `control` as its control connection. It stays paused
    /// until [`resume`](Self::resume).
    pub fn rewind(&self, control: UnixStream) -> Result<()> {
        let control = control.as_fd();
        self.call(&Command::Rewind { control }, SAVE_TIMEOUT)
            .map(drop)
    }

    /// Opens the worker's `pagemap`, which the jail keeps the worker from doing itself.
    pub fn page_map(&self) -> Result<File> {
        self.call(&Command::SetDumpable { dumpable: true }, SHORT_TIMEOUT)?;
        let opened = self
            .pid()
            .and_then(|pid| File::open(format!("/proc/{pid}/pagemap")));
        // A response also proves that the PID was still the worker's.
        self.call(&Command::SetDumpable { dumpable: false }, SHORT_TIMEOUT)?;
        opened.during("open a worker's page map")
    }

    /// The worker's PID in this namespace. Another process may get it once the worker has ended.
    pub(super) fn pid(&self) -> io::Result<i32> {
        self.learn_pid(&self.receive_until(START_TIMEOUT, Status::has_started));
        Ok(self.pid_if_started().ok_or(Errno::SRCH)?)
    }

    fn learn_pid(&self, status: &Status) {
        if self.pid.get().is_none()
            && let Some(pid) = status.pidfd.as_ref().and_then(pid_of)
        {
            _ = self.pid.set(pid);
        }
    }

    /// As [`pid`](Self::pid), but it takes no lock and doesn't wait.
    pub(super) fn pid_if_started(&self) -> Option<i32> {
        self.pid.get().copied()
    }

    /// Sends `command` and waits for the response. A worker that gives none is ended.
    pub(super) fn call(
        &self,
        command: &Command<BorrowedFd<'_>>,
        timeout: Duration,
    ) -> Result<Event> {
        let _guard = lock(&self.call_lock);
        let was_sent = self.send(command).is_ok();
        let deadline = Instant::now() + timeout;
        while was_sent && Instant::now() < deadline {
            // `status` is not locked meanwhile, so that a kill need not wait for a long save.
            let _ = wait_for(
                &self.socket.0,
                PollFlags::IN,
                Instant::now() + POLL_INTERVAL,
            );
            let mut status = lock(&self.status);
            if status.stopped.is_none() {
                self.receive_event(&mut status, Instant::now());
            }
            if let Some(response) = status.response.take() {
                return Ok(response);
            }
            if status.stopped.is_some() {
                break;
            }
        }
        Err(self.end(StopReason::Unresponsive))
    }

    /// Asks for `stream` to be joined to a vsock port of the guest.
    pub fn connect(&self, port: u32, stream: UnixStream) -> io::Result<()> {
        self.send(&Command::Connect {
            port,
            stream: BestEffort(Some(stream.as_fd())),
        })
    }

    pub(super) fn send(&self, command: &Command<BorrowedFd<'_>>) -> io::Result<()> {
        let deadline = Instant::now() + SHORT_TIMEOUT;
        loop {
            match self.socket.send(command) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    wait_for(&self.socket.0, PollFlags::OUT, deadline)?;
                }
                result => return result,
            }
        }
    }

    /// Waits up to five seconds for the guest to end by itself.
    pub fn wait_for_end(&self) {
        drop(self.receive_until(SHORT_TIMEOUT, |_| false));
    }

    /// Whether the worker has ended. This never blocks.
    pub fn has_ended(&self) -> bool {
        self.was_ended.load(Ordering::SeqCst)
            || wait_for(&self.socket.0, PollFlags::RDHUP, Instant::now()).is_ok()
    }

    /// Fails if the worker has ended.
    pub fn check_alive(&self) -> Result<()> {
        if self.has_ended() {
            return Err(self.end(StopReason::Killed));
        }
        Ok(())
    }

    /// Ends the worker for `reason`. If it has ended already, the error has the earlier reason.
    pub fn end(&self, reason: StopReason) -> Error {
        self.end_locked(&mut lock(&self.status), reason)
    }

    /// Kills the worker, and waits until the host has torn it down.
    pub fn kill_and_wait(&self) {
        let status = self.receive_until(SHORT_TIMEOUT, Status::has_started);
        status.kill();
        if let Some(pidfd) = &status.pidfd {
            let _ = wait_for(pidfd, PollFlags::IN, Instant::now() + SHORT_TIMEOUT);
        }
    }

    fn end_locked(&self, status: &mut Status, requested: StopReason) -> Error {
        let was_ended = self.was_ended.swap(true, Ordering::SeqCst);
        if status.stopped.is_none() {
            // Ask before killing, to get the console's output.
            let _ = self.socket.send(&Command::<File>::Stop);
            self.receive_locked(status, SHORT_TIMEOUT, |_| false);
            if let Some((reason @ StopReason::Killed, _)) = &mut status.stopped {
                *reason = requested.clone();
            }
        }
        status.kill();
        let (reason, console) = status
            .stopped
            .get_or_insert((requested, String::new()))
            .clone();
        if !was_ended {
            debug!(%reason, "a worker has stopped");
        }
        Error::stopped(reason, console)
    }

    /// Receives events until `is_done`, the worker's end or the timeout.
    fn receive_until(
        &self,
        timeout: Duration,
        is_done: fn(&Status) -> bool,
    ) -> MutexGuard<'_, Status> {
        let mut status = lock(&self.status);
        self.receive_locked(&mut status, timeout, is_done);
        status
    }

    fn receive_locked(&self, status: &mut Status, timeout: Duration, is_done: fn(&Status) -> bool) {
        let deadline = Instant::now() + timeout;
        while status.stopped.is_none() && !is_done(status) && Instant::now() < deadline {
            self.receive_event(status, deadline);
        }
    }

    fn receive_event(&self, status: &mut Status, deadline: Instant) {
        let socket = &self.socket.0;
        let failure = match wait_for(socket, PollFlags::IN, deadline).and_then(|()| receive(socket))
        {
            Ok(Some(event)) => {
                status.apply(event);
                self.learn_pid(status);
                return;
            }
            Err(error) if error.kind() == io::ErrorKind::TimedOut => return,
            Ok(None) => format!("its worker process {DIED}"),
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                "this process has too many files open".into()
            }
            Err(error) => format!("its worker process is unintelligible: {error}"),
        };
        status.stopped = Some((StopReason::HostFailure(failure), String::new()));
    }
}

fn pid_of(pidfd: &File) -> Option<i32> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?;
    info.lines()
        .find_map(|line| line.strip_prefix("Pid:\t")?.parse().ok())
        .filter(|pid| *pid > 0)
}

impl Status {
    fn has_started(&self) -> bool {
        self.pidfd.is_some()
    }

    fn apply(&mut self, event: Event) {
        match event {
            // Only the first pidfd counts: a later one could name another process.
            Event::Started { pidfd } => self.pidfd = self.pidfd.take().or(Some(pidfd)),
            Event::FirstExit { phase_ends } => {
                self.phase_ends = self.phase_ends.or(Some(phase_ends))
            }
            Event::Done | Event::WorkingSet { .. } | Event::Failed { .. } => {
                self.response = Some(event)
            }
            Event::Stopped {
                mut reason,
                console,
            } => {
                if let StopReason::Misbehaved(text) | StopReason::HostFailure(text) = &mut reason {
                    *text = printable(text);
                }
                self.stopped = Some((reason, printable_lines(&console)));
            }
        }
    }

    fn kill(&self) {
        if let Some(pidfd) = &self.pidfd {
            // This fails only if the worker is dead already.
            let _ = pidfd_send_signal(pidfd, Signal::KILL);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.receive_until(SHORT_TIMEOUT, Status::has_started)
            .kill();
        debug!("dropped a worker");
    }
}
