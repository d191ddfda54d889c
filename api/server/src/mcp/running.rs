//! The tools that run a cell or a command.

use std::time::Duration;

use serde::Deserialize;
use spacelet_vmm::{
    Async, Cell, CellEvent, CellStatus, Context, Language, ProcessEvent, Rich, Status,
};
use tokio::time::sleep;

use super::report::{Excerpt, Report};
use crate::{Lease, Result};

/// Clients give up after 60 s, and a cell that ignores its interrupt takes 10 s more.
pub const DEFAULT_SECONDS: u64 = 45;
pub const MOST_SECONDS: u64 = 3600;
pub const CANCELLED: &str = "It was cancelled.";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Code {
    code: String,
    language: Option<LanguageName>,
    pub timeout_seconds: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum LanguageName {
    Python,
    JavaScript,
    Bash,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shell {
    command: String,
    pub timeout_seconds: Option<u64>,
}

pub fn limit(seconds: Option<u64>) -> Result<Duration> {
    match seconds.unwrap_or(DEFAULT_SECONDS) {
        seconds @ 1..=MOST_SECONDS => Ok(Duration::from_secs(seconds)),
        _ => Err(crate::Code::Invalid
            .because(format!("timeout_seconds must be from 1 to {MOST_SECONDS}"))),
    }
}

pub async fn cell(
    sandbox: &Lease,
    code: Code,
    time: Duration,
    report: &mut Report,
    cancelled: impl Future<Output = ()>,
) -> Result<()> {
    let language = match code.language {
        None | Some(LanguageName::Python) => Language::Python,
        Some(LanguageName::JavaScript) => Language::JavaScript,
        Some(LanguageName::Bash) => Language::Bash,
    };
    let context = oldest_context(sandbox, language).await?;
    let (execution, mut events) = context.submit(Cell::new(code.code).timeout(time)).await?;
    let follow = async {
        let mut raised = Excerpt::default();
        loop {
            match events.receive().await? {
                Some(CellEvent::Stdout(bytes)) => report.stdout.add(&bytes),
                Some(CellEvent::Stderr(bytes)) => report.stderr.add(&bytes),
                Some(CellEvent::Display(rich) | CellEvent::Value(rich)) => present(&rich, report),
                Some(CellEvent::Error(error)) if error.traceback.is_empty() => {
                    raised.add_line(&format!("{}: {}", error.name, error.value));
                }
                Some(CellEvent::Error(error)) => raised.add_line(&error.traceback),
                Some(CellEvent::Missed) => report.values.add_line("[a result that was too large]"),
                Some(CellEvent::Ended(status)) => return Ok((status, raised.text())),
                Some(_) => {}
                None => return Err(crate::Code::Internal.because("the cell's end is missing")),
            }
        }
    };
    let (status, raised) = tokio::select! {
        ended = follow => ended?,
        () = cancelled => {
            report.fail(CANCELLED);
            return Ok(execution.interrupt().await?);
        }
    };
    match status {
        CellStatus::Succeeded => {}
        CellStatus::TimedOut => report.fail(format!(
            "It was interrupted after {time:?}. Its variables are kept. Raise timeout_seconds if it needs longer."
        )),
        CellStatus::InterpreterDied(status) => report.fail(format!(
            "The interpreter {}. Its variables are lost, but files are kept.",
            ending(status)
        )),
        _ if raised.is_empty() => report.fail("It was interrupted."),
        _ => report.fail(raised),
    }
    Ok(())
}

/// The guest's own list decides, so the choice holds across requests, pauses and restarts.
async fn oldest_context(sandbox: &Lease, language: Language) -> Result<Context<Async>> {
    let oldest = async || {
        let contexts = sandbox.contexts().await;
        contexts.map(|all| all.into_iter().find(|it| it.language == language))
    };
    let info = match oldest().await? {
        Some(info) => info,
        None => {
            let created = sandbox
                .create_context(sandbox.context_config(language))
                .await?;
            // Another call may have made one at the same time.
            let Some(info) = oldest().await?.filter(|it| it.id != created.id()) else {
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

fn present(rich: &Rich, report: &mut Report) {
    let mut images = rich.forms().filter(|it| it.0.starts_with("image/"));
    if !images.any(|(_, bytes)| report.show(bytes)) {
        let mut texts = rich
            .forms()
            .filter_map(|(_, bytes)| str::from_utf8(bytes).ok());
        (report.values).add_line(
            rich.text()
                .or_else(|| texts.next())
                .unwrap_or("[binary data]"),
        );
    }
}

pub async fn command(
    sandbox: &Lease,
    shell: Shell,
    time: Duration,
    report: &mut Report,
    cancelled: impl Future<Output = ()>,
) -> Result<()> {
    // The guest's own deadline would also take what the command leaves in the background.
    let command = sandbox.command("bash").args(["-c", "--", &shell.command]);
    let (process, mut events) = sandbox.spawn(&command).await?;
    let follow = async {
        loop {
            match events.receive().await? {
                Some(ProcessEvent::Stdout(bytes)) => report.stdout.add(&bytes),
                Some(ProcessEvent::Stderr(bytes)) => report.stderr.add(&bytes),
                Some(ProcessEvent::Ended(status)) => return Ok(status),
                Some(_) => {}
                None => return Err(crate::Code::Internal.because("the command's end is missing")),
            }
        }
    };
    let status = tokio::select! {
        status = follow => status?,
        () = sleep(time) => Status::TimedOut,
        () = cancelled => {
            report.fail(CANCELLED);
            return Ok(process.kill().await?);
        }
    };
    drop(events);
    match status {
        Status::Exited(0) => {}
        Status::TimedOut => {
            process.kill().await?;
            report.fail(format!(
                "It was killed after {time:?}. Raise timeout_seconds, or run it in the background."
            ));
        }
        status => report.fail(format!("It {}.", ending(status))),
    }
    Ok(())
}

fn ending(status: Status) -> String {
    match status {
        Status::Exited(code) => format!("exited with status {code}"),
        Status::Signaled(signal) => format!("was ended by signal {signal}"),
        Status::OutOfMemory => "was killed, as the sandbox ran out of memory".into(),
        _ => "was killed at its deadline".into(),
    }
}
