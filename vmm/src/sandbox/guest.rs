//! A guest in its worker process, with its control connection. Any fault on that connection ends
//! the guest.

use std::convert::identity;
use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::ops::Deref;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Instant;

use spacelet_error::{During, Error, Result, StopReason, lock};
use spacelet_protocol::SERVICE_PORT;
use spacelet_protocol::control::{Request, Response};
use spacelet_worker::ipc::MessageSocket;
use spacelet_worker::messages::Preparation;
use spacelet_worker::supervisor::{Worker, Zygote};
use tokio::sync::{Mutex, OnceCell};
use tracing::instrument::Instrumented;
use tracing::{Instrument, Span, debug, debug_span};

use super::connection::{Connection, append_frame};
use super::mode::{Wait, sandbox_dropped};
use super::working_sets::Workload;
use crate::util::{random_bytes, unix_time};

pub(super) const CONNECT_ACTION: &str = "reach the sandbox";

#[derive(Debug)]
pub(super) struct Guest {
    pub(super) id: String,
    /// The wrapper holds the sandbox's span, and drops the worker inside it.
    worker: Instrumented<Worker>,
    /// Replaced by each rewind.
    control: std::sync::Mutex<Arc<Control>>,
    /// Held for each operation on the control connection.
    pub(super) control_lock: Arc<Mutex<()>>,
    /// The workloads whose working sets the worker has. `None` if it is to get no more.
    prefaulted: std::sync::Mutex<Option<Vec<Workload>>>,
}

/// A guest's control connection, from its start or a rewind until the next rewind.
#[derive(Debug)]
pub(super) struct Control {
    pub(super) connection: Arc<Connection>,
    /// How many rewinds came before it.
    pub(super) rewinds: u64,
    /// Whether a request to resume was sent ahead of the restore. Its response then comes before
    /// the response of the first operation.
    resume_sent_ahead: bool,
    /// When guest-init's response to the request to resume was read.
    pub(super) resumed_at: OnceCell<Instant>,
    /// Only the first program gets a warm interpreter, whose pages a working set names.
    pub(super) has_run_program: AtomicBool,
}

/// A guest that is starting or running, and belongs to no sandbox yet.
#[derive(Debug)]
pub(super) struct NewGuest {
    pub(super) guest: Arc<Guest>,
    /// The worker passes the guest's outbound connections over this socket.
    pub(super) outbound: MessageSocket,
}

impl NewGuest {
    /// Restores the zygote's own snapshot, with the working set of `workload`.
    pub(super) fn restore(zygote: &Arc<Zygote>, workload: Workload) -> Result<Self> {
        let new = Self::restore_with(zygote, workload.preparation())?;
        *lock(&new.guest.prefaulted) = Some(vec![workload]);
        Ok(new)
    }

    /// Restores the zygote's own snapshot, with no working set but that of `preparation`.
    pub(super) fn restore_with(zygote: &Arc<Zygote>, preparation: Preparation) -> Result<Self> {
        Self::spawn(new_id()?, Some(resume_request()?), |first_bytes| {
            zygote.spawn(first_bytes, preparation)
        })
    }

    /// Starts a guest, which will find `resume` waiting on its control connection. `spawn_worker`
    /// gets the bytes of that request.
    pub(super) fn spawn(
        id: String,
        resume: Option<Request>,
        spawn_worker: impl FnOnce(&[u8]) -> Result<(Worker, UnixStream, MessageSocket)>,
    ) -> Result<Self> {
        // It has no parent, since a sandbox outlives the request or the sandbox that starts it.
        let span = debug_span!(parent: None, "sandbox", %id).entered();
        let mut first_bytes = Vec::new();
        if let Some(request) = &resume {
            append_frame(request, &mut first_bytes)?;
        }
        let (worker, control, outbound) = spawn_worker(&first_bytes)?;
        let control = Arc::new(Control {
            connection: Connection::new(control)?,
            rewinds: 0,
            resume_sent_ahead: resume.is_some(),
            resumed_at: OnceCell::new(),
            has_run_program: false.into(),
        });
        let guest = Arc::new(Guest {
            id,
            control: control.into(),
            worker: worker.instrument(span.exit()),
            control_lock: Arc::default(),
            prefaulted: None.into(),
        });
        Ok(Self { guest, outbound })
    }
}

impl Guest {
    pub(super) fn worker(&self) -> &Worker {
        self.worker.inner()
    }

    pub(super) fn span(&self) -> &Span {
        self.worker.span()
    }

    pub(super) fn control(&self) -> Arc<Control> {
        lock(&self.control).clone()
    }

    /// Makes a new control connection, on which `resume` waits, and returns the guest's end.
    pub(super) fn replace_control(&self, resume: &Request) -> Result<UnixStream> {
        let mut first_bytes = Vec::new();
        append_frame(resume, &mut first_bytes)?;
        let (mut ours, theirs) = UnixStream::pair().during(CONNECT_ACTION)?;
        ours.write_all(&first_bytes).during(CONNECT_ACTION)?;
        let mut control = lock(&self.control);
        *control = Arc::new(Control {
            connection: Connection::new(ours)?,
            rewinds: control.rewinds + 1,
            resume_sent_ahead: true,
            resumed_at: OnceCell::new(),
            has_run_program: false.into(),
        });
        Ok(theirs)
    }

