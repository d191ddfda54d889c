//! Starts a sandbox's first process in the warm Python, if that process is `python3 -c CODE`.
//!
//! A script always starts cold, since other processes may look for its name in `ps`.

use spacelet_protocol::Language;
use spacelet_protocol::control::{Run, Source};
use spacelet_protocol::service::Spawn;

use crate::files::os_str;
use crate::guest::Guest;
use crate::process::Process;
use crate::process::program::Program;
use crate::user::account::Account;
use crate::user::profile;

/// `None` if the process must start cold. The request's environment must be resolved.
pub fn try_start(guest: &Guest, request: &Spawn, account: &Account) -> Option<Process> {
    let (code, args) = request.python_code()?;
    let environment = &request.environment;
    let profile = profile::current();
    if request.terminal.is_some()
        || !profile.is_default_account(account)
        || os_str(&environment.folder) != profile.account.folder
        || environment.env.iter().any(|(name, _)| name[..] == *b"PATH")
        || profile.find("python3").is_none()
    {
        return None;
    }
    let run = Run {
        language: Language::Python,
        source: Source::Code(code.clone()),
        args: args.to_vec(),
        env: environment.env.clone(),
        has_input: request.has_input,
    };
    guest.runners().start_process(&Program::new(&run).ok()?)
}
