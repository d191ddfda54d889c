//! What the handlers of different calls share.

use std::process::Command;
use std::thread::Builder;

use rustix::io::Errno;
use spacelet_protocol::Bytes;
use spacelet_protocol::service::{Environment, Request, TerminalSize};

use crate::connection::ServiceConnection;
use crate::error::{Error, Result};
use crate::guest::Guest;
use crate::process::Process;
use crate::process::spawn::{SpawnOptions, spawn};
use crate::user::account::Account;
use crate::user::profile;

const STACK_BYTES: usize = 256 * 1024;

/// What a thread runs after it has started a process, a watch or a context, until that ends.
pub type EventLoop<'a> = Box<dyn FnOnce() + 'a>;

pub fn service_thread() -> Builder {
    Builder::new().stack_size(STACK_BYTES)
}

/// Finds the account that a call names, and gives this thread its groups.
pub fn assume_account(name: &str) -> Result<Account> {
    let account = profile::current().find_account(name)?;
    account.join_groups().map(|()| account)
}

/// Starts `command` as `account`, in the resolved `environment`.
pub fn spawn_as(
    guest: &Guest,
    mut command: Command,
    account: &Account,
    environment: &Environment,
    terminal: Option<TerminalSize>,
) -> Result<Process> {
    profile::current().customize(&mut command, account, environment);
    let options = SpawnOptions {
        user: Some(account.credentials),
        inherited: None,
        terminal,
    };
    spawn(&guest.cgroups, command, options)
}

/// The next part of an upload, or `None` at its end.
pub fn receive_chunk(connection: &mut ServiceConnection) -> Result<Option<Bytes>> {
    match connection.receive()? {
        Request::Data(bytes) => Ok(Some(bytes)),
        Request::DataEnd => Ok(None),
        _ => Err(unexpected_call()),
    }
}

/// The error for a call that is not valid at this point, or for this kind of object.
pub fn unexpected_call() -> Error {
    Error::new("carry out the call", Errno::PROTO)
}
