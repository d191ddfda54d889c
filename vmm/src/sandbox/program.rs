//! A program to run, and its result.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use spacelet_error::{Error, Result};
use spacelet_protocol::control::{Run, Source};
use spacelet_protocol::{self as protocol, Bytes, RunStatus};
use spacelet_proxy::Denial;

/// Linux's limit on one argument or variable, which `python3 -c` has too.
const MAX_ARGUMENT_BYTES: usize = 128 * 1024 - 1;

/// Which interpreter runs a program.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Language {
    /// `python3`.
    Python,
    /// `node`.
    JavaScript,
    /// `bash`, or `sh` in an image that has none.
    Bash,
}

impl Language {
    pub(super) fn to_protocol(self) -> protocol::Language {
        match self {
            Self::Python => protocol::Language::Python,
            Self::JavaScript => protocol::Language::JavaScript,
            Self::Bash => protocol::Language::Bash,
        }
    }
}

/// Code to run in a sandbox, as the template's account and in its working folder. In the built-in
/// templates those are `user` and `/home/user`.
#[derive(Debug, Clone)]
pub struct Program {
    pub(super) run: Run,
    pub(super) language: Language,
    /// Shared, so that the clone that each run takes is cheap.
    pub(super) input: Arc<Vec<u8>>,
    pub(super) timeout: Duration,
    pub(super) cpu_timeout: Option<Duration>,
    pub(super) output_limit: u64,
}

/// A path, an argument or a variable, for the protocol.
pub(super) fn to_bytes(text: impl AsRef<OsStr>) -> Bytes {
    Bytes::from(text.as_ref().as_bytes())
}

impl Program {
    /// The time that a program has unless [`timeout`](Self::timeout) is called.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

    /// Runs `code` as `python3 -c`, `node -e` or `bash -c` would. It must be under 128 KiB.
    pub fn code(language: Language, code: impl AsRef<OsStr>) -> Self {
        Self::new(language, Source::Code(to_bytes(code)))
    }

    /// Runs a file that is in the sandbox, as `python3 FILE`, `node FILE` or `bash FILE` would.
    pub fn file(language: Language, guest_path: impl AsRef<Path>) -> Self {
        Self::new(language, Source::File(to_bytes(guest_path.as_ref())))
    }

    /// Runs an executable of the sandbox, by its path or by a name to find in `PATH`.
    pub fn executable(program: impl AsRef<OsStr>) -> Self {
        Self::new(Language::Bash, Source::Executable(to_bytes(program)))
    }

    fn new(language: Language, source: Source) -> Self {
        Self {
            run: Run {
                language: language.to_protocol(),
                source,
                args: Vec::new(),
                env: Vec::new(),
                has_input: false,
            },
            language,
            input: Arc::default(),
            timeout: Self::DEFAULT_TIMEOUT,
            cpu_timeout: None,
            output_limit: 16 << 20,
        }
    }

    /// Adds arguments, which follow the code or the file's name.
    #[must_use]
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.run.args.extend(args.into_iter().map(to_bytes));
        self
    }

    /// Sets a variable. One that the interpreter reads at start-up costs a cold start of it.
    #[must_use]
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        set_variable(&mut self.run.env, name, value);
        self
    }

    /// Sets standard input, which is otherwise empty.
    #[must_use]
    pub fn input(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.input = Arc::new(input.into());
        self
    }

    /// Sets the time after which the program and all that it started are killed.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets the [CPU time](Outcome::cpu_time) after which the program and all that it started are
    /// killed. The host checks it every 10 ms.
    #[must_use]
    pub fn cpu_timeout(mut self, time: Duration) -> Self {
        self.cpu_timeout = Some(time);
        self
    }

    /// Sets how many bytes of each output stream are kept, 16 MiB by default. The rest is dropped.
    #[must_use]
    pub fn output_limit(mut self, bytes: u64) -> Self {
        self.output_limit = bytes;
        self
    }

    /// Checks what `exec` would, so that a warm interpreter accepts no more than a cold one.
    pub(super) fn request(&self, has_input: bool) -> Result<Run> {
        match &self.run.source {
            Source::Code(code) => check_argument("the code", code)?,
            Source::File(path) | Source::Executable(path) => {
                check_argument("the program's path", path)?
            }
        }
        check_arguments(&self.run.args)?;
        check_variables(&self.run.env)?;
        Ok(Run {
            has_input,
            ..self.run.clone()
        })
    }
}

