//! A context's interpreter, and the way that guest-init talks to the script that runs in it.
//!
//! The script gets a folder of its own and the working folder as arguments. For each cell,
//! guest-init writes the files `cell` and `variables` (`NAME=VALUE`, each ending in NUL) there, and
//! the cell's number as a line of input. The script writes reports to the FIFO `reports`: a line
//! `KIND NUMBER LENGTH`, then that many bytes. `began` comes first and `done` last, with any of
//! the [bundles](spacelet_protocol::service::BundleKind) `display`, `value` and `error` between them.
//! The script may keep files of its own in the folder `scratch` there.
//!
//! An interrupt, which never comes before `began`, is SIGINT. For Node, in which a busy thread
//! handles no signal, it is also the cell's number as a line in the FIFO `interrupts`.

use std::io;

use rustix::buffer::spare_capacity;
use spacelet_protocol::control::{Run, Source};
use spacelet_protocol::service::{Cell, Environment};
use spacelet_protocol::{Bytes, Language, MAX_CHUNK};

use super::call::spawn_as;
use super::reports::{Report, ReportParser};
use crate::error::Result;
use crate::guest::Guest;
use crate::process::Process;
use crate::process::program::Program;
use crate::user::account::Account;
use crate::user::profile;
use crate::warm::context_folder::ContextFolder;

pub struct Interpreter {
    pub process: Process,
    pub folder: ContextFolder,
    pub parser: ReportParser,
    language: Language,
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
        let profile = profile::current();
        if language == Language::Bash {
            // No other shell will do for a context.
            profile.require_program(&["bash"])?;
        }
        let describe = |folder: &ContextFolder| {
            let working_folder = (Bytes::from("PWD"), environment.folder.clone());
            Run {
                language,
                source: Source::File(Bytes::from(&*folder.main_script)),
                args: vec![Bytes::from(&*folder.path), environment.folder.clone()],
                env: [&[working_folder], &environment.env[..]].concat(),
                has_input: true,
            }
        };
        let can_be_warm = profile.is_default_account(account);
        let start_in_new_folder = || -> Result<_> {
            let owner = account.credentials.uid;
            let folder = ContextFolder::create(&context_id.to_string(), language, owner)?;
            let run = describe(&folder);
            let program = Program::new(&run)?;
            if can_be_warm && let Some(process) = guest.runners().start_even_if_stale(&program) {
                return Ok((process, folder));
            }
            let process = spawn_as(guest, program.cold_command()?, account, environment, None)?;
            Ok((process, folder))
        };

        guest.runners().mark_stale();
        let warm = if can_be_warm && language == Language::Python {
            guest.runners().start_warm_context(&guest.cgroups, describe)
        } else {
            None
        };
        let (process, folder) = warm.map_or_else(start_in_new_folder, Ok)?;
        Ok(Self {
            process,
            folder,
            parser: ReportParser::default(),
            language,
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
                &self.folder.interrupts,
                format!("{}\n", self.cell_number).as_bytes(),
            );
        }
    }

    /// Reads once, and returns the reports on the latest cell. `None` if the stream is malformed.
    pub fn read_reports(&mut self) -> Option<Vec<Report>> {
        let mut bytes = Vec::with_capacity(MAX_CHUNK);
        let _ = rustix::io::read(&self.folder.reports, spare_capacity(&mut bytes));
        self.parser.parse(&bytes, self.cell_number)
    }
}
