//! The code interpreter: `POST /execute` and `/contexts`.
//!
//! Each language has a default context, whose id is the language's name. It starts at its first use.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spacelet_vmm::{
    Async, Cell, CellEvent, CellStatus, Context, ContextConfig, Error, Events, Language, Status,
};

use super::files::{ROOT, from_home, is_denied};
use super::guest::Guest;
use super::outlet::Outlet;
use super::refusal::{Code, Refusal, Result};
use super::request::Message;
use super::results::{self, Printed};

const HOME: &str = "/home/user";
const ALWAYS_LISTED: [&str; 2] = ["python", "javascript"];
/// Twice as many as a guest runs.
const MOST_NOTED: usize = 512;
const PRELUDE_TIMEOUT: Duration = Duration::from_secs(60);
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

/// A context as clients know it.
#[derive(Clone, Deserialize, Serialize)]
pub struct Known {
    id: String,
    language: String,
    cwd: String,
    /// The guest's id for it.
    number: u64,
}

pub async fn execute(guest: Guest, Message(execute): Message<Execute>) -> Result<Response> {
    let id = match (&execute.context_id, &execute.language) {
        (Some(_), Some(_)) => {
            return Err(Refusal::invalid("give a context or a language, not both"));
        }
        (Some(id), None) => id,
        (None, name) => language(name.as_deref())?.1,
    };
    let (known, context) = find_or_start(&guest, id).await?;
    let code = match &*known.language {
        "python" => unindented(&execute.code),
        _ => execute.code,
    };
    let variables = execute.env_vars.into_iter().flatten();
    let cell = variables.fold(Cell::new(code), |cell, it| cell.env(it.0, it.1));
    let (execution, events) = match context.submit(cell.clone()).await {
        Err(Error::Guest {
            kind: ErrorKind::BrokenPipe,
            ..
        }) => {
            revive(&guest, &known, &context).await?;
            context.submit(cell).await?
        }
        submitted => submitted?,
    };

    let (outlet, response) = Outlet::open("application/json");
    tokio::spawn(async move {
        let hidden_cells = u64::from(matches!(&*known.language, "python" | "typescript"));
        let outcome = tokio::select! {
            outcome = relay(&outlet, events, hidden_cells) => Some(outcome),
            () = outlet.abandoned() => None,
            never = outlet.repeat(KEEPALIVE_INTERVAL, KEEPALIVE.into()) => match never {},
        };
        match outcome {
            None => drop(execution.interrupt().await),
            Some(Err(_)) => outlet.cut().await,
            Some(Ok(())) => {}
        }
        drop(guest);
    });
    Ok(response)
}

/// Code for E2B often comes from an indented string, since Jupyter takes away the first line's indent.
fn unindented(code: &str) -> String {
    let is_code = |line: &&str| !matches!(line.trim_start().chars().next(), None | Some('#'));
    let first = code.lines().find(is_code).unwrap_or_default();
    let indent = &first[..first.len() - first.trim_start().len()];
    let lines = code.split_inclusive('\n');
    (lines.map(|line| line.strip_prefix(indent).unwrap_or(line))).collect()
}

async fn relay(
    outlet: &Outlet,
    mut events: Events<CellEvent, Async>,
    hidden_cells: u64,
) -> Result<()> {
    let (mut stdout, mut stderr) = (Printed::to("stdout"), Printed::to("stderr"));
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
            CellEvent::Ended(status) => {
                [stdout.flush(), stderr.flush(), ending(status, has_raised)].concat()
            }
            _ => stderr.add(b"[a result of over 32 MiB is missing here]\n"),
        };
        if !lines.is_empty() {
            outlet.send(lines).await;
        }
    }
    Ok(())
}

/// To the clients, a stream that ends without an error is a success.
fn ending(status: CellStatus, has_raised: bool) -> String {
    let (name, value) = match status {
        CellStatus::InterpreterDied(status) => {
            let how = match status {
                Status::Exited(code) => format!("exited with status {code}"),
                Status::Signaled(signal) => format!("was ended by signal {signal}"),
                Status::OutOfMemory => "ran out of memory".into(),
                _ => "was killed".into(),
            };
            let value = format!("the interpreter {how}; the next cell gets a new one");
            ("InterpreterDied", value)
        }
        _ if has_raised || status == CellStatus::Succeeded => return String::new(),
        _ => ("Interrupted", "the cell was interrupted".into()),
    };
    results::error(name, &value, "")
}

