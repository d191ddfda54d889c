//! Answers the host's calls, each stream on a thread of its own.
//!
//! A call that starts a process, a watch or a context gives up its stream and stays on as that
//! thing's attendant: the reaper would take the children of a thread that had ended.

mod context;
mod files;
mod journal;
mod kernel;
mod line;
mod output;
mod process;
mod registry;
mod unpack;
mod waiting;
mod watch;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::Builder;

use rustix::io::Errno;
use spacelet_protocol::service::{Action, Answer, Call};

use self::line::Line;
use self::registry::{Order, Registry};
use crate::account::Account;
use crate::error::{Error, Result};
use crate::serve::Guest;

const STACK_BYTES: usize = 256 * 1024;

pub struct Service {
    guest: Arc<Guest>,
    registry: Registry,
}

/// What is left for a thread to do once its call is answered.
type Attendant<'a> = Box<dyn FnOnce() + 'a>;

impl Service {
    pub fn new(guest: Arc<Guest>) -> Arc<Self> {
        Arc::new(Self {
            guest,
            registry: Registry::default(),
        })
    }

    /// If there is no thread to be had, the stream is closed.
    pub fn accept(self: &Arc<Self>, socket: OwnedFd) {
        let service = self.clone();
        let _ = thread().spawn(move || service.converse(Line::new(socket)).map(|it| it()));
    }

    fn converse(&self, mut line: Line) -> Option<Attendant<'_>> {
        loop {
            match line.receive().and_then(|call| self.answer(call, &mut line)) {
                Ok(None) => {}
                Ok(attendant) => return attendant,
                Err(error) => return line.send(&error.into()).ok().and(None),
            }
        }
    }

    fn answer(&self, call: Call, line: &mut Line) -> Result<Option<Attendant<'_>>> {
        let registry = &self.registry;
        let order = |id, order| registry.get(id)?.order(order).map(|()| Answer::Done);
        let last = match call {
            Call::Spawn(spawn) => return process::start(self, spawn, line).map(Some),
            Call::CreateContext(language, surroundings) => {
                return context::create(self, language, surroundings, line).map(Some);
            }
            Call::File { user, path, action } => {
                let account = Account::assume(&user)?;
                let path = account.resolve(&path)?;
                if let Action::Watch { recursive } = action {
                    return watch::start(registry, account, path, recursive, line).map(Some);
                }
                let freezer = &self.guest.launcher.cgroups.freezer;
                (account.user).act(|| files::act(&account, &path, action, line, freezer))?
            }
            Call::Submit(id, cell) => context::submit(registry, id, cell, line)?,
            Call::Find(kind, id) => registry.find(kind, id)?.found(),
            Call::List(kind) => {
                let mut records = registry.all(kind).into_iter();
                records.try_for_each(|it| it.listing().map_or(Ok(()), |it| line.send(&it)))?;
                Answer::Done
            }
            Call::Follow { id, position } => {
                registry.get(id)?.journal.read(position)?.relay(line)?
            }
            Call::Peek { id, position } => registry.get(id)?.journal.read(position)?.peek(line)?,
            Call::Ending { id, wait } => {
                let journal = &registry.get(id)?.journal;
                if wait {
                    journal.await_close(line)?;
                }
                journal.ending().map_or(Answer::Done, Answer::Entry)
            }
            Call::Stop(id) => order(id, Order::Stop(id))?,
            Call::Signal(id, signal) => order(id, Order::Signal(signal))?,
            Call::Input(id, bytes) => process::feed(&*registry.get(id)?, &bytes, line)?,
            Call::CloseInput(id) => order(id, Order::CloseInput)?,
            Call::Resize(id, size) => order(id, Order::Resize(size))?,
            Call::KillAfter(id, millis) => order(id, Order::KillAfter(millis))?,
            Call::Restart(id) => order(id, Order::Restart)?,
            Call::Interrupt(id) => order(id, Order::Interrupt)?,
            Call::Data(_) | Call::DataEnd => return Err(misplaced()),
        };
        line.send(&last).map(|()| None)
    }
}

/// For a call that has no meaning where it came.
fn misplaced() -> Error {
    Error::new("carry out the call", Errno::PROTO)
}

fn thread() -> Builder {
    Builder::new().stack_size(STACK_BYTES)
}
