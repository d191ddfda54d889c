//! Interpreters that keep their state between cells, as in a notebook.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use spacelet_error::Result;
use spacelet_protocol as protocol;
use spacelet_protocol::service::{Answer, Call, Kind, Surroundings};

use super::cell::{self, Cell, CellOutput, Execution};
use super::cell_event::CellEvent;
use super::command::{check_surroundings, default_surroundings, os};
use super::events::Events;
use super::line::Client;
use crate::sandbox::program::{bytes, set_variable};
use crate::sandbox::{Blocking, Language, Mode, Sandbox};

/// A handle on an interpreter that runs cells one after another, and keeps its state between
/// them. Dropping it leaves the context open.
#[derive(Debug, Clone)]
pub struct Context<M: Mode = Blocking> {
    client: Client<M>,
    id: u64,
}

/// Settings for a [`Context`]. A [`Language`] converts to the template's account and working folder.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct ContextConfig {
    language: Language,
    surroundings: Surroundings,
}

/// An open context.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContextInfo {
    /// Its [id](Context::id).
    pub id: u64,
    /// Its language.
    pub language: Language,
    /// The account.
    pub user: String,
    /// The folder in which its interpreter starts.
    pub folder: PathBuf,
    /// If not, it needs a [restart](Context::restart).
    pub is_alive: bool,
}

impl ContextConfig {
    /// The default settings.
    pub fn new(language: Language) -> Self {
        Self {
            language,
            surroundings: default_surroundings(),
        }
    }

    /// Sets a variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        set_variable(&mut self.surroundings.env, name, value);
        self
    }

    /// Runs it as this account of the guest, such as `root`.
    pub fn user(mut self, name: impl Into<String>) -> Self {
        self.surroundings.user = name.into();
        self
    }

    /// Sets the working folder. A relative path starts at the account's home.
    pub fn folder(mut self, path: impl AsRef<Path>) -> Self {
        self.surroundings.folder = bytes(path.as_ref());
        self
    }
}

impl From<Language> for ContextConfig {
    fn from(language: Language) -> Self {
        Self::new(language)
    }
}

impl<M: Mode> Sandbox<M> {
    /// Starts a context. The first in Python and the first in JavaScript take the interpreter
    /// that is running already, unless a [`run`](Self::run) has taken or discarded it.
    pub fn create_context(
        &self,
        config: impl Into<ContextConfig>,
    ) -> M::Result<'static, Context<M>> {
        let (client, config) = (self.client(), config.into());
        M::drive(async move {
            check_surroundings(&config.surroundings)?;
            let call = Call::CreateContext(config.language.on_the_wire(), config.surroundings);
            let (id, _) = client.open(&call).await?.found().await?;
            Ok(Context { client, id })
        })
    }

    /// Finds an open context by its [id](Context::id).
    pub fn context(&self, id: u64) -> M::Result<'static, Context<M>> {
        let client = self.client();
        M::drive(async move {
            client.find(Kind::Context, id).await?;
            Ok(Context { client, id })
        })
    }

    /// The open contexts, oldest first.
    pub fn contexts(&self) -> M::Result<'static, Vec<ContextInfo>> {
        let client = self.client();
        M::drive(async move { client.list(&Call::List(Kind::Context), describe).await })
    }

    /// Finds a cell by its [id](Execution::id), if it has yet to end or is among the last 1024.
    pub fn execution(&self, id: u64) -> M::Result<'static, Execution<M>> {
        let client = self.client();
        M::drive(async move {
            client.find(Kind::Cell, id).await?;
            Ok(Execution { client, id })
        })
    }
}

impl<M: Mode> Context<M> {
    /// Its name in this sandbox, which is never reused, and holds in the sandbox's copies too.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Runs a cell after those that came before, and collects what comes of it. A cell that
    /// fails is an `Ok` with its status.
    pub fn run(&self, cell: impl Into<Cell>) -> M::Result<'_, CellOutput> {
        let submitted = self.queue(cell.into());
        M::drive(async { cell::collect(submitted.await?.1).await })
    }

    /// Queues a cell, and follows it from its start. Drop the events if you won't read them.
    pub fn submit(
        &self,
        cell: impl Into<Cell>,
    ) -> M::Result<'_, (Execution<M>, Events<CellEvent, M>)> {
        M::drive(self.queue(cell.into()))
    }

    /// Interrupts whichever cell is running, as Ctrl-C would. The state is kept.
    pub fn interrupt(&self) -> M::Result<'_, ()> {
        self.client.order(Call::Interrupt(self.id))
    }

    /// Kills the interpreter and all that it started, if it is alive, and starts a new one.
    pub fn restart(&self) -> M::Result<'_, ()> {
        self.client.order(Call::Restart(self.id))
    }

    /// Kills the interpreter and all that it started, and forgets the context.
    pub fn close(&self) -> M::Result<'_, ()> {
        self.client.order(Call::Stop(self.id))
    }

    async fn queue(&self, cell: Cell) -> Result<(Execution<M>, Events<CellEvent, M>)> {
        let (client, request) = (self.client.clone(), cell.request()?);
        let timeout = request.timeout_millis.map(Duration::from_millis);
        let mut line = client.open(&Call::Submit(self.id, request)).await?;
        let (id, _) = line.found().await?;
        let events = Events::new(line, 0, cell::decode).await?;
        Ok((Execution { client, id }, events.expecting_end_in(timeout)))
    }
}

pub(super) fn describe(answer: Answer) -> Option<ContextInfo> {
    let Answer::Context {
        id,
        language,
        surroundings,
        is_alive,
    } = answer
    else {
        return None;
    };
    Some(ContextInfo {
        id,
        language: match language {
            protocol::Language::Python => Language::Python,
            protocol::Language::JavaScript => Language::JavaScript,
            protocol::Language::Bash => Language::Bash,
        },
        user: surroundings.user,
        folder: os(&surroundings.folder),
        is_alive,
    })
}
