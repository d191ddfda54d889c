//! One Firecracker process: its API, and the listener in its guest.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde_json::{Value, json};
use spacelet_vmm::Language;
use tempfile::TempDir;

use crate::error::{During, Error, Result, check};
use crate::jobs::{Job, RUN_TIMEOUT};
use crate::staging::Executable;

/// These are relative to the process's own folder, so that clones of one snapshot don't collide.
pub(super) const VSOCK: &str = "vsock";
/// The guest's listener connects here once it has started.
const BOOT_SOCKET: &str = "vsock_1";
const API: &str = "api";
const CONFIG: &str = "config.json";
const LOG: &str = "log";
const LISTENER_PORT: u32 = 5;
/// Firecracker doesn't signal when its API socket is ready, so the socket is tried this often.
const RETRY_INTERVAL: Duration = Duration::from_micros(50);

/// A command and its folder, made ready before the clock starts.
pub(super) struct PreparedProcess {
    command: Command,
    folder: TempDir,
    boot_listener: Option<UnixListener>,
}

/// Dropping it kills the process, and waits for its end.
pub(crate) struct Process {
    child: Child,
    folder: TempDir,
    boot_listener: Option<UnixListener>,
}

impl PreparedProcess {
    /// The process will boot `config` if there is one.
    pub(super) fn new(binary: &Executable, config: Option<&Value>, with_api: bool) -> Result<Self> {
        let prepare = || {
            let folder = TempDir::with_prefix("spacelet-bench-")?;
            let log = File::create(folder.path().join(LOG))?;
            let mut command = binary.command();
            command
                .current_dir(&folder)
                .env_clear()
                .args(["--level", "Error"])
                .stdin(Stdio::null())
                .stdout(log.try_clone()?)
                .stderr(log);
            if with_api {
                command.args(["--api-sock", API]);
            } else {
                command.arg("--no-api");
            }
            let mut boot_listener = None;
            if let Some(config) = config {
                fs::write(folder.path().join(CONFIG), config.to_string())?;
                command.args(["--config-file", CONFIG]);
                boot_listener = Some(UnixListener::bind(folder.path().join(BOOT_SOCKET))?);
            }
            io::Result::Ok(Self {
                command,
                folder,
                boot_listener,
            })
        };
        prepare().during("make a folder for Firecracker")
    }

    pub(super) fn spawn(mut self) -> Result<Process> {
        Ok(Process {
            child: self.command.spawn().during("start Firecracker")?,
            folder: self.folder,
            boot_listener: self.boot_listener,
        })
    }
}

impl Process {
    pub(super) fn await_api(&mut self) -> Result<UnixStream> {
        let path = self.folder.path().join(API);
        let deadline = Instant::now() + RUN_TIMEOUT;
        for attempt in 1u64.. {
            if let Ok(stream) = UnixStream::connect(&path) {
                return Ok(stream);
            }
            let has_ended = attempt % 1000 == 0 && !matches!(self.child.try_wait(), Ok(None));
            if has_ended || Instant::now() > deadline {
                break;
            }
            thread::sleep(RETRY_INTERVAL);
        }
        Err(self.failure("opened no API socket"))
    }

    /// Sends a request such as `PUT /actions`, whose right answer has no body.
    pub(super) fn request(&self, mut api: &UnixStream, line: &str, body: &Value) -> Result<()> {
        let body = body.to_string();
        let length = body.len();
        let request = format!("{line} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{body}");
        let mut answer = [0; 2048];
        let length = api
            .set_read_timeout(Some(RUN_TIMEOUT))
            .and_then(|()| api.write_all(request.as_bytes()))
            .and_then(|()| api.read(&mut answer))
            .map_err(|error| self.failure(&format!("gave no answer to {line} ({error})")))?;
        match String::from_utf8_lossy(&answer[..length]) {
            answer if answer.starts_with("HTTP/1.1 204") => Ok(()),
            answer => Err(self.failure(&format!("answered {line} with {answer:?}"))),
        }
    }

    /// Waits until the guest's listener connects to the host.
    pub(super) fn await_boot(&mut self) -> Result<()> {
        let wait = |boot_listener: UnixListener| {
            let pidfd = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?;
            let mut watched = [
                PollFd::new(&boot_listener, PollFlags::IN),
                PollFd::new(&pidfd, PollFlags::IN),
            ];
            poll(&mut watched, Timespec::try_from(RUN_TIMEOUT).ok().as_ref())?;
            io::Result::Ok(watched[0].revents().contains(PollFlags::IN))
        };
        match self.boot_listener.take().map(wait) {
            Some(Ok(true)) => Ok(()),
            _ => Err(self.failure("did not boot its guest")),
        }
    }

    /// Opens a stream to a port of the guest. `first_bytes` go at once, to save a round trip.
    pub(crate) fn connect(
        &self,
        port: u32,
        first_bytes: &str,
    ) -> io::Result<BufReader<UnixStream>> {
        let mut stream = UnixStream::connect(self.folder.path().join(VSOCK))?;
        stream.set_read_timeout(Some(RUN_TIMEOUT))?;
        stream.write_all(format!("CONNECT {port}\n{first_bytes}").as_bytes())?;
        let mut reader = BufReader::new(stream);
        let mut line = String::new();
        reader.read_line(&mut line)?;
        if line.starts_with("OK ") {
            Ok(reader)
        } else {
            Err(io::ErrorKind::ConnectionRefused.into())
        }
    }

    /// Gives `code` to the listener, and returns the stream on which its output will come.
    pub(crate) fn submit(&self, code: &str) -> Result<BufReader<UnixStream>> {
        self.connect(LISTENER_PORT, &format!("{code}\0"))
            .map_err(|error| self.failure(&format!("did not reach its guest ({error})")))
    }

    /// Runs `code`. Returns when the guest's kernel accepted the connection, and the output.
    pub(super) fn call(&self, code: &str) -> Result<(Instant, Vec<u8>)> {
        let mut stream = self.submit(code)?;
        let accepted = Instant::now();
        let mut output = Vec::new();
        stream
            .read_until(0, &mut output)
            .map_err(|error| self.failure(&format!("gave no result ({error})")))?;
        output.pop_if(|last| *last == 0);
        Ok((accepted, output))
    }

    /// Returns when the guest's kernel accepted the connection, and when the right result came.
    pub(crate) fn run(&self, job: &Job) -> Result<[Instant; 2]> {
        let (accepted, output) = match job.language {
            Language::Bash => self.call(&helper_call("run_bash", &json!([job.code])))?,
            _ => self.call(job.code)?,
        };
        let instants = [accepted, Instant::now()];
        let what = format_args!("Firecracker's {:?}", job.name);
        check(what, &output, job.output).map(|()| instants)
    }

    fn failure(&self, what: &str) -> Error {
        let log = fs::read(self.folder.path().join(LOG)).unwrap_or_default();
        let end = String::from_utf8_lossy(&log[log.len().saturating_sub(500)..]);
        Error::Firecracker(format!("{what}; its log ended with {:?}", end.trim()))
    }
}

/// Python code that calls a function of `warm_up.py`. JSON's strings and lists are Python's too.
pub(super) fn helper_call(function: &str, arguments: &Value) -> String {
    format!("import warm_up; warm_up.{function}(*{arguments})")
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
