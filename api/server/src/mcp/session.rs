//! Finds a call's sandbox, and passes the call to its tool.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde::de::DeserializeOwned;
use serde_json::Value;
use spacelet_vmm::proxy::Denial;
use tokio::select;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::catalogue::{self, DISCARD, READ_FILE, RUN_CODE, RUN_COMMAND, SANDBOX, WRITE_FILE};
use super::http::Pending;
use super::report::Report;
use super::{files, running};
use crate::problem::shorten;
use crate::{Code, Entry, Kept, Key, OnTimeout, Result, Resumption, Server, Spec, State};

/// The metadata of the sandboxes that are started here.
const MARK: (&str, &str) = ("started_by", "mcp");
const RETENTION: Duration = Duration::from_secs(24 * 3600);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
/// The TypeScript client closes its connection at a message of 10 MiB.
const MAX_RESULT_BYTES: usize = 8 << 20;
/// The Python client's limit on an event in an HTTP stream.
const MAX_STREAMED_RESULT_BYTES: usize = 1 << 20;

pub struct Session {
    server: Arc<Server>,
    key: Arc<Key>,
    template: String,
    /// A private session's one sandbox. In a shared one, calls name theirs.
    own: Option<Mutex<Option<Arc<Entry>>>>,
    /// A shared session's one call.
    pending: Option<Arc<Pending>>,
}

enum Call {
    Code(running::Code),
    Command(running::Shell),
    Write(files::Write),
    Read(files::Read),
    Discard,
}

impl Session {
    pub fn shared(
        server: Arc<Server>,
        key: Arc<Key>,
        template: &str,
        pending: Option<Arc<Pending>>,
    ) -> Self {
        Self {
            server,
            key,
            template: template.into(),
            own: None,
            pending,
        }
    }

    pub fn private(server: Arc<Server>, key: Arc<Key>, template: &str) -> Self {
        Self {
            own: Some(Mutex::default()),
            ..Self::shared(server, key, template, None)
        }
    }

    async fn carry_out(
        &self,
        call: Call,
        id: Option<&str>,
        report: &mut Report,
        cancelled: impl Future<Output = ()>,
    ) -> Result<()> {
        let time = match &call {
            Call::Discard => return self.discard(id, report).await,
            Call::Code(code) => running::limit(code.timeout_seconds)?,
            Call::Command(shell) => running::limit(shell.timeout_seconds)?,
            Call::Write(_) | Call::Read(_) => Duration::ZERO,
        };
        let entry = self.sandbox(id, report).await?;
        let sandbox = self.server.lease(&entry).await?;
        if entry.read(|it| it.metadata.get(MARK.0).is_some_and(|value| value == MARK.1)) {
            self.prolong(&entry, time).await?;
        }
        let mut cancelled = pin!(cancelled);
        if (&mut cancelled).now_or_never().is_some() {
            report.fail(running::CANCELLED);
            return Ok(());
        }
        let outcome = match call {
            Call::Code(code) => running::cell(&sandbox, code, time, report, cancelled).await,
            Call::Command(shell) => {
                running::command(&sandbox, shell, time, report, cancelled).await
            }
            Call::Write(write) => files::write(&sandbox, write, report).await,
            Call::Read(read) => files::read(&sandbox, read, report).await,
            Call::Discard => Ok(()),
        };
        self.explain(&sandbox.take_denials(), report);
        outcome
    }

    async fn sandbox(&self, id: Option<&str>, report: &mut Report) -> Result<Arc<Entry>> {
        match (&self.own, id) {
            (None, Some(id)) => self.server.find(&self.key, id),
            (None, None) => {
                let entry = self.start().await?;
                let id = &entry.id;
                report.note(format!(
                    "Started the sandbox {id}. Pass it as `{SANDBOX}` to go on in it."
                ));
                Ok(entry)
            }
            (Some(own), _) => {
                let mut own = own.lock().await;
                if let Some(entry) = own.clone()
                    && !self.keep_usable(&entry, report).await?
                {
                    *own = None;
                    report.note("The sandbox had ended, so this call ran in a new and empty one.");
                }
                match &*own {
                    Some(entry) => Ok(entry.clone()),
                    None => Ok(own.insert(self.start().await?).clone()),
                }
            }
        }
    }

    /// Boots a lost sandbox on its disk, or else goes back to its last save. Returns false if
    /// nothing is left of it.
    async fn keep_usable(&self, entry: &Arc<Entry>, report: &mut Report) -> Result<bool> {
        if (self.server.find_current(&self.key, &entry.id).await).is_err() {
            return Ok(false);
        }
        if entry.state() != State::Lost {
            return Ok(true);
        }
        let saves = entry.read(|record| record.saves);
        let mut resumption = Resumption::default();
        let note = if saves.has_final_disk {
            resumption.kept = Kept::Files;
            "The sandbox had crashed, and was started again. Its variables and processes are lost. \
             Its files are kept, but for what was written just before the crash."
        } else if saves.has_save {
            resumption.rolls_back = true;
            "The sandbox had ended, and went back to how it was at its last pause."
        } else {
            self.server.remove(entry).await?;
            return Ok(false);
        };
        self.server.resume(entry, resumption).await?;
        report.note(note);
        Ok(true)
    }

    async fn cancelled(&self, context: &RequestContext<RoleServer>) {
        let Some(call) = &self.pending else {
            return context.ct.cancelled().await;
        };
        select! {
            () = context.ct.cancelled() => {}
            () = call.cancellation.notified() => {}
        }
    }

