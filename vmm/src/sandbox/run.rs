//! One run of a program: feeds its input, caps its output, and enforces its deadline.

use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use spacelet_error::{During, Error, Result};
use spacelet_protocol::MAX_CHUNK;
use spacelet_protocol::RunStatus;
use spacelet_protocol::control::{Exit, INPUT_WINDOW, Request, Response};
use spacelet_proxy::Proxy;
use spacelet_worker::ipc::wait_for;
use tracing::debug;

use super::call::ControlCall;
use super::guest::{ConnectionFault, Guest};
use super::mode::Wait;
use super::program::{Outcome, Program, Status};
use super::watchdog::{Watchdog, cpu_time};
use super::working_sets::Workload;

/// `sinks` take standard output and standard error. With `stdin`, `wait` must be `Block`.
pub(super) async fn run(
    guest: &Arc<Guest>,
    proxy: &Proxy,
    wait: Wait,
    program: &Program,
    stdin: Option<BorrowedFd<'_>>,
    sinks: [impl Write; 2],
) -> Result<Outcome> {
    let has_input = stdin.is_some() || !program.input.is_empty();
    let request = Request::Run(program.request(has_input)?);
    let call = ControlCall::begin(guest, wait).await;
    debug!(parent: guest.span(), timeout = ?program.timeout, "running a program");
    if !guest
        .control()
        .has_run_program
        .swap(true, Ordering::Relaxed)
    {
        guest.prefault(Workload::of_program(program));
    }
    let cpu_start = cpu_time(guest);
    call.send(&request).await?;

    let mut relay = Relay {
        watchdog: Watchdog::start(guest, program, cpu_start),
        call,
        input: Input {
            bytes: &program.input,
            file: stdin,
            window: INPUT_WINDOW,
            has_ended: !has_input,
        },
        outputs: sinks.map(|sink| CappedSink {
            sink,
            remaining: program.output_limit,
        }),
        truncated: false,
        peak_memory: None,
        local_error: None,
    };
    // The input goes ahead of the guest's first response too. The wait comes before the relay's
    // loop because that polls the socket, which no other thread may read meanwhile.
    let exit = async {
        relay.send_ready_input().await?;
        guest.wait_for_resume(wait, None).await?;
        relay.until_exit().await
    }
    .await;
    let denied = proxy.take_denials();
    if let Some(error) = relay.local_error {
        return Err(error);
    }
    let exit = exit?;
    let status = match exit.status {
        // Only the host knows whether a limit was reached, whatever the guest claims.
        RunStatus::TimedOut | RunStatus::OutOfMemory => RunStatus::Signal(libc::SIGKILL as u8),
        reported => reported,
    };
    let kill_reason = relay.watchdog.kill_reason();
    let status = match kill_reason {
        // The time has been used, even if the guest says that the program exited first.
        Some(Status::CpuTimedOut) => Status::CpuTimedOut,
        _ => Status::from_protocol(
            status.with_kill_reason(kill_reason.is_some(), || exit.out_of_memory),
        ),
    };
    debug!(parent: guest.span(), ?status, "the program has ended");
    Ok(Outcome {
        status,
        truncated: relay.truncated,
        memory_ran_out: exit.out_of_memory,
        disk_full: exit.disk_full,
        denied,
        cpu_time: cpu_time(guest).saturating_sub(cpu_start),
        peak_memory: relay.peak_memory,
    })
}

/// What is left to send: `bytes`, and then all of `file`.
struct Input<'a> {
    bytes: &'a [u8],
    file: Option<BorrowedFd<'a>>,
    /// How many more bytes the guest accepts.
    window: usize,
    has_ended: bool,
}

