//! The tool that runs a cell, and what it shares with the shell.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use spacelet_vmm::{Async, Cell, CellEvent, CellStatus, Context, Language, Rich, Status};

use super::display_text::display_text;
use super::tool_output::{Excerpt, ToolOutput};
use super::workspace::Workspace;
use crate::problem::check_range;
use crate::{Code, Result, language};

/// Clients give up after 60 s, and a cell that ignores its interrupt takes 10 s more.
pub const DEFAULT_SECONDS: u64 = 45;
pub const MAX_SECONDS: u64 = 3600;
pub const CANCELLED: &str = "It was cancelled.";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunCode {
    code: String,
    language: Option<language::Language>,
    pub timeout_seconds: Option<u64>,
}

pub fn timeout(seconds: Option<u64>) -> Result<Duration> {
    check_range(
        "timeout_seconds",
        seconds.unwrap_or(DEFAULT_SECONDS),
        1..=MAX_SECONDS,
    )
    .map(Duration::from_secs)
}

pub async fn cell(
    sandbox: &Workspace,
    code: RunCode,
    time: Duration,
    output: &mut ToolOutput,
    cancelled: impl Future<Output = ()>,
) -> Result<()> {
    let context = oldest_context(sandbox, code.language.unwrap_or_default().into()).await?;
    let (execution, mut events) = context.submit(Cell::new(code.code).timeout(time)).await?;
    let follow = async {
        let mut raised = Excerpt::default();
        loop {
            match events.receive().await? {
                Some(CellEvent::Stdout(bytes)) => output.stdout.add(&bytes),
                Some(CellEvent::Stderr(bytes)) => output.stderr.add(&bytes),
                Some(CellEvent::Display(rich) | CellEvent::Value(rich)) => {
                    add_display(&rich, output)
                }
                Some(CellEvent::Error(error)) if error.traceback.is_empty() => {
                    raised.add_line(&format!("{}: {}", error.name, error.value));
                }
                Some(CellEvent::Error(error)) => raised.add_line(&error.traceback),
                Some(CellEvent::Missed) => output.values.add_line("[a result that was too large]"),
                Some(CellEvent::Ended(status)) => return Ok((status, raised.text())),
                Some(_) => {}
                None => return Err(Code::Internal.because("the cell's end is missing")),
            }
        }
    };
    let (status, raised) = tokio::select! {
        ended = follow => ended?,
        () = cancelled => {
            output.fail(CANCELLED);
            return Ok(execution.interrupt().await?);
        }
    };
    match status {
        CellStatus::Succeeded => {}
        CellStatus::TimedOut => output.fail(format!(
            "It was interrupted after {time:?}. Its variables are kept. Raise timeout_seconds if it needs longer."
        )),
        CellStatus::InterpreterDied(status) => output.fail(format!(
            "The interpreter {}. Its variables are lost, but files are kept.",
            describe_exit(status)
        )),
        _ if raised.is_empty() => output.fail("It was interrupted."),
        _ => output.fail(raised),
    }
    Ok(())
}

/// Chooses from the guest's own list, so that every call gets the same context, even across pauses
/// and restarts of the server.
async fn oldest_context(sandbox: &Workspace, language: Language) -> Result<Context<Async>> {
    let oldest = async || {
        sandbox
            .contexts()
            .await
            .map(|all| all.into_iter().find(|info| info.language == language))
    };
    let info = match oldest().await? {
        Some(info) => info,
        None => {
            let config = sandbox.context_config(language, BTreeMap::new());
            let created = sandbox
                .create_context(config.folder(&sandbox.folder))
                .await?;
            // Another call may have made one at the same time.
            let Some(info) = oldest().await?.filter(|info| info.id != created.id()) else {
                return Ok(created);
            };
            created.close().await.map(|()| info)?
        }
    };
    let context = sandbox.context(info.id).await?;
    if !info.is_alive {
        context.restart().await?;
    }
    Ok(context)
}

fn add_display(rich: &Rich, output: &mut ToolOutput) {
    let mut images = rich
        .forms()
        .filter(|(media_type, _)| media_type.starts_with("image/"));
    if !images.any(|(_, bytes)| output.add_image(bytes)) {
        output.values.add_line(&display_text(rich.forms()));
    }
}

pub fn describe_exit(status: Status) -> String {
    match status {
        Status::Exited(code) => format!("exited with status {code}"),
        Status::Signaled(signal) => format!("was ended by signal {signal}"),
        Status::OutOfMemory => "was killed, as the sandbox ran out of memory".into(),
        _ => "was killed at its deadline".into(),
    }
}
