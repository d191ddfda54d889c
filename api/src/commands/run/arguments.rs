//! The command line of `spacelet run`, and the program that it describes.

use std::ffi::{OsStr, OsString};
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use spacelet_server::units;
use spacelet_vmm::{Language, Program, Templates};

use crate::commands::sizes::TemplateChoice;
use crate::failure::{Failure, Result};
use crate::mounts::MountArgument;
use crate::{host, network};

/// The default limit with `--json`, which holds the output in memory.
const JSON_STREAM_LIMIT: u64 = 16 << 20;

#[derive(Args)]
#[command(
    override_usage = "spacelet run [OPTIONS] (FILE | -c CODE | --exec PROGRAM | --entrypoint) [ARG]...\n       spacelet run [OPTIONS] --batch FILE.jsonl [FILE | -c CODE] [ARG]..."
)]
pub struct Arguments {
    /// The program's file, and its arguments. Spacelet's own options come before it
    #[arg(
        value_name = "FILE",
        trailing_var_arg = true,
        required_unless_present_any = ["code", "entrypoint", "batch"]
    )]
    pub words: Vec<OsString>,
    /// Run this code rather than a file
    #[arg(short = 'c', value_name = "CODE", allow_hyphen_values = true)]
    pub code: Option<OsString>,
    /// Take FILE for a program of the template, and run it with no interpreter
    #[arg(long, conflicts_with_all = ["code", "lang"])]
    exec: bool,
    /// Run the template's ENTRYPOINT and CMD. Any arguments replace CMD
    #[arg(long, conflicts_with_all = ["code", "lang", "exec"])]
    entrypoint: bool,
    /// The interpreter [default: by the file's extension; python for -c]
    #[arg(long, value_enum, ignore_case = true)]
    lang: Option<Lang>,
    /// Set a variable; may be repeated
    #[arg(long, value_name = "K=V", value_parser = OsStringValueParser::new().try_map(parse_assignment))]
    pub env: Vec<(OsString, OsString)>,
    /// Copy a file or a folder into the working folder; may be repeated
    #[arg(long = "file", value_name = "HOST[:GUEST]")]
    pub files: Vec<OsString>,
    /// Let the code use a folder of this machine, read-only unless rw is given; may be repeated [GUEST's default: /workspace]
    #[arg(long = "mount", value_name = "HOST[:GUEST][:ro|:rw]")]
    pub mounts: Vec<MountArgument>,
    /// Bring back, into DIR, the files that the code made or changed in the working folder
    #[arg(long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// Kill the program after this long [default: 30s; 10m on the emulated host]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub timeout: Option<Duration>,
    /// Kill the program once it has taken this much CPU time
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub cpu_timeout: Option<Duration>,
    /// The most to pass on of standard output, and of standard error [default: all; 16M with --json]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub stream_limit: Option<u64>,
    /// The most to bring back through --output
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = units::size)]
    pub output_limit: u64,
    /// Print the result as one JSON object, with the output in it
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub batch: BatchArguments,
    #[command(flatten)]
    pub network: network::Arguments,
    #[command(flatten)]
    pub template: TemplateChoice,
}

#[derive(Args)]
#[command(next_help_heading = "Batches")]
pub struct BatchArguments {
    /// Run each line of this file, or of - for standard input, in a clean sandbox. A line is a JSON object with fields of /v1/run
    #[arg(
        id = "batch",
        long = "batch",
        value_name = "FILE.jsonl",
        conflicts_with_all = ["exec", "entrypoint", "files", "output", "output_limit", "resolve", "policy", "publish", "audit"]
    )]
    pub file: Option<PathBuf>,
    /// How many run at once [default: the number of CPUs]
    #[arg(long, value_name = "N", requires = "batch")]
    pub jobs: Option<NonZeroUsize>,
    /// Rewind each sandbox for the next run, which is faster than starting another
    #[arg(long, requires = "batch")]
    pub rewind: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Lang {
    #[value(aliases = ["py", "python3"])]
    Python,
    #[value(aliases = ["js", "node"])]
    Javascript,
    #[value(alias = "sh")]
    Bash,
}

fn parse_assignment(text: OsString) -> Result<(OsString, OsString), &'static str> {
    let mut parts = text
        .as_bytes()
        .splitn(2, |&byte| byte == b'=')
        .map(OsStr::from_bytes);
    match (parts.next(), parts.next()) {
        (Some(name), Some(value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err("give a name and a value, such as DEBUG=1"),
    }
}

impl Arguments {
    /// The program's file on this machine, unless the code was given directly.
    pub fn script(&self) -> Option<&Path> {
        self.words
            .first()
            .filter(|_| self.code.is_none() && !self.exec && !self.entrypoint)
            .map(Path::new)
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or_else(host::default_timeout)
    }

    pub fn stream_limit(&self) -> u64 {
        match self.stream_limit {
            Some(limit) => limit,
            None if self.json => JSON_STREAM_LIMIT,
            None => u64::MAX,
        }
    }

    /// `guest_script` is where [`script`](Self::script) will be in the sandbox.
    pub fn program(&self, guest_script: Option<&Path>) -> Result<Program> {
        let language = self.language()?;
        let mut program = match guest_script {
            Some(path) => Program::file(language, path).args(&self.words[1..]),
            None if self.exec => Program::executable(&self.words[0]).args(&self.words[1..]),
            None if self.entrypoint => {
                let args = Vec::from_iter(
                    self.words
                        .iter()
                        .map(|word| word.to_string_lossy().into_owned()),
                );
                let argv = Templates::open()?.entrypoint(&self.template.name, &args)?;
                Program::executable(&argv[0]).args(&argv[1..])
            }
            None => {
                Program::code(language, self.code.as_deref().unwrap_or_default()).args(&self.words)
            }
        };
        for (name, value) in &self.env {
            program = program.env(name, value);
        }
        if let Some(time) = self.cpu_timeout {
            program = program.cpu_timeout(time);
        }
        Ok(program
            .timeout(self.timeout())
            .output_limit(self.stream_limit()))
    }

    pub fn language(&self) -> Result<Language> {
        match (self.lang, self.script()) {
            (Some(Lang::Python), _) => Ok(Language::Python),
            (Some(Lang::Javascript), _) => Ok(Language::JavaScript),
            (Some(Lang::Bash), _) => Ok(Language::Bash),
            (None, None) if self.exec || self.entrypoint => Ok(Language::Bash),
            (None, None) => Ok(Language::Python),
            (None, Some(script)) => match script
                .extension()
                .unwrap_or_default()
                .to_ascii_lowercase()
                .as_bytes()
            {
                b"py" => Ok(Language::Python),
                b"js" | b"mjs" | b"cjs" => Ok(Language::JavaScript),
                b"sh" | b"bash" => Ok(Language::Bash),
                _ => Err(Failure::usage(format!(
                    "cannot tell the language of {script:?}; add --lang python, javascript or bash before it"
                ))),
            },
        }
    }
}
