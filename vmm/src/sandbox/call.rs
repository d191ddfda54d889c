//! The client of the guest protocol. It sends requests, and turns each way in which the guest can
//! fail into an [`Error`].

use std::convert::identity;
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use spacelet_error::{Error, Result, printable};
use spacelet_protocol::{CONTROL_PORT, Failure, Response, control, service};
use tokio::sync::OwnedMutexGuard;
use tracing::debug;

use super::connection::Connection;
use super::guest::{CONNECT_ACTION, ConnectionFault, Guest, sandbox_rewound, upgrade_for_task};
use super::mode::{Wait, sandbox_dropped};
use super::timeouts::{Timeouts, default_deadline};
use super::working_sets::Workload;

const MAX_GUEST_MESSAGE: usize = 1000;
/// A dying worker's streams close a moment before its reason can be read.
const END_POLL_INTERVAL: Duration = Duration::from_millis(20);
const END_POLLS: u32 = 100;

/// An operation on the control connection.
pub(super) type ControlCall = Call<control::Response>;
/// A call on a stream of its own. Only a protocol violation on that stream ends the sandbox.
pub(super) type ServiceCall = Call<service::Response>;

/// An exchange with guest-init, whose responses have the type `R`. It doesn't keep the guest alive.
#[derive(Debug)]
pub(super) struct Call<R> {
    pub(super) connection: Arc<Connection>,
    pub(super) guest: Weak<Guest>,
    /// How many rewinds came before it.
    pub(super) rewinds: u64,
    wait: Wait,
    pub(super) timeouts: Timeouts,
    _control_guard: Option<OwnedMutexGuard<()>>,
    response: PhantomData<fn() -> R>,
}

impl ControlCall {
    /// Waits for other operations on the control connection to end.
    pub(super) async fn begin(guest: &Arc<Guest>, wait: Wait) -> Self {
        let guard = guest.control_lock.clone().lock_owned().await;
        Self {
            _control_guard: Some(guard),
            ..Self::send_only(guest, wait)
        }
    }

    /// For a request that has no response, and so may be sent during another operation.
    pub(super) fn send_only(guest: &Arc<Guest>, wait: Wait) -> Self {
        let control = guest.control();
        let connection = control.connection.clone();
        Self::new(connection, Arc::downgrade(guest), control.rewinds, wait)
    }
}

impl ServiceCall {
    /// Opens a stream to the guest's service, and sends `request` on it. With `rewinds`, it fails
    /// if the guest has had more of them.
    pub(super) async fn open(
        guest: Weak<Guest>,
        rewinds: Option<u64>,
        wait: Wait,
        request: Result<service::Request>,
    ) -> Result<Self> {
        let request = request?;
        let control = guest.upgrade().ok_or_else(sandbox_dropped)?.control();
        let rewinds = rewinds.unwrap_or(control.rewinds);
        // No code may run before the guest has its own randomness and the present time.
        if !control.resumed_at.initialized() {
            let guest = guest.clone();
            wait.run_detached(async move {
                let guest = upgrade_for_task(&guest)?;
                guest.wait_for_resume(wait, default_deadline()).await
            })
            .await?;
        }
        let guest = guest.upgrade().ok_or_else(sandbox_dropped)?;
        debug!(parent: guest.span(), "calling the guest's service");
        if let Some(workload) = Workload::of_call(&request) {
            guest.prefault(workload);
        }
        let connection = Connection::new(guest.connect_to_service(rewinds)?)?;
        let call = Self::new(connection, Arc::downgrade(&guest), rewinds, wait);
        drop(guest);
        call.send(&request).await?;
        Ok(call)
    }
}

impl<R: Response> Call<R> {
    const IS_CONTROL: bool = R::PORT == CONTROL_PORT;

    fn new(connection: Arc<Connection>, guest: Weak<Guest>, rewinds: u64, wait: Wait) -> Self {
        Self {
            connection,
            guest,
            rewinds,
            wait,
            timeouts: Timeouts::DEFAULT,
            _control_guard: None,
            response: PhantomData,
        }
    }

    pub(super) async fn send(&self, request: &R::Request) -> Result<()> {
        self.connection.queue(request)?;
        let deadline = self.timeouts.deadline(Instant::now());
        match self.connection.flush(self.wait, deadline).await {
            Ok(()) => Ok(()),
            // The service sends its `Failed` before it closes a stream.
            Err(error) if !Self::IS_CONTROL && error.kind() != ErrorKind::TimedOut => {
                self.receive_as(|_| None).await
            }
            Err(error) => Err(self.error_for(error.kind().into()).await),
        }
    }

