//! What to start as a process.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use spacelet_error::{Error, Result};
use spacelet_protocol::Bytes;
use spacelet_protocol::service::{Size, Spawn, Surroundings};

use crate::sandbox::program::{bytes, check_argument, check_variables, set_variable};

/// Well within a message, so that the guest can repeat it in a list.
const MOST_BYTES: usize = 512 << 10;

/// A program to [spawn](crate::Sandbox::spawn). By default it runs as the template's account in its
/// working folder, with no input and no deadline.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Command(Spawn);

impl Command {
    /// Runs `program`, which is a path or a name to find in `PATH`.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self(Spawn {
            program: bytes(program),
            args: Vec::new(),
            surroundings: default_surroundings(),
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
        self.0.args.extend(args.into_iter().map(bytes));
        self
    }

    /// Sets a variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        set_variable(&mut self.0.surroundings.env, name, value);
        self
    }

    /// Runs it as this account of the guest, such as `root`.
    pub fn user(mut self, name: impl Into<String>) -> Self {
        self.0.surroundings.user = name.into();
        self
    }

    /// Sets the working folder. A relative path starts at the template's, or at another account's home.
    pub fn folder(mut self, path: impl AsRef<Path>) -> Self {
        self.0.surroundings.folder = bytes(path.as_ref());
        self
    }

    /// Keeps standard input open, for [`Process::write`](crate::Process::write).
    pub fn open_input(mut self) -> Self {
        self.0.has_input = true;
        self
    }

    /// Gives it a terminal in place of pipes. All its output then counts as standard output.
    pub fn terminal(mut self, columns: u16, rows: u16) -> Self {
        self.0.terminal = Some(Size { columns, rows });
        self
    }

    /// Sets the time after which it and all that it started are killed.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout_millis = Some(millis(timeout));
        self
    }

    /// Attaches a note, by which to know it in [`Sandbox::processes`](crate::Sandbox::processes).
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.0.label = Some(label.into());
        self
    }

    pub(super) fn request(&self) -> Result<Spawn> {
        let Spawn { program, args, .. } = &self.0;
        check_argument("the program's path", program)?;
        (args.iter()).try_for_each(|arg| check_argument("an argument", arg))?;
        check_surroundings(&self.0.surroundings)?;
        check_size("the command", &self.0)?;
        Ok(self.0.clone())
    }
}

pub(super) fn default_surroundings() -> Surroundings {
    Surroundings {
        user: String::new(),
        folder: Bytes::new(),
        env: Vec::new(),
    }
}

pub(super) fn check_surroundings(surroundings: &Surroundings) -> Result<()> {
    check_path(&surroundings.folder)?;
    check_variables(&surroundings.env)?;
    check_size("the environment", surroundings)
}

pub(super) fn check_path(path: &[u8]) -> Result<()> {
    match path.contains(&0) {
        true => Err(Error::invalid("a path", "holds a NUL byte")),
        false => Ok(()),
    }
}

pub(super) fn check_size(what: &str, message: &impl serde::Serialize) -> Result<()> {
    match postcard::experimental::serialized_size(message) {
        Ok(..=MOST_BYTES) => Ok(()),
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
pub(super) fn os<T: for<'a> From<&'a OsStr>>(bytes: &[u8]) -> T {
    OsStr::from_bytes(bytes).into()
}
