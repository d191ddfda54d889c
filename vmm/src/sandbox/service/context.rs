//! Interpreters that keep their state between cells, as in a notebook.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use spacelet_error::Result;
use spacelet_protocol as protocol;
use spacelet_protocol::service::{Environment, ObjectKind, Request, Response};

use super::cell::{self, Cell, CellOutput, Execution};
use super::cell_event::CellEvent;
use super::client::{Client, receive_handle, receive_list};
use super::command::{check_environment, from_bytes};
use super::events::Events;
use crate::sandbox::handle::Sandbox;
use crate::sandbox::mode::{Blocking, Mode};
use crate::sandbox::program::{Language, set_variable, to_bytes};

/// A handle on an interpreter that runs cells one after another, and keeps its state between
/// them. Dropping it leaves the context open.
#[derive(Debug, Clone)]
pub struct Context<M: Mode = Blocking> {
    client: Client<M>,
    id: u64,
}

/// Settings for a [`Context`]. A [`Language`] converts to the template's account and working
/// folder.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct ContextConfig {
    language: Language,
    environment: Environment,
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
    /// Whether its interpreter is running. If not, it needs a [restart](Context::restart).
    pub is_alive: bool,
}

impl ContextConfig {
    /// The default settings.
    pub fn new(language: Language) -> Self {
        Self {
            language,
            environment: Environment::default(),
        }
    }

    /// Sets a variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        set_variable(&mut self.environment.env, name, value);
        self
    }

    /// Runs it as this account of the guest, such as `root`.
    pub fn user(mut self, name: impl Into<String>) -> Self {
        self.environment.user = name.into();
        self
    }

    /// Sets the working folder. A relative path starts at the account's home.
    pub fn folder(mut self, path: impl AsRef<Path>) -> Self {
        self.environment.folder = to_bytes(path.as_ref());
        self
    }
}

impl From<Language> for ContextConfig {
    fn from(language: Language) -> Self {
        Self::new(language)
    }
}

impl<M: Mode> Sandbox<M> {
    /// Starts a context. A Python context runs its cells in IPython, if the template has that.
    ///
    /// The first in Python and the first in JavaScript usually take an interpreter that is running
    /// already, and so start sooner.
    pub fn create_context(
        &self,
        config: impl Into<ContextConfig>,
    ) -> M::Result<'static, Context<M>> {
        let ContextConfig {
            language,
            environment,
        } = config.into();
        let request = check_environment(&environment)
            .map(|()| Request::CreateContext(language.to_protocol(), environment));
        self.client()
            .call_for_handle(request, |client, id, _| Context { client, id })
    }

    /// Finds an open context by its [id](Context::id).
    pub fn context(&self, id: u64) -> M::Result<'static, Context<M>> {
        self.client().call_for_handle(
            Ok(Request::Find(ObjectKind::Context, id)),
            move |client, _, _| Context { client, id },
        )
    }

    /// The open contexts, oldest first.
    pub fn contexts(&self) -> M::Result<'static, Vec<ContextInfo>> {
        self.client()
            .call(Ok(Request::List(ObjectKind::Context)), |call| {
                receive_list(call, ContextInfo::from_response)
            })
    }

    /// Finds a cell by its [id](Execution::id), if it has yet to end or is among the last 1024.
    pub fn execution(&self, id: u64) -> M::Result<'static, Execution<M>> {
        self.client().call_for_handle(
            Ok(Request::Find(ObjectKind::Cell, id)),
            move |client, _, _| Execution { client, id },
        )
    }
}

impl<M: Mode> Context<M> {
    /// Its id in this sandbox, which is not reused until a rewind, and is valid in the sandbox's copies too.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Runs a cell after those that came before, and collects its output. A cell that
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
        self.client.perform(Request::Interrupt(self.id))
    }

    /// Kills the interpreter and all that it started, if it is alive, and starts a new one.
    pub fn restart(&self) -> M::Result<'_, ()> {
        self.client.perform(Request::Restart(self.id))
    }

    /// Kills the interpreter and all that it started, and forgets the context.
    pub fn close(&self) -> M::Result<'_, ()> {
        self.client.perform(Request::Stop(self.id))
    }

    async fn queue(&self, cell: Cell) -> Result<(Execution<M>, Events<CellEvent, M>)> {
        let cell = cell.request()?;
        let timeout_millis = cell.timeout_millis;
        let call = self.client.open(Ok(Request::Submit(self.id, cell))).await?;
        let execution = receive_handle(&call, |client, id, _| Execution { client, id }).await?;
        Ok((
            execution,
            Events::new(call, 0, cell::decode, timeout_millis).await?,
        ))
    }
}

impl ContextInfo {
    pub(super) fn from_response(response: Response) -> Option<Self> {
        let Response::Context {
            id,
            language,
            environment,
            is_alive,
        } = response
        else {
            return None;
        };
        Some(Self {
            id,
            language: match language {
                protocol::Language::Python => Language::Python,
                protocol::Language::JavaScript => Language::JavaScript,
                protocol::Language::Bash => Language::Bash,
            },
            user: environment.user,
            folder: from_bytes(&environment.folder),
            is_alive,
        })
    }
}
