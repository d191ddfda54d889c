//! What to start as a process.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use spacelet_error::{Error, Result};
use spacelet_protocol::Bytes;
use spacelet_protocol::service::{Environment, Spawn, TerminalSize};

use crate::sandbox::program::{
    check_argument, check_arguments, check_variables, set_variable, to_bytes,
};

/// Well within a frame, so that the guest can repeat a command in its list of processes.
const MAX_REQUEST_BYTES: usize = 512 << 10;

/// A program to [spawn](crate::Sandbox::spawn). By default it runs as the template's account in its
/// working folder, with no input and no deadline.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Command(pub(super) Spawn);

impl Command {
    /// Runs `program`, which is a path or a name to find in `PATH`.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self(Spawn {
            program: to_bytes(program),
            args: Vec::new(),
            environment: Environment::default(),
            has_input: false,
            terminal: None,
            timeout_millis: None,
            label: None,
        })
    }

    /// Runs `script` with `bash -c`.
    pub fn shell(script: impl AsRef<OsStr>) -> Self {
        Self::new("bash").args(["-c", "--"]).args([script])
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.0.args.extend(args.into_iter().map(to_bytes));
        self
    }

    /// Sets a variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        set_variable(&mut self.0.environment.env, name, value);
        self
    }

    /// Runs it as this account of the guest, such as `root`.
    pub fn user(mut self, name: impl Into<String>) -> Self {
        self.0.environment.user = name.into();
        self
    }

    /// Sets the working folder. A relative path starts at the template's, or at another account's
    /// home.
    pub fn folder(mut self, path: impl AsRef<Path>) -> Self {
        self.0.environment.folder = to_bytes(path.as_ref());
        self
    }

    /// Keeps standard input open, for [`Process::write`](crate::Process::write).
    pub fn open_input(mut self) -> Self {
        self.0.has_input = true;
        self
    }

    /// Gives it a terminal in place of pipes. All its output then counts as standard output.
    pub fn terminal(mut self, columns: u16, rows: u16) -> Self {
        self.0.terminal = Some(TerminalSize { columns, rows });
        self
    }

    /// Sets the time after which it and all that it started are killed.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout_millis = Some(millis(timeout));
        self
    }

    /// Attaches a note, by which to recognize it in
    /// [`Sandbox::processes`](crate::Sandbox::processes).
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.0.label = Some(label.into());
        self
    }

    pub(super) fn request(&self) -> Result<Spawn> {
        check_argument("the program's path", &self.0.program)?;
        check_arguments(&self.0.args)?;
        check_environment(&self.0.environment)?;
        check_size("the command", &self.0)?;
        Ok(self.0.clone())
    }
}

pub(super) fn check_environment(environment: &Environment) -> Result<()> {
    checked_path(OsStr::from_bytes(&environment.folder))?;
    check_variables(&environment.env)?;
    check_size("the environment", environment)
}

pub(super) fn checked_path(path: impl AsRef<OsStr>) -> Result<Bytes> {
    if path.as_ref().as_bytes().contains(&0) {
        return Err(Error::invalid("a path", "holds a NUL byte"));
    }
    Ok(to_bytes(path))
}

pub(super) fn check_size(what: &str, message: &impl serde::Serialize) -> Result<()> {
    match postcard::experimental::serialized_size(message) {
        Ok(..=MAX_REQUEST_BYTES) => Ok(()),
        _ => Err(Error::invalid(
            what,
            "is over 512 KiB; put some of it in a file",
        )),
    }
}

pub(super) fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// The guest's bytes as an `OsString` or a `PathBuf`.
pub(super) fn from_bytes<T: for<'a> From<&'a OsStr>>(bytes: &[u8]) -> T {
    OsStr::from_bytes(bytes).into()
}