impl Input<'_> {
    /// The next chunk, which is empty at the end. `None` if none can be sent yet. It never blocks.
    fn next_chunk(&mut self) -> io::Result<Option<Vec<u8>>> {
        if !self.is_wanted() {
            return Ok(None);
        }
        let limit = self.window.min(MAX_CHUNK);
        let chunk = match self.file {
            Some(file) if self.bytes.is_empty() => {
                if wait_for(file, PollFlags::IN, Instant::now()).is_err() {
                    return Ok(None);
                }
                let mut chunk = vec![0; limit];
                match rustix::io::read(file, &mut chunk) {
                    Ok(count) => chunk.truncate(count),
                    Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                    Err(error) => return Err(error.into()),
                }
                chunk
            }
            _ => {
                let chunk = self.bytes.split_off(..limit.min(self.bytes.len()));
                chunk.unwrap_or_default().to_vec()
            }
        };
        self.window -= chunk.len();
        self.has_ended = chunk.is_empty();
        Ok(Some(chunk))
    }

    fn is_wanted(&self) -> bool {
        !self.has_ended && self.window > 0
    }
}

struct CappedSink<W> {
    sink: W,
    remaining: u64,
}

struct Relay<'a, W> {
    /// Dropped before `call`, which lets the next operation begin.
    watchdog: Watchdog,
    call: ControlCall,
    input: Input<'a>,
    outputs: [CappedSink<W>; 2],
    truncated: bool,
    peak_memory: Option<u64>,
    /// The first failure of the caller's input or sinks.
    local_error: Option<Error>,
}

impl<W: Write> Relay<'_, W> {
    async fn until_exit(&mut self) -> Result<Exit> {
        loop {
            match self.next_response().await? {
                Some(Response::Stdout(bytes)) => self.write(0, &bytes).await?,
                Some(Response::Stderr(bytes)) => self.write(1, &bytes).await?,
                Some(Response::InputTaken(count)) => {
                    self.input.window = INPUT_WINDOW.min(self.input.window + count as usize);
                }
                Some(Response::PeakMemory(bytes)) => self.peak_memory = Some(bytes),
                Some(Response::Exited(exit)) => return Ok(exit),
                Some(_) => {
                    return Err(self
                        .call
                        .end_guest(ConnectionFault::UNEXPECTED_MESSAGE)
                        .await);
                }
                None => {}
            }
            self.send_ready_input().await?;
        }
    }

    /// Waits for the guest, or returns `None` if the caller's input may have become readable.
    async fn next_response(&mut self) -> Result<Option<Response>> {
        let Some(file) = self.input.file.filter(|_| self.input.is_wanted()) else {
            return self.call.receive_until(None).await;
        };
        let response = self.call.receive_until(Some(Instant::now())).await?;
        if response.is_none() {
            let mut sources = [
                PollFd::new(&self.call.connection.socket, PollFlags::IN),
                PollFd::new(&file, PollFlags::IN),
            ];
            let _ = poll(&mut sources, None);
        }
        Ok(response)
    }

    async fn send_ready_input(&mut self) -> Result<()> {
        loop {
            let request = match self.input.next_chunk().during("read the program's input") {
                Ok(None) => return Ok(()),
                Ok(Some(chunk)) if chunk.is_empty() => Request::InputEnd,
                Ok(Some(chunk)) => Request::Input(chunk.into()),
                Err(error) => return self.abandon(error).await,
            };
            self.call.send(&request).await?;
        }
    }

    async fn write(&mut self, stream: usize, bytes: &[u8]) -> Result<()> {
        let CappedSink { sink, remaining } = &mut self.outputs[stream];
        let kept = &bytes[..(bytes.len() as u64).min(*remaining) as usize];
        *remaining -= kept.len() as u64;
        self.truncated |= kept.len() < bytes.len();
        if kept.is_empty() || self.local_error.is_some() {
            return Ok(());
        }
        let written = self
            .watchdog
            .in_sink(|| sink.write_all(kept).and_then(|()| sink.flush()));
        match written.during("write the program's output") {
            Ok(()) => Ok(()),
            Err(error) => self.abandon(error).await,
        }
    }

    /// Kills the program. The relay still reads to its exit, so that the sandbox stays usable.
    async fn abandon(&mut self, error: Error) -> Result<()> {
        self.local_error.get_or_insert(error);
        self.input.has_ended = true;
        self.call.send(&Request::Kill).await
    }
}
