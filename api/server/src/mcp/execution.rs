//! The tools that run a cell or a command.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use spacelet_vmm::{
    Async, Cell, CellEvent, CellStatus, Context, Language, ProcessEvent, Rich, Status,
};
use tokio::time::sleep;

use super::display_text::display_text;
use super::tool_output::{Excerpt, ToolOutput};
use crate::core::Lease;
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunCommand {
    command: String,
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
    sandbox: &Lease,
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
async fn oldest_context(sandbox: &Lease, language: Language) -> Result<Context<Async>> {
    let oldest = async || {
        sandbox
            .contexts()
            .await
            .map(|all| all.into_iter().find(|info| info.language == language))
    };
    let info = match oldest().await? {
        Some(info) => info,
        None => {
            let created = sandbox
                .create_context(sandbox.context_config(language, BTreeMap::new()))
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

pub async fn command(
    sandbox: &Lease,
    request: RunCommand,
    time: Duration,
    output: &mut ToolOutput,
    cancelled: impl Future<Output = ()>,
) -> Result<()> {
    // No timeout is set in the guest, since it would also kill what the command leaves
    // in the background.
    let command = sandbox
        .command("bash", BTreeMap::new())
        .args(["-c", "--", &request.command]);
    let (process, mut events) = sandbox.spawn(&command).await?;
    let follow = async {
        loop {
            match events.receive().await? {
                Some(ProcessEvent::Stdout(bytes)) => output.stdout.add(&bytes),
                Some(ProcessEvent::Stderr(bytes)) => output.stderr.add(&bytes),
                Some(ProcessEvent::Ended(status)) => return Ok(status),
                Some(_) => {}
                None => return Err(Code::Internal.because("the command's end is missing")),
            }
        }
    };
    let status = tokio::select! {
        status = follow => status?,
        () = sleep(time) => Status::TimedOut,
        () = cancelled => {
            output.fail(CANCELLED);
            return Ok(process.kill().await?);
        }
    };
    drop(events);
    match status {
        Status::Exited(0) => {}
        Status::TimedOut => {
            process.kill().await?;
            output.fail(format!(
                "It was killed after {time:?}. Raise timeout_seconds, or run it in the background."
            ));
        }
        status => output.fail(format!("It {}.", describe_exit(status))),
    }
    Ok(())
}

fn describe_exit(status: Status) -> String {
    match status {
        Status::Exited(code) => format!("exited with status {code}"),
        Status::Signaled(signal) => format!("was ended by signal {signal}"),
        Status::OutOfMemory => "was killed, as the sandbox ran out of memory".into(),
        _ => "was killed at its deadline".into(),
    }
}
