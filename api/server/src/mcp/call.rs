//! A tool's call, with its arguments parsed.

use std::time::Duration;

use rmcp::model::JsonObject;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::tools::{
    CHECKPOINT, DISCARD, EDIT_FILE, LIST_FILES, READ_FILE, ROLLBACK, RUN_CODE, RUN_COMMAND,
    WRITE_FILE,
};
use super::{checkpoints, editing, execution, files, listing, shell};
use crate::{Code, Result};

pub enum Call {
    Guest(GuestCall),
    Checkpoint,
    RollBack(checkpoints::RollBack),
    Discard,
}

/// A call that the running guest carries out.
pub enum GuestCall {
    Code(execution::RunCode),
    Command(shell::RunCommand),
    Write(files::Write),
    Read(files::Read),
    Edit(editing::Edit),
    List(listing::List),
}

impl Call {
    /// `None` if there is no such tool.
    pub fn parse(tool: &str, arguments: JsonObject) -> Option<Result<Self>> {
        let guest_call = match tool {
            RUN_CODE => parse(arguments).map(GuestCall::Code),
            RUN_COMMAND => parse(arguments).map(GuestCall::Command),
            WRITE_FILE => parse(arguments).map(GuestCall::Write),
            READ_FILE => parse(arguments).map(GuestCall::Read),
            EDIT_FILE => parse(arguments).map(GuestCall::Edit),
            LIST_FILES => parse(arguments).map(GuestCall::List),
            ROLLBACK => return Some(parse(arguments).map(Self::RollBack)),
            CHECKPOINT | DISCARD if !arguments.is_empty() => {
                Err(Code::Invalid.because("it has no such argument"))
            }
            CHECKPOINT => return Some(Ok(Self::Checkpoint)),
            DISCARD => return Some(Ok(Self::Discard)),
            _ => return None,
        };
        Some(guest_call.map(Self::Guest))
    }
}

impl GuestCall {
    /// How long its cell or command may run.
    pub fn timeout(&self) -> Result<Duration> {
        match self {
            Self::Code(code) => execution::timeout(code.timeout_seconds),
            Self::Command(request) => execution::timeout(request.timeout_seconds),
            _ => Ok(Duration::ZERO),
        }
    }
}

pub fn parse<T: DeserializeOwned>(arguments: impl Into<Value>) -> Result<T> {
    serde_json::from_value(arguments.into()).map_err(|error| Code::Invalid.because(error))
}