    /// Opens a stream to the guest's service, unless the guest has had more than `rewinds` rewinds.
    pub(super) fn connect_to_service(&self, rewinds: u64) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair().during(CONNECT_ACTION)?;
        // Held until the command is sent, so that it can't follow a rewind's.
        let control = lock(&self.control);
        if control.rewinds != rewinds {
            return Err(sandbox_rewound());
        }
        match self.worker().connect(SERVICE_PORT, theirs) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Err(error).during(CONNECT_ACTION),
            // If the worker has ended, the stream closes, and the reason is found then.
            _ => Ok(ours),
        }
    }

    /// Has the worker add the working set of `workload`, if that may help.
    pub(super) fn prefault(&self, workload: Workload) {
        if let Some(prefaulted) = &mut *lock(&self.prefaulted)
            && !prefaulted.iter().any(|earlier| earlier.covers(workload))
        {
            prefaulted.push(workload);
            self.worker().prefault(workload as u8);
        }
    }

    /// Waits for the response to the request to resume, if that was sent ahead. Only the first
    /// caller reads it, so this needs no `control_lock`.
    pub(super) async fn wait_for_resume(
        self: &Arc<Self>,
        wait: Wait,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let control = self.control();
        let read_response = || async {
            let fault = match control.connection.receive(wait, deadline).await {
                Ok(Response::Done) => {
                    let guest = self.clone();
                    let started = wait.run_blocking(move || guest.worker().wait_for_start());
                    return started.await.map(|()| Instant::now());
                }
                Ok(_) => {
                    ConnectionFault::Violation("could not renew the guest's randomness and clock")
                }
                Err(error) => error.kind().into(),
            };
            Err(self.end_for(fault, wait).await)
        };
        if control.resume_sent_ahead {
            control.resumed_at.get_or_try_init(read_response).await?;
        }
        Ok(())
    }

    /// As [`Worker::end`], and wakes whoever is waiting on the control connection.
    pub(super) fn end(&self, reason: StopReason) -> Error {
        let error = self.span().in_scope(|| self.worker().end(reason));
        // A worker could keep its end of the socket open past its death, by sending it to us.
        let _ = self.control().connection.socket.shutdown(Shutdown::Both);
        error
    }

    /// Ends the guest. That waits for its worker, so it is kept off an async caller's thread.
    pub(super) async fn end_for(self: &Arc<Self>, fault: ConnectionFault, wait: Wait) -> Error {
        debug!(parent: self.span(), ?fault, "ending the guest");
        let guest = self.clone();
        let ended = wait.run_blocking(move || {
            if fault == ConnectionFault::Closed {
                // A guest that shuts down closes the connection first. Its reason follows.
                guest.worker().wait_for_end();
            }
            Ok(guest.end(fault.stop_reason()))
        });
        ended.await.unwrap_or_else(identity)
    }
}

/// A reference to a guest for a task of the shared runtime. If it is the last one, the guest is
/// torn down on a blocking thread, where that can't hold up other sandboxes.
pub(super) fn upgrade_for_task(
    guest: &Weak<Guest>,
) -> Result<impl Deref<Target = Arc<Guest>> + use<>> {
    let guest = guest.upgrade().ok_or_else(sandbox_dropped)?;
    Ok(scopeguard::guard(guest, |guest| {
        if let Some(last) = Arc::into_inner(guest) {
            let runtime = last.control().connection.runtime.clone();
            runtime.handle.spawn_blocking(move || drop(last));
        }
    }))
}

/// What went wrong on a connection to guest-init.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ConnectionFault {
    /// guest-init broke the protocol. The text completes a sentence that starts with "guest-init".
    Violation(&'static str),
    TimedOut,
    Closed,
}

impl ConnectionFault {
    pub(super) const UNEXPECTED_MESSAGE: Self = Self::Violation("sent a message out of turn");

    pub(super) fn stop_reason(self) -> StopReason {
        match self {
            Self::Violation(what) => StopReason::Misbehaved(format!("guest-init {what}")),
            Self::TimedOut => StopReason::Unresponsive,
            Self::Closed => StopReason::Misbehaved("guest-init closed its connection".into()),
        }
    }
}

impl From<ErrorKind> for ConnectionFault {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::InvalidData => Self::Violation("sent a malformed message"),
            ErrorKind::TimedOut => Self::TimedOut,
            _ => Self::Closed,
        }
    }
}

pub(super) fn sandbox_rewound() -> Error {
    let problem = "has been rewound, which ended its processes, contexts and streams";
    Error::invalid("the sandbox", problem)
}

pub(super) fn new_id() -> Result<String> {
    Ok(format!("{:016x}", u64::from_ne_bytes(random_bytes()?)))
}

/// The request that renews a guest's randomness and clock.
pub(super) fn resume_request() -> Result<Request> {
    Ok(Request::Resume {
        entropy: random_bytes()?,
        unix_nanos: unix_time().as_nanos() as u64,
    })
}

/// As [`resume_request`], for the copy of a frozen guest.
pub(super) fn resume_copy_request(id: &str) -> Result<Request> {
    Ok(Request::ResumeCopy {
        entropy: random_bytes()?,
        unix_nanos: unix_time().as_nanos() as u64,
        id: id.into(),
    })
}
