//! What a `Run` asks for, as a cold interpreter's command or as a warm runner's job.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::process::Command;

use rustix::io::Errno;
use spacelet_protocol::Language;
use spacelet_protocol::control::{Run, Source};

use crate::error::{Error, Result};
use crate::files::os_str;
use crate::user::profile;

/// The kernel's limit on one argument or variable, less its terminator.
const MAX_STRING_BYTES: usize = 128 * 1024 - 1;

// Variables that are read at start-up, and so come too late for a warm runner. A final `*` matches
// any suffix.
const READ_BY_ALL: &str = "HOME LANG LANGUAGE LC_* LOCPATH GCONV_PATH TZ TZDIR LD_* MALLOC_* \
    GLIBC_TUNABLES OPENSSL_* SSL_*";
const READ_BY_PYTHON: &str = "PYTHON* _PYTHON* __PYVENV_LAUNCHER__ MIMALLOC_* SETUPTOOLS_* COVERAGE_* \
    MATPLOTLIB* MPL* NPY_* NUMPY_* OMP_* OPENBLAS_* PANDAS_*";
const READ_BY_NODE: &str = "NODE_* UV_* V8_* ICU_* FORCE_COLOR NO_COLOR";
/// Matches `NODE_*`, but is common, and only packages read it.
const NOT_READ_BY_NODE: &[u8] = b"NODE_ENV";

/// A request whose strings `execve` would accept.
pub struct Program<'a> {
    pub run: &'a Run,
    /// The file or the code, in a form that no interpreter takes for an option.
    source: Cow<'a, [u8]>,
}

impl<'a> Program<'a> {
    pub fn new(run: &'a Run) -> Result<Self> {
        let source = match (&run.source, run.language) {
            (Source::File(path), _) => escape_option(path, b"./"),
            (Source::Executable(code), _) | (Source::Code(code), Language::Python) => {
                Cow::from(&code[..])
            }
            (Source::Code(code), _) => escape_option(code, b" "),
        };
        check_exec_string("pass the code or its path", &source, 0)?;
        for argument in &run.args {
            check_exec_string("pass an argument", argument, 0)?;
        }
        for (name, value) in &run.env {
            if name.is_empty() || name.contains(&b'=') || name.contains(&0) {
                let action = format!("name a variable \"{:.80}\"", os_str(name).display());
                return Err(Error::new(action, Errno::INVAL));
            }
            check_exec_string("set a variable", value, name.len() + 1)?;
        }
        Ok(Self { run, source })
    }

    pub fn cold_command(&self) -> Result<Command> {
        let source = os_str(&self.source);
        let mut command = match self.run.source {
            Source::Executable(_) => executable(source),
            _ => interpreter(self.run.language)?,
        };
        match (&self.run.source, self.run.language) {
            (Source::Executable(_), _) => &mut command,
            (Source::File(_), _) => command.arg(source),
            (_, Language::Python) => command.arg("-c").arg(source),
            (_, Language::JavaScript) => command.arg("-e").arg(source).arg("--"),
            (_, Language::Bash) => command.arg("-c").arg(source).arg("bash"),
        };
        command.args(self.run.args.iter().map(|argument| os_str(argument)));
        command.envs(
            self.run
                .env
                .iter()
                .map(|(name, value)| (os_str(name), os_str(value))),
        );
        Ok(command)
    }

    /// The job for a warm runner, or `None` if only a cold interpreter would run the program
    /// correctly.
    ///
    /// A job is UTF-8, in fields that each end in NUL: `file` or `code`, that file or code, the
    /// number of arguments, the arguments, then a name and a value for each variable.
    pub fn job(&self) -> Option<Vec<u8>> {
        let Run { args, env, .. } = self.run;
        if env
            .iter()
            .any(|(name, _)| is_read_at_start(self.run.language, name))
        {
            return None;
        }
        let kind: &[u8] = match self.run.source {
            Source::File(_) => b"file",
            Source::Code(_) => b"code",
            Source::Executable(_) => return None,
        };
        let count = args.len().to_string();
        let fields = [kind, &self.source, count.as_bytes()]
            .into_iter()
            .chain(args.iter().map(|argument| &argument[..]))
            .chain(env.iter().flat_map(|(name, value)| [&name[..], &value[..]]));
        let mut job = Vec::new();
        for field in fields {
            job.extend_from_slice(field);
            job.push(0);
        }
        if self.source.is_empty() || str::from_utf8(&job).is_err() {
            return None;
        }
        Some(job)
    }
}