pub(super) fn set_variable(
    env: &mut Vec<(Bytes, Bytes)>,
    name: impl AsRef<OsStr>,
    value: impl AsRef<OsStr>,
) {
    let name = to_bytes(name);
    env.retain(|(earlier, _)| *earlier != name);
    env.push((name, to_bytes(value)));
}

pub(super) fn check_variables(env: &[(Bytes, Bytes)]) -> Result<()> {
    for (name, value) in env {
        let what = format!("the variable {:?}", OsStr::from_bytes(name));
        if name.is_empty() || name.contains(&b'=') {
            return Err(Error::invalid(what, "needs a name, with no `=` in it"));
        }
        check_argument(&what, &[name, b"=".as_slice(), value].concat())?;
    }
    Ok(())
}

pub(super) fn check_arguments(args: &[Bytes]) -> Result<()> {
    args.iter()
        .try_for_each(|arg| check_argument("an argument", arg))
}

pub(super) fn check_argument(what: &str, text: &[u8]) -> Result<()> {
    if text.len() > MAX_ARGUMENT_BYTES {
        return Err(Error::invalid(
            what,
            "is 128 KiB or longer; put it in a file",
        ));
    }
    if text.contains(&0) {
        return Err(Error::invalid(what, "holds a NUL byte; put it in a file"));
    }
    Ok(())
}

/// How a program ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It exited with this status.
    Exited(u8),
    /// This signal killed it.
    Signaled(u8),
    /// It was killed at its deadline.
    TimedOut,
    /// It was killed because the sandbox's memory ran out.
    OutOfMemory,
    /// It was killed at its [limit on CPU time](Program::cpu_timeout).
    CpuTimedOut,
}

impl Status {
    pub(super) fn from_protocol(status: RunStatus) -> Self {
        match status {
            RunStatus::Code(code) => Self::Exited(code),
            // Callers add 128 to make an exit status.
            RunStatus::Signal(signal) => Self::Signaled(signal & 0x7f),
            RunStatus::TimedOut => Self::TimedOut,
            RunStatus::OutOfMemory => Self::OutOfMemory,
        }
    }
}

/// All about a finished program but its output.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// How its main process ended.
    pub status: Status,
    /// Whether output was dropped, as at the [limit](Program::output_limit).
    pub truncated: bool,
    /// Whether any of its processes, the main one or another, was killed for lack of memory.
    pub memory_ran_out: bool,
    /// Whether it filled the sandbox's disk.
    pub disk_full: bool,
    /// The first 100 distinct connections and requests that the network policy refused it, or
    /// that it allowed but whose server could not be reached.
    pub denied: Vec<Denial>,
    /// The CPU time that the whole sandbox took meanwhile, as the host measures it. For a first
    /// program it can include a few milliseconds of the sandbox's start.
    pub cpu_time: Duration,
    /// The most bytes that its processes held at once, with the interpreter and the files that they
    /// brought into the page cache. The guest reports it, unless it was saved with protocol version 1.
    pub peak_memory: Option<u64>,
}

/// A finished program, with its output.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    pub outcome: Outcome,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_exec_would_refuse_is_refused_by_name() {
        let python = |code: &str| Program::code(Language::Python, code);
        let refusal = |program: Program| program.request(false).unwrap_err().to_string();
        assert!(refusal(python(&"#".repeat(128 * 1024))).starts_with("the code is 128 KiB"));
        assert!(refusal(python("").args(["a\0"])).starts_with("an argument holds a NUL"));
        assert!(refusal(python("").env("A=B", "")).starts_with("the variable \"A=B\" needs"));
        assert!(
            python(&"#".repeat(MAX_ARGUMENT_BYTES))
                .request(false)
                .is_ok()
        );
    }

    #[test]
    fn the_last_value_of_a_variable_wins() {
        let program = Program::code(Language::Bash, "")
            .env("A", "1")
            .env("A", "2");
        assert_eq!(
            program.request(false).unwrap().env,
            [(to_bytes("A"), to_bytes("2"))]
        );
    }
}