    /// The next response, or `None` at `deadline`. `Failed` becomes an error.
    pub(super) async fn receive_until(&self, deadline: Option<Instant>) -> Result<Option<R>> {
        if Self::IS_CONTROL {
            self.guest()?.wait_for_resume(self.wait, deadline).await?;
        }
        match self.connection.receive::<R>(self.wait, deadline).await {
            Ok(response) => response.into_result().map(Some).map_err(guest_error),
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
            Err(error) => Err(self.error_for(error.kind().into()).await),
        }
    }

    /// The next response, within the call's `timeouts`.
    pub(super) async fn receive(&self) -> Result<R> {
        let deadline = self.timeouts.deadline(Instant::now());
        match self.receive_until(deadline).await? {
            Some(response) => Ok(response),
            None => Err(self.error_for(ConnectionFault::TimedOut).await),
        }
    }

    /// The next response, converted. A response that `convert` refuses ends the sandbox.
    pub(super) async fn receive_as<T>(&self, convert: impl FnOnce(R) -> Option<T>) -> Result<T> {
        if let Some(value) = convert(self.receive().await?) {
            return Ok(value);
        }
        Err(self.end_guest(ConnectionFault::UNEXPECTED_MESSAGE).await)
    }

    pub(super) async fn receive_done(&self) -> Result<()> {
        self.receive_as(|response| (response == R::DONE).then_some(()))
            .await
    }

    /// Sends `request`, and waits for `Done`.
    pub(super) async fn perform(&self, request: &R::Request) -> Result<()> {
        self.send(request).await?;
        self.receive_done().await
    }

    pub(super) async fn end_guest(&self, fault: ConnectionFault) -> Error {
        match self.guest() {
            Ok(guest) => guest.end_for(fault, self.wait).await,
            Err(error) => error,
        }
    }

    async fn error_for(&self, fault: ConnectionFault) -> Error {
        let is_rewound = |guest: Arc<Guest>| guest.control().rewinds != self.rewinds;
        if self.guest().is_ok_and(is_rewound) {
            return sandbox_rewound();
        }
        match fault {
            ConnectionFault::TimedOut if !Self::IS_CONTROL => {
                Error::io(CONNECT_ACTION, ErrorKind::TimedOut.into())
            }
            ConnectionFault::Closed if !Self::IS_CONTROL => {
                let guest = self.guest.clone();
                self.wait
                    .run_blocking(move || why_closed(&guest))
                    .await
                    .unwrap_or_else(identity)
            }
            _ => self.end_guest(fault).await,
        }
    }

    fn guest(&self) -> Result<Arc<Guest>> {
        self.guest.upgrade().ok_or_else(sandbox_dropped)
    }
}

/// Explains why a stream to the service closed. It fails with the reason if the guest has ended.
fn why_closed(guest: &Weak<Guest>) -> Result<Error> {
    for _ in 0..END_POLLS {
        let guest = guest.upgrade().ok_or_else(sandbox_dropped)?;
        guest.span().in_scope(|| guest.worker().check_alive())?;
        drop(guest);
        thread::sleep(END_POLL_INTERVAL);
    }
    let cause = "it closed the stream, as it does when too many are open";
    let cause = io::Error::new(ErrorKind::ConnectionReset, cause);
    Ok(Error::io(CONNECT_ACTION, cause))
}

/// The error for a guest's `Failed`.
pub fn guest_error(Failure { errno, message }: Failure) -> Error {
    let kind = match errno {
        0 => ErrorKind::Other,
        _ => io::Error::from_raw_os_error(errno).kind(),
    };
    let message = &message[..message.floor_char_boundary(MAX_GUEST_MESSAGE)];
    Error::guest(kind, printable(message))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::sandbox::mode::block_on;

    #[test]
    fn a_guest_that_trickles_bytes_still_times_out() {
        for wait in [Wait::Block, Wait::Yield] {
            let (ours, mut guest) = UnixStream::pair().unwrap();
            let mut call = ServiceCall::new(Connection::new(ours).unwrap(), Weak::new(), 0, wait);
            call.timeouts.per_message = Some(Duration::from_millis(200));
            // The frame would take 20 s to arrive, and be malformed.
            let trickle = thread::spawn(move || {
                for byte in [2000u32.to_le_bytes().to_vec(), vec![0xff; 2000]].concat() {
                    guest.write_all(&[byte])?;
                    thread::sleep(Duration::from_millis(10));
                }
                io::Result::Ok(())
            });
            let error = block_on(call.receive()).unwrap_err();
            assert!(
                matches!(error, Error::Io { cause, .. } if cause.kind() == ErrorKind::TimedOut)
            );
            drop(call);
            assert!(trickle.join().unwrap().is_err());
        }
    }
}
