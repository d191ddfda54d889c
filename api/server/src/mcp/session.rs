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
use spacelet_vmm::proxy::Denial;
use tokio::select;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::call::{Call, GuestCall, parse};
use super::cancellation::PendingCall;
use super::tool_output::ToolOutput;
use super::tools::{self, SANDBOX, Setting};
use super::workspace::Workspace;
use super::{checkpoints, editing, execution, files, listing, shell};
use crate::core::{Key, RestoreScope, ResumeOptions, SandboxEntry, SandboxState, Server};
use crate::core::{Lease, OnTimeout, SandboxSpec};
use crate::problem::shorten;
use crate::{Code, Result};

/// The metadata of the sandboxes that are started here.
const METADATA_TAG: (&str, &str) = ("started_by", "mcp");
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
    /// A private session's one sandbox. `None` in a shared session, where each call names its sandbox.
    private_sandbox: Option<Mutex<Option<Arc<SandboxEntry>>>>,
    /// The one call that a shared session serves.
    pending: Option<Arc<PendingCall>>,
}

impl Session {
    pub fn shared(
        server: Arc<Server>,
        key: Arc<Key>,
        template: &str,
        pending: Option<Arc<PendingCall>>,
    ) -> Self {
        Self {
            server,
            key,
            template: template.into(),
            private_sandbox: None,
            pending,
        }
    }

    pub fn private(server: Arc<Server>, key: Arc<Key>, template: &str) -> Self {
        Self {
            private_sandbox: Some(Mutex::default()),
            ..Self::shared(server, key, template, None)
        }
    }

    async fn dispatch(
        &self,
        call: Call,
        id: Option<&str>,
        output: &mut ToolOutput,
        cancelled: impl Future<Output = ()>,
    ) -> Result<()> {
        match call {
            Call::Guest(call) => self.call_guest(call, id, output, cancelled).await,
            Call::Checkpoint => {
                let entry = self.sandbox(id, output).await?;
                let _lease = self.lease(&entry, Duration::ZERO).await?;
                checkpoints::take(&self.server, &entry, output).await
            }
            Call::RollBack(request) => {
                let entry = self.existing_sandbox(id).await?;
                checkpoints::roll_back(&self.server, &entry, request, output).await?;
                self.lease(&entry, Duration::ZERO).await.map(drop)
            }
            Call::Discard => self.discard(id, output).await,
        }
    }

    async fn call_guest(
        &self,
        call: GuestCall,
        id: Option<&str>,
        output: &mut ToolOutput,
        cancelled: impl Future<Output = ()>,
    ) -> Result<()> {
        let time = call.timeout()?;
        let entry = self.sandbox(id, output).await?;
        let first_mount = self.server.mounts.common.first();
        let sandbox = Workspace {
            lease: self.lease(&entry, time).await?,
            folder: first_mount.map_or_else(Default::default, |mount| mount.guest_path().into()),
        };
        let mut cancelled = pin!(cancelled);
        if (&mut cancelled).now_or_never().is_some() {
            output.fail(execution::CANCELLED);
            return Ok(());
        }
        let outcome = match call {
            GuestCall::Code(code) => execution::cell(&sandbox, code, time, output, cancelled).await,
            GuestCall::Command(request) => {
                shell::run(&sandbox, request, time, output, cancelled).await
            }
            GuestCall::Write(write) => files::write(&sandbox, write, output).await,
            GuestCall::Read(read) => files::read(&sandbox, read, output).await,
            GuestCall::Edit(edit) => editing::edit(&sandbox, edit, output).await,
            GuestCall::List(list) => listing::list(&sandbox, list, output).await,
        };
        self.explain_denials(&sandbox.take_denials(), output);
        outcome
    }

    /// Leases the sandbox for a call of this length.
    async fn lease(&self, entry: &Arc<SandboxEntry>, time: Duration) -> Result<Lease> {
        let lease = self.server.sandboxes.lease(entry).await?;
        let (name, value) = METADATA_TAG;
        if entry.read(|record| record.metadata.get(name).is_some_and(|tag| tag == value)) {
            self.extend_timeout(entry, time).await?;
        }
        Ok(lease)
    }

    /// The call's sandbox, in any state. It starts none.
    async fn existing_sandbox(&self, id: Option<&str>) -> Result<Arc<SandboxEntry>> {
        match (&self.private_sandbox, id) {
            (Some(private_sandbox), _) => {
                let entry = private_sandbox.lock().await.clone();
                entry.ok_or_else(|| Code::NotFound.because("the sandbox has no checkpoint"))
            }
            (None, Some(id)) => self.server.sandboxes.find(&self.key, id),
            (None, None) => Err(Code::Invalid.because(format!("give the `{SANDBOX}`"))),
        }
    }

    async fn sandbox(
        &self,
        id: Option<&str>,
        output: &mut ToolOutput,
    ) -> Result<Arc<SandboxEntry>> {
        match (&self.private_sandbox, id) {
            (None, Some(id)) => self.server.sandboxes.find(&self.key, id),
            (None, None) => {
                let entry = self.start().await?;
                output.note(format!(
                    "Started the sandbox {}. Pass it as `{SANDBOX}` to go on in it.",
                    entry.id
                ));
                Ok(entry)
            }
            (Some(private_sandbox), _) => {
                let mut private_sandbox = private_sandbox.lock().await;
                if let Some(entry) = private_sandbox.clone()
                    && !self.recover_if_lost(&entry, output).await?
                {
                    *private_sandbox = None;
                    output.note("The sandbox had ended, so this call ran in a new and empty one.");
                }
                match &*private_sandbox {
                    Some(entry) => Ok(entry.clone()),
                    None => Ok(private_sandbox.insert(self.start().await?).clone()),
                }
            }
        }
    }

