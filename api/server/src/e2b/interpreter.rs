//! The code interpreter: `POST /execute` and `/contexts`.
//!
//! Each language has a default context, whose id is the language's name. It starts at its first use.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};
use spacelet_vmm::{
    Async, Cell, CellEvent, CellStatus, Context, ContextConfig, Error, Events, Language, Status,
};

use super::body_sender::BodySender;
use super::error::{E2bError, Result};
use super::extract::JsonBody;
use super::files::{expand_home, is_denied};
use super::guest::{Guest, ROOT};
use super::results::{self, OutputLines};
use super::stored::StoredContext;
use crate::Code;

const HOME: &str = "/home/user";
const ALWAYS_LISTED: [&str; 2] = ["python", "javascript"];
/// Twice as many contexts as a guest runs.
const MAX_STORED_CONTEXTS: usize = 512;
const PRELUDE_TIMEOUT: Duration = Duration::from_secs(60);
/// Keeps a cell out of IPython's history and its count of cells.
const SETUP_VARIABLE: &str = "SPACELET_SETUP_CELL";
/// Proxies and Node's `fetch` give up on a silent response. The SDKs skip a line of this type.
const KEEPALIVE: &str = "{\"type\":\"keepalive\"}\n";
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

pub async fn execute(guest: Guest, JsonBody(execute): JsonBody<Execute>) -> Result<Response> {
    let id = match (&execute.context_id, &execute.language) {
        (Some(_), Some(_)) => {
            return Err(E2bError::invalid("give a context or a language, not both"));
        }
        (Some(id), None) => id,
        (None, name) => language(name.as_deref())?.1,
    };
    let (stored, context) = find_or_start(&guest, id).await?;
    let code = match &*stored.language {
        "python" => unindented(&execute.code),
        _ => execute.code,
    };
    let mut cell = Cell::new(code);
    for (name, value) in execute.env_vars.unwrap_or_default() {
        cell = cell.env(name, value);
    }
    let (execution, events) = match context.submit(cell.clone()).await {
        Err(Error::Guest {
            kind: ErrorKind::BrokenPipe,
            ..
        }) => {
            restart_if_dead(&guest, &stored, &context).await?;
            context.submit(cell).await?
        }
        submitted => submitted?,
    };

    let (sender, response) = BodySender::open("application/json");
    tokio::spawn(async move {
        let hidden_cells = u64::from(matches!(&*stored.language, "python" | "typescript"));
        let outcome = tokio::select! {
            outcome = relay(&sender, events, hidden_cells) => Some(outcome),
            () = sender.disconnected() => None,
            never = sender.repeat(KEEPALIVE_INTERVAL, KEEPALIVE.into()) => match never {},
        };
        match outcome {
            None => drop(execution.interrupt().await),
            Some(Err(_)) => sender.abort().await,
            Some(Ok(())) => {}
        }
        drop(guest);
    });
    Ok(response)
}

/// Code for E2B often comes from an indented string, since Jupyter removes the first line's indent.
/// An image without IPython doesn't, and IPython would take the indent of a comment for the code's.
fn unindented(code: &str) -> String {
    let is_code = |line: &&str| !matches!(line.trim_start().chars().next(), None | Some('#'));
    let mut lines = code.split_inclusive('\n').peekable();
    let mut unindented = String::with_capacity(code.len());
    while let Some(line) = lines.next_if(|line| !is_code(line)) {
        unindented.push_str(line.trim_start_matches([' ', '\t']));
    }
    let first = lines.peek().copied().unwrap_or_default();
    let indent = &first[..first.len() - first.trim_start().len()];
    unindented.extend(lines.map(|line| line.strip_prefix(indent).unwrap_or(line)));
    unindented
}

async fn relay(
    sender: &BodySender,
    mut events: Events<CellEvent, Async>,
    hidden_cells: u64,
) -> Result<()> {
    let mut stdout = OutputLines::new("stdout");
    let mut stderr = OutputLines::new("stderr");
    let mut has_raised = false;
    while let Some(event) = events.receive().await? {
        let lines = match event {
            CellEvent::Began(number) => results::count(number.saturating_sub(hidden_cells)),
            CellEvent::Stdout(bytes) => stdout.add(&bytes),
            CellEvent::Stderr(bytes) => stderr.add(&bytes),
            CellEvent::Display(rich) => results::result(&rich, false),
            CellEvent::Value(rich) => results::result(&rich, true),
            CellEvent::Error(error) => {
                has_raised = true;
                results::error(&error.name, &error.value, &error.traceback)
            }
            CellEvent::Ended(status) => [
                stdout.flush(),
                stderr.flush(),
                failure_line(status, has_raised),
            ]
            .concat(),
            _ => stderr.add(b"[a result of over 32 MiB is missing here]\n"),
        };
        if !lines.is_empty() {
            sender.send(lines).await;
        }
    }
    Ok(())
}

/// The error line for a cell that failed without raising. Clients take a stream that ends without
/// an error for a success.
fn failure_line(status: CellStatus, has_raised: bool) -> String {
    let (name, value) = match status {
        CellStatus::InterpreterDied(status) => {
            let cause = match status {
                Status::Exited(code) => format!("exited with status {code}"),
                Status::Signaled(signal) => format!("was ended by signal {signal}"),
                Status::OutOfMemory => "ran out of memory".into(),
                _ => "was killed".into(),
            };
            (
                "InterpreterDied",
                format!("the interpreter {cause}; the next cell gets a new one"),
            )
        }
        _ if has_raised || status == CellStatus::Succeeded => return String::new(),
        _ => ("Interrupted", "the cell was interrupted".into()),
    };
    results::error(name, &value, "")
}

