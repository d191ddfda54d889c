//! Answers the host's calls on processes, files and contexts, with a thread for each stream.
//!
//! A call that starts a process, a watch or a context gives up its stream, and its thread goes on
//! to run the new object's event loop. That thread must stay alive, or the reaper would take its
//! children.

mod call;
mod context;
mod files;
mod interpreter;
mod journal;
mod output;
mod process;
mod registry;
mod reports;
mod unpack;
mod watch;

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use spacelet_protocol::service::{FileAction, Request, Response};

use self::call::{EventLoop, assume_account, service_thread, unexpected_call};
use self::registry::{Message, Registry};
use crate::connection::ServiceConnection;
use crate::error::{Context, Result};
use crate::files::os_str;
use crate::guest::Guest;

pub struct Service {
    guest: Arc<Guest>,
    registry: Registry,
}

impl Service {
    pub fn new(guest: Arc<Guest>) -> Arc<Self> {
        Arc::new(Self {
            guest,
            registry: Registry::default(),
        })
    }

    /// If no thread can be started, the stream is closed.
    pub fn accept(self: &Arc<Self>, socket: OwnedFd) {
        let service = self.clone();
        let _ = service_thread().spawn(move || {
            if let Some(event_loop) = service.serve(ServiceConnection::new(socket)) {
                event_loop();
            }
        });
    }

    /// Answers calls until one fails, or leaves an event loop for this thread to run.
    fn serve(&self, mut connection: ServiceConnection) -> Option<EventLoop<'_>> {
        loop {
            match connection
                .receive()
                .and_then(|call| self.answer(call, &mut connection))
            {
                Ok(None) => {}
                Ok(event_loop) => return event_loop,
                Err(error) => {
                    let _ = connection.send(&Response::Failed(error.into()));
                    return None;
                }
            }
        }
    }

    fn answer(
        &self,
        call: Request,
        connection: &mut ServiceConnection,
    ) -> Result<Option<EventLoop<'_>>> {
        let Self { guest, registry } = self;
        if may_use_files(&call) {
            guest.mounts.sync();
        }
        let last_answer = match call {
            Request::Mount { path, writable } => {
                let socket = connection.as_fd().try_clone_to_owned();
                let socket = socket.context("keep a mount's stream")?;
                guest.mount(Path::new(os_str(&path)), writable, socket)?;
                connection.send(&Response::Done)?;
                // The mount's own threads read the stream from now on.
                return Ok(Some(Box::new(|| {})));
            }
            Request::Spawn(spawn) => {
                return process::start(guest, registry, spawn, connection).map(Some);
            }
            Request::CreateContext(language, environment) => {
                return context::create(guest, registry, language, environment, connection)
                    .map(Some);
            }
            Request::File { user, path, action } => {
                let account = assume_account(&user)?;
                let path = account.resolve(&path)?;
                if let FileAction::Watch { recursive } = action {
                    return watch::start(
                        registry,
                        account.credentials,
                        path,
                        recursive,
                        connection,
                    )
                    .map(Some);
                }
                let freezer = &guest.cgroups.freezer;
                account
                    .credentials
                    .impersonate(|| files::perform(&account, &path, action, connection, freezer))?
            }
            Request::ListChanges => files::list_changes(&guest.baseline(), connection)?,
            Request::Submit(id, cell) => context::submit(registry, id, cell, connection)?,
            Request::Find(kind, id) => registry.find(kind, id)?.found(),
            Request::List(kind) => {
                for listing in registry
                    .live(kind)
                    .iter()
                    .filter_map(|record| record.listing())
                {
                    connection.send(&listing)?;
                }
                Response::Done
            }
            Request::Follow { id, position } => registry
                .get(id)?
                .journal
                .reader(position)?
                .follow(connection)?,
            Request::Peek { id, position } => registry
                .get(id)?
                .journal
                .reader(position)?
                .peek(connection)?,
            Request::LastEntry { id, wait } => {
                let journal = &registry.get(id)?.journal;
                if wait {
                    journal.wait_until_closed(connection)?;
                }
                journal.ending().map_or(Response::Done, Response::Entry)
            }
            Request::Input(id, bytes) => {
                process::write_input(&*registry.get(id)?, &bytes, connection)?
            }
            Request::Stop(id)
            | Request::Signal(id, _)
            | Request::CloseInput(id)
            | Request::Resize(id, _)
            | Request::KillAfter(id, _)
            | Request::Restart(id)
            | Request::Interrupt(id) => registry
                .get(id)?
                .send(Message::Call(call))
                .map(|()| Response::Done)?,
            Request::Data(_) | Request::DataEnd => return Err(unexpected_call()),
        };
        connection.send(&last_answer).map(|()| None)
    }
}

/// Whether the call, or the code that it sets off, may look at what the host has just changed.
fn may_use_files(call: &Request) -> bool {
    matches!(
        call,
        Request::Spawn(_)
            | Request::CreateContext(..)
            | Request::File { .. }
            | Request::Submit(..)
            | Request::Input(..)
    )
}