    /// Boots a lost sandbox on its disk, or else goes back to its last save or checkpoint.
    /// Returns false if nothing is left of it.
    async fn recover_if_lost(
        &self,
        entry: &Arc<SandboxEntry>,
        output: &mut ToolOutput,
    ) -> Result<bool> {
        if self
            .server
            .sandboxes
            .find_current(&self.key, &entry.id)
            .await
            .is_err()
        {
            return Ok(false);
        }
        if entry.state() != SandboxState::Lost {
            return Ok(true);
        }
        let saves = entry.read(|record| record.saves);
        let mut options = ResumeOptions::default();
        let note = if saves.has_final_disk {
            options.restore_scope = RestoreScope::Files;
            "The sandbox had crashed, and was started again. Its variables and processes are lost. \
             Its files are kept, but for what was written just before the crash."
        } else if saves.has_save {
            options.rolls_back = true;
            "The sandbox had ended, and went back to how it was at its last pause or rollback."
        } else if self.server.sandboxes.roll_back(entry, None).await.is_ok() {
            output.note("The sandbox had ended, and went back to its latest checkpoint.");
            return Ok(true);
        } else {
            self.server.sandboxes.remove(entry).await?;
            return Ok(false);
        };
        self.server.sandboxes.resume(entry, options).await?;
        output.note(note);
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

    /// A conversation may be idle for a long time, so its sandbox is paused rather than removed.
    async fn start(&self) -> Result<Arc<SandboxEntry>> {
        let max_retention = self.key.profile.settings.retention;
        let spec = SandboxSpec {
            template: Some(self.template.clone()),
            metadata: [(METADATA_TAG.0.into(), METADATA_TAG.1.into())].into(),
            on_timeout: OnTimeout::Pause,
            auto_resume: true,
            retention: Some(max_retention.map_or(RETENTION, |max| max.0.min(RETENTION))),
            ..SandboxSpec::default()
        };
        self.server.sandboxes.create(&self.key, spec).await
    }

    /// Keeps the sandbox running through a call of this length, and for the key's default timeout after.
    async fn extend_timeout(&self, entry: &Arc<SandboxEntry>, call: Duration) -> Result<()> {
        let settings = &self.key.profile.settings;
        let time = settings
            .timeout
            .0
            .saturating_add(call)
            .min(settings.max_timeout.0);
        self.server.sandboxes.extend_timeout(entry, time).await
    }

    async fn discard(&self, id: Option<&str>, output: &mut ToolOutput) -> Result<()> {
        let entry = match &self.private_sandbox {
            Some(private_sandbox) => private_sandbox.lock().await.take(),
            None => Some(self.existing_sandbox(id).await?),
        };
        if let Some(entry) = entry {
            self.server.sandboxes.remove(&entry).await?;
        }
        output.note("The sandbox is gone.");
        Ok(())
    }

    /// Explains denied connections, or the model would take them for an outage and try again.
    fn explain_denials(&self, denials: &[Denial], output: &mut ToolOutput) {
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
                output.note(format!(
                    "{destination} is allowed, but could not be reached: {reason}."
                ));
                continue;
            }
            let advice = match (&self.private_sandbox, flag) {
                (Some(_), Some(flag)) => {
                    format!("The user can allow it by adding {flag} to the command `spacelet mcp`")
                }
                _ => "Only the server's operator can allow it".into(),
            };
            output.note(format!(
                "The sandbox's network policy denied {destination}: {reason}. Trying again won't help. {advice}."
            ));
        }
        if denials.len() > SHOWN {
            output.note(format!(
                "{} more connections failed.",
                denials.len() - SHOWN
            ));
        }
    }

    fn setting(&self) -> Setting<'_> {
        let offered = self.server.templates.find(&self.key, &self.template);
        Setting {
            is_shared: self.private_sandbox.is_none(),
            template: offered
                .map_or_else(|| self.template.clone(), |offered| offered.source().into()),
            allowed: &self.key.profile.settings.allow,
            mounts: &self.server.mounts.common,
        }
    }
}

impl ServerHandler for Session {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("spacelet", env!("CARGO_PKG_VERSION")))
            .with_instructions(tools::instructions(&self.setting()))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::list(
            &self.setting(),
        )))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let mut arguments = request.arguments.unwrap_or_default();
        let id = self
            .private_sandbox
            .is_none()
            .then(|| arguments.remove(SANDBOX))
            .flatten();
        let call = Call::parse(&request.name, arguments).ok_or_else(|| {
            let message = format!("there is no tool {:?}", request.name);
            ErrorData::invalid_params(shorten(&message).into_owned(), None)
        })?;
        let mut output = ToolOutput::default();
        let outcome = async {
            let id: Option<String> = parse(id.unwrap_or_default())?;
            self.dispatch(call?, id.as_deref(), &mut output, self.cancelled(&context))
                .await
        };
        let mut has_sent_progress = false;
        let outcome = select! {
            outcome = outcome => outcome,
            never = send_progress(&context, &mut has_sent_progress) => match never {},
        };
        if let Err(problem) = outcome {
            output.fail(format!("The call failed: {problem}."));
        }
        let max_bytes = if has_sent_progress && self.private_sandbox.is_none() {
            MAX_STREAMED_RESULT_BYTES
        } else {
            MAX_RESULT_BYTES
        };
        Ok(output
            .finish(max_bytes)
            .await
            .map_err(|error| ErrorData::internal_error(error.to_string(), None))?
            .into())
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
        _ = context
            .peer
            .notify_progress(ProgressNotificationParam::new(token.clone(), seconds))
            .await;
    }
}