pub async fn create(guest: Guest, JsonBody(new): JsonBody<NewContext>) -> Result<Json<Value>> {
    let (stored, _) = start(
        &guest,
        None,
        new.language.as_deref(),
        new.cwd.unwrap_or_else(|| HOME.into()),
    )
    .await?;
    Ok(Json(describe(&stored.id, &stored.language, &stored.cwd)))
}

pub async fn list(guest: Guest) -> Json<Vec<Value>> {
    let contexts = guest.stored_data().contexts;
    let others = contexts
        .iter()
        .filter(|context| !ALWAYS_LISTED.contains(&&*context.id))
        .map(|context| describe(&context.id, &context.language, &context.cwd));
    let defaults = ALWAYS_LISTED.map(|name| describe(name, name, HOME));
    Json(defaults.into_iter().chain(others).collect())
}

pub async fn restart(guest: Guest, Path(id): Path<String>) -> Result<()> {
    let (stored, context) = find_or_start(&guest, &id).await?;
    let _guard = guest.lock_stored_data().await;
    context.restart().await?;
    prepare(&stored, &context).await
}

pub async fn remove(guest: Guest, Path(id): Path<String>) -> Result<()> {
    let (_, context) = find_or_start(&guest, &id).await?;
    forget(&guest, context.id()).await?;
    Ok(context.close().await?)
}

fn describe(id: &str, language: &str, cwd: &str) -> Value {
    json!({"id": id, "language": language, "cwd": cwd})
}

fn language(name: Option<&str>) -> Result<(Language, &'static str)> {
    match &*name.unwrap_or("python").trim().to_lowercase() {
        "python" => Ok((Language::Python, "python")),
        "javascript" | "js" => Ok((Language::JavaScript, "javascript")),
        "typescript" | "ts" => Ok((Language::JavaScript, "typescript")),
        "bash" => Ok((Language::Bash, "bash")),
        other => Err(E2bError::unsupported(format_args!(
            "the language {other:?}, only python, javascript, typescript and bash"
        ))),
    }
}

async fn find_or_start(guest: &Guest, id: &str) -> Result<(StoredContext, Context<Async>)> {
    let _guard = guest.lock_stored_data().await;
    if let Some(stored) = guest
        .stored_data()
        .contexts
        .into_iter()
        .find(|context| context.id == id)
    {
        match guest.context(stored.guest_id).await.map_err(E2bError::from) {
            Err(error) if error.is_not_found() => forget(guest, stored.guest_id).await?,
            context => return Ok((stored, context?)),
        }
    }
    if language(Some(id)).is_ok_and(|(_, name)| name == id) {
        return start(guest, Some(id), Some(id), HOME.into()).await;
    }
    Err(E2bError::new(
        Code::NotFound,
        format!("there is no context {id:?}"),
    ))
}

async fn start(
    guest: &Guest,
    id: Option<&str>,
    name: Option<&str>,
    cwd: String,
) -> Result<(StoredContext, Context<Async>)> {
    let (language, name) = language(name)?;
    // A user's template has a working folder of its own, and perhaps no such home.
    let folder = match cwd.as_str() {
        HOME => "",
        other => other,
    };
    let mut config = ContextConfig::new(language).folder(expand_home(folder));
    for (name, value) in guest.variables() {
        config = config.env(name, value);
    }
    let context = match guest.create_context(config.clone()).await {
        denied if is_denied(&denied) => guest.create_context(config.user(ROOT)).await?,
        created => created?,
    };
    let stored = StoredContext {
        id: id.map_or_else(|| context.id().to_string(), String::from),
        language: name.into(),
        cwd,
        guest_id: context.id(),
    };
    prepare(&stored, &context).await?;
    let new_context = stored.clone();
    guest
        .update_stored_data(|data| {
            // Contexts that were closed through another adapter stay listed until they are used.
            let excess = data.contexts.len().saturating_sub(MAX_STORED_CONTEXTS);
            data.contexts.drain(..excess);
            data.contexts.push(new_context);
        })
        .await?;
    Ok((stored, context))
}

async fn forget(guest: &Guest, guest_id: u64) -> Result<()> {
    guest
        .update_stored_data(move |data| {
            data.contexts.retain(|context| context.guest_id != guest_id)
        })
        .await
}

/// Replaces an interpreter that has ended, unless another call has done so.
async fn restart_if_dead(
    guest: &Guest,
    stored: &StoredContext,
    context: &Context<Async>,
) -> Result<()> {
    let _guard = guest.lock_stored_data().await;
    let contexts = guest.contexts().await?;
    if contexts
        .iter()
        .any(|info| info.id == stored.guest_id && !info.is_alive)
    {
        context.restart().await?;
        prepare(stored, context).await?;
    }
    Ok(())
}

/// Queues a first cell, which gives Python's results their fields `data` and `chart`, or makes
/// Node accept TypeScript.
async fn prepare(stored: &StoredContext, context: &Context<Async>) -> Result<()> {
    let code = match &*stored.language {
        "python" => {
            let hooks = json!(include_str!("python/hooks.py"));
            let charts = json!(include_str!("python/charts.py"));
            format!("exec({hooks}, {{'CHARTS': {charts}}})")
        }
        "typescript" => format!("{{\n{}}}", include_str!("javascript/typescript.cjs")),
        _ => return Ok(()),
    };
    let cell = Cell::new(code).env(SETUP_VARIABLE, "1");
    drop(context.submit(cell.timeout(PRELUDE_TIMEOUT)).await?);
    Ok(())
}
