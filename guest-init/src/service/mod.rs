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

use std::os::fd::OwnedFd;
use std::sync::Arc;

use spacelet_protocol::service::{Action, Answer, Call};

use self::call::{EventLoop, assume_account, service_thread, unexpected_call};
use self::registry::{Message, Registry};
use crate::connection::ServiceConnection;
use crate::error::Result;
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
                    let _ = connection.send(&error.into());
                    return None;
                }
            }
        }
    }

    fn answer(
        &self,
        call: Call,
        connection: &mut ServiceConnection,
    ) -> Result<Option<EventLoop<'_>>> {
        let Self { guest, registry } = self;
        let last_answer = match call {
            Call::Spawn(spawn) => {
                return process::start(guest, registry, spawn, connection).map(Some);
            }
            Call::CreateContext(language, surroundings) => {
                return context::create(guest, registry, language, surroundings, connection)
                    .map(Some);
            }
            Call::File { user, path, action } => {
                let account = assume_account(&user)?;
                let path = account.resolve(&path)?;
                if let Action::Watch { recursive } = action {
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
            Call::Submit(id, cell) => context::submit(registry, id, cell, connection)?,
            Call::Find(kind, id) => registry.find(kind, id)?.found(),
            Call::List(kind) => {
                for listing in registry
                    .live(kind)
                    .iter()
                    .filter_map(|record| record.listing())
                {
                    connection.send(&listing)?;
                }
                Answer::Done
            }
            Call::Follow { id, position } => registry
                .get(id)?
                .journal
                .reader(position)?
                .follow(connection)?,
            Call::Peek { id, position } => registry
                .get(id)?
                .journal
                .reader(position)?
                .peek(connection)?,
            Call::Ending { id, wait } => {
                let journal = &registry.get(id)?.journal;
                if wait {
                    journal.wait_until_closed(connection)?;
                }
                journal.ending().map_or(Answer::Done, Answer::Entry)
            }
            Call::Input(id, bytes) => {
                process::write_input(&*registry.get(id)?, &bytes, connection)?
            }
            Call::Stop(id)
            | Call::Signal(id, _)
            | Call::CloseInput(id)
            | Call::Resize(id, _)
            | Call::KillAfter(id, _)
            | Call::Restart(id)
            | Call::Interrupt(id) => registry
                .get(id)?
                .send(Message::Call(call))
                .map(|()| Answer::Done)?,
            Call::Data(_) | Call::DataEnd => return Err(unexpected_call()),
        };
        connection.send(&last_answer).map(|()| None)
    }
}