    /// A conversation may rest for long, so its sandbox is paused rather than removed.
    async fn start(&self) -> Result<Arc<Entry>> {
        let most = self.key.profile.settings.retention;
        let spec = Spec {
            template: Some(self.template.clone()),
            metadata: [(MARK.0.into(), MARK.1.into())].into(),
            on_timeout: OnTimeout::Pause,
            auto_resume: true,
            retention: Some(most.map_or(RETENTION, |most| most.0.min(RETENTION))),
            ..Spec::default()
        };
        self.server.create(&self.key, spec).await
    }

    /// Lets it run through a call of this length, and for the key's usual time after.
    async fn prolong(&self, entry: &Arc<Entry>, call: Duration) -> Result<()> {
        let settings = &self.key.profile.settings;
        let time = (settings.timeout.0.saturating_add(call)).min(settings.max_timeout.0);
        let left = entry.read(|it| it.deadline.duration_since(jiff::Timestamp::now()));
        match left.as_secs_f64() < time.as_secs_f64() {
            true => self.server.set_timeout(entry, time).await,
            false => Ok(()),
        }
    }

    async fn discard(&self, id: Option<&str>, report: &mut Report) -> Result<()> {
        let entry = match (&self.own, id) {
            (Some(own), _) => own.lock().await.take(),
            (None, Some(id)) => Some(self.server.find(&self.key, id)?),
            (None, None) => return Err(Code::Invalid.because(format!("give the `{SANDBOX}`"))),
        };
        if let Some(entry) = entry {
            self.server.remove(&entry).await?;
        }
        report.note("The sandbox is gone.");
        Ok(())
    }

    /// Or the model would take a refusal for an outage, and try again.
    fn explain(&self, denials: &[Denial], report: &mut Report) {
        const SHOWN: usize = 10;
        for Denial {
            destination,
            reason,
            unreachable,
            flag,
            ..
        } in denials.iter().take(SHOWN)
        {
            if *unreachable {
                report.note(format!(
                    "{destination} is allowed, but could not be reached: {reason}."
                ));
                continue;
            }
            let cure = match (&self.own, flag) {
                (Some(_), Some(flag)) => {
                    format!("The user can allow it by adding {flag} to the command `spacelet mcp`")
                }
                _ => "Only the server's operator can allow it".into(),
            };
            report.note(format!(
                "The sandbox's network policy denied {destination}: {reason}. Trying again won't help. {cure}."
            ));
        }
        if denials.len() > SHOWN {
            report.note(format!(
                "{} more connections failed.",
                denials.len() - SHOWN
            ));
        }
    }

    /// The template whose system this session's has.
    fn origin(&self) -> String {
        let offer = self.server.template(&self.key, &self.template);
        offer.map_or_else(|| self.template.clone(), |it| it.origin().into())
    }
}

impl ServerHandler for Session {
    fn get_info(&self) -> ServerConfig {
        let allowed = &self.key.profile.settings.allow;
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("spacelet", env!("CARGO_PKG_VERSION")))
            .with_instructions(catalogue::instructions(
                self.own.is_none(),
                allowed,
                &self.origin(),
            ))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(catalogue::tools(
            self.own.is_none(),
            &self.origin(),
        )))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let mut arguments = request.arguments.unwrap_or_default();
        let id = self
            .own
            .is_none()
            .then(|| arguments.remove(SANDBOX))
            .flatten();
        let call = match &*request.name {
            RUN_CODE => parse(arguments).map(Call::Code),
            RUN_COMMAND => parse(arguments).map(Call::Command),
            WRITE_FILE => parse(arguments).map(Call::Write),
            READ_FILE => parse(arguments).map(Call::Read),
            DISCARD if arguments.is_empty() => Ok(Call::Discard),
            DISCARD => Err(Code::Invalid.because("it has no such argument")),
            other => {
                return Err(ErrorData::invalid_params(
                    shorten(&format!("there is no tool {other:?}")).into_owned(),
                    None,
                ));
            }
        };
        let mut report = Report::default();
        let outcome = async {
            let id: Option<String> = parse(id.unwrap_or_default())?;
            (self.carry_out(call?, id.as_deref(), &mut report, self.cancelled(&context))).await
        };
        let mut has_sent_progress = false;
        let outcome = select! {
            outcome = outcome => outcome,
            never = send_progress(&context, &mut has_sent_progress) => match never {},
        };
        if let Err(problem) = outcome {
            report.fail(format!("The call failed: {problem}."));
        }
        let max_bytes = if has_sent_progress && self.own.is_none() {
            MAX_STREAMED_RESULT_BYTES
        } else {
            MAX_RESULT_BYTES
        };
        let result = report.finish(max_bytes).await;
        Ok((result.map_err(|error| ErrorData::internal_error(error.to_string(), None))?).into())
    }
}

/// Reports the seconds that have passed, if the client asked for progress.
async fn send_progress(context: &RequestContext<RoleServer>, has_sent: &mut bool) -> Infallible {
    let Some(token) = context.meta.get_progress_token() else {
        return pending().await;
    };
    let started = Instant::now();
    loop {
        sleep(PROGRESS_INTERVAL).await;
        *has_sent = true;
        let seconds = started.elapsed().as_secs() as f64;
        let progress = ProgressNotificationParam::new(token.clone(), seconds);
        _ = context.peer.notify_progress(progress).await;
    }
}

fn parse<T: DeserializeOwned>(arguments: impl Into<Value>) -> Result<T> {
    serde_json::from_value(arguments.into()).map_err(|error| Code::Invalid.because(error))
}
