//! A context's interpreter, and the way that guest-init talks to the script that runs in it.
//!
//! The script gets a folder of its own and the working folder as arguments. For each cell,
//! guest-init writes the files `cell` and `variables` (`NAME=VALUE`, each ending in NUL) there, and
//! the cell's number as a line of input. The script writes reports to the FIFO `reports`: a line
//! `KIND NUMBER LENGTH`, then that many bytes. `began` comes first and `done` last, with any of
//! the [bundles](spacelet_protocol::service::BundleKind) `display`, `value` and `error` between them.
//!
//! An interrupt, which never comes before `began`, is SIGINT. For Node, in which a busy thread
//! handles no signal, it is also the cell's number as a line in the FIFO `interrupts`.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use rustix::buffer::spare_capacity;
use rustix::fs::fchown;
use rustix::process::Uid;
use spacelet_protocol::control::{Run, Source};
use spacelet_protocol::service::{Cell, Environment};
use spacelet_protocol::{Bytes, Language, MAX_CHUNK};

use super::call::spawn_as;
use super::reports::{Report, ReportParser};
use crate::error::{Context, Result};
use crate::files::{RUNTIME_FOLDER, make_fifo};
use crate::guest::Guest;
use crate::process::Process;
use crate::process::program::Program;
use crate::user::account::Account;
use crate::user::profile;

// The name and the source of each file that a language needs. The first is the main script.
const PYTHON_FILES: &[(&str, &str)] = &[
    ("context.py", include_str!("../../runners/context.py")),
    (
        "spacelet_rich.py",
        include_str!("../../runners/spacelet_rich.py"),
    ),
];
const NODE_FILES: &[(&str, &str)] = &[("context.cjs", include_str!("../../runners/context.js"))];
const BASH_FILES: &[(&str, &str)] = &[("context.sh", include_str!("../../runners/context.sh"))];

pub struct Interpreter {
    pub process: Process,
    pub reports: OwnedFd,
    pub parser: ReportParser,
    interrupts: OwnedFd,
    language: Language,
    folder: ContextFolder,
    /// The number of the latest cell.
    pub cell_number: u64,
}

impl Interpreter {
    pub fn start(
        guest: &Guest,
        context_id: u64,
        language: Language,
        account: &Account,
        environment: &Environment,
    ) -> Result<Self> {
        let files = match language {
            Language::Python => PYTHON_FILES,
            Language::JavaScript => NODE_FILES,
            Language::Bash => BASH_FILES,
        };
        let profile = profile::current();
        if language == Language::Bash {
            // No other shell will do for a context.
            profile.require_program(&["bash"])?;
        }
        let folder = ContextFolder {
            path: format!("{RUNTIME_FOLDER}/context-{context_id}"),
            owner: account.credentials.uid,
        };
        let prepare = || -> io::Result<_> {
            fs::create_dir_all(&folder.path)?;
            files
                .iter()
                .try_for_each(|(name, source)| folder.write(name, source.as_bytes()))?;
            Ok((folder.fifo("reports")?, folder.fifo("interrupts")?))
        };
        let (reports, interrupts) = prepare().context("prepare a context")?;

        let working_folder = (Bytes::from("PWD"), environment.folder.clone());
        let run = Run {
            language,
            source: Source::File(Bytes::from(format!("{}/{}", folder.path, files[0].0))),
            args: vec![Bytes::from(&*folder.path), environment.folder.clone()],
            env: [&[working_folder], &environment.env[..]].concat(),
            has_input: true,
        };
        let program = Program::new(&run)?;
        guest.runners().mark_stale();
        let process = if profile.is_default_account(account)
            && let Some(process) = guest.runners().start_even_if_stale(&program)
        {
            process
        } else {
            spawn_as(guest, program.cold_command()?, account, environment, None)?
        };
        Ok(Self {
            process,
            reports,
            parser: ReportParser::default(),
            interrupts,
            language,
            folder,
            cell_number: 0,
        })
    }

    pub fn begin(&mut self, cell: &Cell) -> io::Result<()> {
        let variables = cell
            .env
            .iter()
            .flat_map(|(name, value)| [name, &b"="[..], value, b"\0"].concat());
        self.folder.write("variables", &Vec::from_iter(variables))?;
        self.folder.write("cell", cell.code.as_bytes())?;
        self.cell_number += 1;
        let line = match self.language {
            // The spaces are there because a late interrupt can make the shell lose the first
            // character.
            Language::Bash => format!("    _spacelet_number={}; _spacelet_run\n", self.cell_number),
            _ => format!("{}\n", self.cell_number),
        };
        let input = self
            .process
            .stdin
            .as_ref()
            .ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(rustix::io::write(input, line.as_bytes()).map(drop)?)
    }

    pub fn interrupt(&self) {
        self.process.tree.signal(libc::SIGINT);
        if self.language == Language::JavaScript {
            let _ = rustix::io::write(
                &self.interrupts,
                format!("{}\n", self.cell_number).as_bytes(),
            );
        }
    }

    /// Reads once, and returns the reports on the latest cell. `None` if the stream is malformed.
    pub fn read_reports(&mut self) -> Option<Vec<Report>> {
        let mut bytes = Vec::with_capacity(MAX_CHUNK);
        let _ = rustix::io::read(&self.reports, spare_capacity(&mut bytes));
        self.parser.parse(&bytes, self.cell_number)
    }
}

/// The folder through which guest-init and the script talk. Only `owner` can read its files, and it
/// is removed when dropped.
struct ContextFolder {
    path: String,
    owner: Uid,
}

impl ContextFolder {
    fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let mut file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o400)
            .open(format!("{}/{name}", self.path))?;
        fchown(&file, Some(self.owner), None)?;
        file.write_all(contents)
    }

    fn fifo(&self, name: &str) -> io::Result<OwnedFd> {
        let fifo = make_fifo(&format!("{}/{name}", self.path))?;
        fchown(&fifo, Some(self.owner), None)?;
        Ok(fifo)
    }
}

impl Drop for ContextFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}
