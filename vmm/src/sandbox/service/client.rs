//! What the handles on processes, files and contexts use to make their calls.

use std::marker::PhantomData;
use std::sync::{Arc, Weak};
use std::time::Instant;

use spacelet_error::{Error, Result};
use spacelet_protocol::service::{Request, Response};

use crate::sandbox::call::ServiceCall;
use crate::sandbox::guest::{ConnectionFault, Guest};
use crate::sandbox::handle::Sandbox;
use crate::sandbox::mode::Mode;

const MAX_LIST_BYTES: usize = 64 << 20;
/// A string's own fields, and the allocator's smallest block.
const STRING_OVERHEAD: usize = size_of::<String>() + 32;

/// It doesn't keep the sandbox alive.
#[derive(Debug, Clone)]
pub(super) struct Client<M> {
    guest: Weak<Guest>,
    /// For a handle on an object in the guest, how many rewinds came before that object. After one
    /// more, its id may name another object.
    rewinds: Option<u64>,
    mode: PhantomData<M>,
}

impl<M: Mode> Sandbox<M> {
    pub(super) fn client(&self) -> Client<M> {
        Client {
            guest: Arc::downgrade(&self.state.guest),
            rewinds: None,
            mode: PhantomData,
        }
    }
}

impl<M: Mode> Client<M> {
    /// The future opens a stream, and sends `request` on it.
    pub(super) fn open(
        &self,
        request: Result<Request>,
    ) -> impl Future<Output = Result<ServiceCall>> + use<M> {
        ServiceCall::open(self.guest.clone(), self.rewinds, M::WAIT, request)
    }

    /// Makes a whole call: sends `request`, and has `finish` read the responses. An invalid request
    /// is passed in as its error, so that an async caller gets that error from the future.
    pub(super) fn call<'a, T: 'a, F: Future<Output = Result<T>> + Send + 'a>(
        &self,
        request: Result<Request>,
        finish: impl FnOnce(ServiceCall) -> F + Send + 'a,
    ) -> M::Result<'a, T> {
        let call = self.open(request);
        M::drive(async { finish(call.await?).await })
    }

    /// Makes a call whose response is `Done`.
    pub(super) fn perform(&self, request: Request) -> M::Result<'_, ()> {
        self.call(Ok(request), receive_done)
    }

    /// Makes a call whose response is `Found`, and returns a handle as [`receive_handle`] does.
    pub(super) fn call_for_handle<T: Send + 'static>(
        &self,
        request: Result<Request>,
        new_handle: impl FnOnce(Self, u64, u32) -> T + Send + 'static,
    ) -> M::Result<'static, T> {
        self.call(request, |call| async move {
            receive_handle(&call, new_handle).await
        })
    }
}

pub(super) async fn receive_done(call: ServiceCall) -> Result<()> {
    call.receive_done().await
}

/// Receives `Found`. `new_handle` gets a client, the object's id and its pid.
pub(super) async fn receive_handle<M, T>(
    call: &ServiceCall,
    new_handle: impl FnOnce(Client<M>, u64, u32) -> T,
) -> Result<T> {
    call.receive_as(|response| match response {
        Response::Found { id, pid } => {
            let client = Client {
                guest: call.guest.clone(),
                rewinds: Some(call.rewinds),
                mode: PhantomData,
            };
            Some(new_handle(client, id, pid))
        }
        _ => None,
    })
    .await
}

/// Receives a list. A response that `convert` refuses ends the sandbox.
pub(super) async fn receive_list<T>(
    mut call: ServiceCall,
    convert: fn(Response) -> Option<T>,
) -> Result<Vec<T>> {
    call.timeouts.limit_total(Instant::now());
    let mut items = Vec::new();
    let mut overhead = 0;
    while call.connection.bytes_received() + overhead <= MAX_LIST_BYTES {
        let response = call.receive().await?;
        if response == Response::Done {
            return Ok(items);
        }
        overhead += size_of::<T>() + overhead_of(&response);
        let Some(item) = convert(response) else {
            return Err(call.end_guest(ConnectionFault::UNEXPECTED_MESSAGE).await);
        };
        items.push(item);
    }
    let problem = format!("is over the limit of {} MiB", MAX_LIST_BYTES >> 20);
    Err(Error::invalid("the list", problem))
}

/// The memory that a response takes beyond its length on the wire, where an empty string is one
/// byte.
fn overhead_of(response: &Response) -> usize {
    let Response::Process { spawn, .. } = response else {
        return 0;
    };
    (spawn.args.len() + 2 * spawn.environment.env.len()) * STRING_OVERHEAD
}

#[cfg(test)]
mod tests {
    use spacelet_protocol::Bytes;

    use super::*;
    use crate::Command;

    #[test]
    fn empty_arguments_count_for_the_memory_that_they_take() {
        let mut spawn = Command::new("true").request().unwrap();
        spawn.args = vec![Bytes::new(); 1000];
        spawn.environment.env = vec![Default::default(); 1000];
        let response = Response::Process {
            id: 1,
            pid: 1,
            spawn,
        };
        assert!(overhead_of(&response) >= 3000 * size_of::<String>());
    }
}