/// The interpreter, in the working folder and with the default environment.
pub fn interpreter(language: Language) -> Result<Command> {
    let profile = profile::current();
    Ok(profile.command(match language {
        Language::Python => profile.require_program(&["python3", "python"])?,
        Language::JavaScript => profile.require_program(&["node"])?,
        Language::Bash => profile.shell()?,
    }))
}

/// Any program, in the working folder and with the default environment. Clients ask for bash
/// whatever the image is, so an image without bash runs its own shell instead.
pub fn executable(program: &OsStr) -> Command {
    let profile = profile::current();
    let wants_shell =
        program == "bash" || program == "/bin/bash" && !profile::is_executable(Path::new(program));
    match profile.shell() {
        Ok(shell) if wants_shell && !shell.ends_with(program) => profile.command(shell),
        _ => profile.command(program),
    }
}

/// Puts `prefix` before a source that would otherwise be taken for an option.
fn escape_option<'a>(source: &'a [u8], prefix: &[u8]) -> Cow<'a, [u8]> {
    match source.first() {
        Some(b'-' | b'+') => [prefix, source].concat().into(),
        _ => source.into(),
    }
}

fn check_exec_string(action: &str, string: &[u8], extra_length: usize) -> Result<()> {
    let cause = if string.contains(&0) {
        "it holds a NUL byte"
    } else if string.len() + extra_length > MAX_STRING_BYTES {
        "it is 128 KiB or longer; put it in a file"
    } else {
        return Ok(());
    };
    Err(Error::new(action, io::Error::other(cause)))
}

fn is_read_at_start(language: Language, name: &[u8]) -> bool {
    let of_language = match language {
        Language::Python => READ_BY_PYTHON,
        Language::JavaScript if name != NOT_READ_BY_NODE => READ_BY_NODE,
        _ => "",
    };
    READ_BY_ALL
        .split(' ')
        .chain(of_language.split(' '))
        .any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix.as_bytes()),
            None => name == pattern.as_bytes(),
        })
}

#[cfg(test)]
mod tests {
    use spacelet_protocol::Bytes;

    use super::*;

    fn run(language: Language, code: &[u8], name: &str) -> Run {
        Run {
            language,
            source: Source::Code(Bytes::from(code)),
            args: vec![Bytes::from(""), Bytes::from("-x")],
            env: vec![(Bytes::from(name), Bytes::from("a=b"))],
            has_input: false,
        }
    }

    fn job(language: Language, code: &[u8], name: &str) -> Option<Vec<u8>> {
        Program::new(&run(language, code, name)).unwrap().job()
    }

    #[test]
    fn a_job_lists_source_arguments_and_variables() {
        let fields = ["code", " -1", "2", "", "-x", "KEY", "a=b", ""];
        assert_eq!(
            job(Language::JavaScript, b"-1", "KEY").unwrap(),
            fields.join("\0").as_bytes()
        );
    }

    #[test]
    fn start_up_variables_and_raw_bytes_need_a_cold_interpreter() {
        for (name, python, node) in [
            ("LC_ALL", false, false),
            ("TZ", false, false),
            ("PYTHONPATH", false, true),
            ("NODE_OPTIONS", true, false),
            ("NODE_ENV", true, true),
            ("HOMEPAGE", true, true),
        ] {
            assert_eq!(
                job(Language::Python, b"1", name).is_some(),
                python,
                "{name}"
            );
            assert_eq!(
                job(Language::JavaScript, b"1", name).is_some(),
                node,
                "{name}"
            );
        }
        assert_eq!(job(Language::Python, b"'\xff'", "KEY"), None);
    }

    #[test]
    fn refuses_what_execve_would() {
        let longest = vec![b'1'; MAX_STRING_BYTES];
        let too_long = vec![b'1'; MAX_STRING_BYTES + 1];
        assert!(Program::new(&run(Language::Python, &longest, "KEY")).is_ok());
        for (code, name) in [
            (&too_long[..], "KEY"),
            (b"\0", "KEY"),
            (b"1", "A=B"),
            (b"1", ""),
        ] {
            assert!(Program::new(&run(Language::Python, code, name)).is_err());
        }
    }
}