pub async fn create(guest: Guest, Message(new): Message<NewContext>) -> Result<Json<Value>> {
    let cwd = new.cwd.unwrap_or_else(|| HOME.into());
    let (known, _) = start(&guest, None, new.language.as_deref(), cwd).await?;
    Ok(Json(describe(&known.id, &known.language, &known.cwd)))
}

pub async fn list(guest: Guest) -> Json<Vec<Value>> {
    let contexts = guest.notes().contexts;
    let others = (contexts.iter()).filter(|it| !ALWAYS_LISTED.contains(&&*it.id));
    let others = others.map(|it| describe(&it.id, &it.language, &it.cwd));
    let defaults = ALWAYS_LISTED.map(|name| describe(name, name, HOME));
    Json(defaults.into_iter().chain(others).collect())
}

pub async fn restart(guest: Guest, Path(id): Path<String>) -> Result<()> {
    let (known, context) = find_or_start(&guest, &id).await?;
    let _turn = guest.turn().await;
    context.restart().await?;
    prepare(&known, &context).await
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
        other => Err(Refusal::unsupported(format_args!(
            "the language {other:?}, only python, javascript, typescript and bash"
        ))),
    }
}

async fn find_or_start(guest: &Guest, id: &str) -> Result<(Known, Context<Async>)> {
    let _turn = guest.turn().await;
    if let Some(known) = guest.notes().contexts.into_iter().find(|it| it.id == id) {
        match guest.context(known.number).await.map_err(Refusal::from) {
            Err(refusal) if refusal.code == Code::NotFound => forget(guest, known.number).await?,
            context => return Ok((known, context?)),
        }
    }
    if language(Some(id)).is_ok_and(|(_, name)| name == id) {
        return start(guest, Some(id), Some(id), HOME.into()).await;
    }
    let message = format!("there is no context {id:?}");
    Err(Refusal::new(Code::NotFound, message))
}

async fn start(
    guest: &Guest,
    id: Option<&str>,
    name: Option<&str>,
    cwd: String,
) -> Result<(Known, Context<Async>)> {
    let (language, name) = language(name)?;
    // A user's template has a working folder of its own, and perhaps no such home.
    let folder = if cwd == HOME { "" } else { &cwd };
    let config = ContextConfig::new(language).folder(from_home(folder));
    let config = (guest.variables().into_iter()).fold(config, |config, it| config.env(it.0, it.1));
    let mut context = guest.create_context(config.clone()).await;
    if is_denied(&context) {
        context = guest.create_context(config.user(ROOT)).await;
    }
    let context = context?;
    let known = Known {
        id: id.map_or_else(|| context.id().to_string(), String::from),
        language: name.into(),
        cwd,
        number: context.id(),
    };
    prepare(&known, &context).await?;
    let noted = known.clone();
    let note = guest.note(|notes| {
        // Ones that were closed through another interface stay in the notes until they are used.
        let excess = notes.contexts.len().saturating_sub(MOST_NOTED);
        notes.contexts.drain(..excess);
        notes.contexts.push(noted);
    });
    note.await.map(|()| (known, context))
}

async fn forget(guest: &Guest, number: u64) -> Result<()> {
    (guest.note(move |notes| notes.contexts.retain(|it| it.number != number))).await
}

/// Replaces an interpreter that has ended, unless another call has done so.
async fn revive(guest: &Guest, known: &Known, context: &Context<Async>) -> Result<()> {
    let _turn = guest.turn().await;
    let contexts = guest.contexts().await?;
    if (contexts.iter()).any(|it| it.id == known.number && !it.is_alive) {
        context.restart().await?;
        prepare(known, context).await?;
    }
    Ok(())
}

/// Queues a first cell, which gives Python's results their fields `data` and `chart`, or teaches
/// Node TypeScript.
async fn prepare(known: &Known, context: &Context<Async>) -> Result<()> {
    let code = match &*known.language {
        "python" => {
            let hooks = json!(include_str!("python/hooks.py"));
            let charts = json!(include_str!("python/charts.py"));
            format!("exec({hooks}, {{'CHARTS': {charts}}})")
        }
        "typescript" => format!("{{\n{}}}", include_str!("javascript/typescript.cjs")),
        _ => return Ok(()),
    };
    drop((context.submit(Cell::new(code).timeout(PRELUDE_TIMEOUT))).await?);
    Ok(())
}
