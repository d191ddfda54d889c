//! A context's interpreter, and the way that guest-init talks to the script that runs in it.
//!
//! The script gets a folder of its own and the working folder as arguments. For each cell,
//! guest-init writes the files `cell` and `variables` (`NAME=VALUE`, each ending in NUL) there, and
//! the cell's number as a line of input. The script writes reports to the FIFO `reports`: a line
//! `KIND NUMBER LENGTH`, then that many bytes. `began` comes first and `done` last, with any of
//! the [bundles](Bundle) `display`, `value` and `error` between them.
//!
//! An interrupt, which never comes before `began`, is SIGINT. For Node, in which a busy thread
//! hears no signal, it is also the cell's number as a line in the FIFO `interrupts`.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use rustix::buffer::spare_capacity;
use rustix::fs::{CWD, Mode, OFlags, fchown, mkfifoat};
use spacelet_protocol::service::{Bundle, Cell, Surroundings};
use spacelet_protocol::{Bytes, CHUNK, Language, Run, Source};

use crate::account::Account;
use crate::error::{Context, Result};
use crate::process::Process;
use crate::program::Program;
use crate::serve::Guest;
use crate::user::User;

const LONGEST_HEADER: usize = 64;
const PYTHON: &[(&str, &str)] = &[
    ("context.py", include_str!("../../runners/context.py")),
    (
        "spacelet_rich.py",
        include_str!("../../runners/spacelet_rich.py"),
    ),
];
const NODE: &[(&str, &str)] = &[("context.cjs", include_str!("../../runners/context.js"))];
const BASH: &[(&str, &str)] = &[("context.sh", include_str!("../../runners/context.sh"))];

pub struct Kernel {
    pub process: Process,
    pub reports: OwnedFd,
    pub parser: Parser,
    interrupts: OwnedFd,
    language: Language,
    folder: Folder,
    /// The number of the latest cell.
    pub number: u64,
}

impl Kernel {
    /// `id` is the context's.
    pub fn start(
        guest: &Guest,
        id: u64,
        language: Language,
        account: &Account,
        surroundings: &Surroundings,
    ) -> Result<Self> {
        let files = match language {
            Language::Python => PYTHON,
            Language::JavaScript => NODE,
            Language::Bash => BASH,
        };
        if language == Language::Bash {
            // No other shell will do for a context.
            crate::profile::current().require(&["bash"])?;
        }
        let folder = Folder(format!("/run/spacelet/context-{id}"), account.user);
        let prepare = || -> io::Result<_> {
            fs::create_dir_all(&folder.0)?;
            (files.iter()).try_for_each(|(name, source)| folder.write(name, source.as_bytes()))?;
            Ok((folder.fifo("reports")?, folder.fifo("interrupts")?))
        };
        let (reports, interrupts) = prepare().context("prepare a context")?;

        let working_folder = (Bytes::from("PWD"), surroundings.folder.clone());
        let run = Run {
            language,
            source: Source::File(Bytes::from(format!("{}/{}", folder.0, files[0].0))),
            args: vec![Bytes::from(&*folder.0), surroundings.folder.clone()],
            env: [&[working_folder], &surroundings.env[..]].concat(),
            has_input: true,
        };
        let program = Program::new(&run)?;
        guest.runners().spoil();
        let warm = account.is_usual().then(|| guest.runners().adopt(&program));
        let process = match warm.flatten() {
            Some(process) => process,
            None => {
                let mut command = program.cold_command()?;
                account.furnish(&mut command, surroundings);
                guest.launcher.spawn_as(account.user, command, None, None)?
            }
        };
        Ok(Self {
            process,
            reports,
            parser: Parser::default(),
            interrupts,
            language,
            folder,
            number: 0,
        })
    }

    pub fn begin(&mut self, cell: &Cell) -> io::Result<()> {
        let variables = cell.env.iter();
        let variables =
            variables.flat_map(|(name, value)| [name, &b"="[..], value, b"\0"].concat());
        self.folder.write("variables", &Vec::from_iter(variables))?;
        self.folder.write("cell", cell.code.as_bytes())?;
        self.number += 1;
        let line = match self.language {
            // A late interrupt can cost the shell the first character.
            Language::Bash => format!("    _spacelet_number={}; _spacelet_run\n", self.number),
            _ => format!("{}\n", self.number),
        };
        let input = (self.process.stdin.as_ref()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(rustix::io::write(input, line.as_bytes()).map(drop)?)
    }

    pub fn interrupt(&self) {
        self.process.tree.signal(libc::SIGINT);
        if self.language == Language::JavaScript {
            let _ = rustix::io::write(&self.interrupts, format!("{}\n", self.number).as_bytes());
        }
    }

    /// Reads once, and returns what that says about the latest cell. `None` if it is nonsense.
    pub fn read_reports(&mut self) -> Option<Vec<Report>> {
        let mut bytes = Vec::with_capacity(CHUNK);
        let _ = rustix::io::read(&self.reports, spare_capacity(&mut bytes));
        self.parser.parse(&bytes, self.number)
    }
}

/// Removed when dropped. Only the user can read its files.
struct Folder(String, User);

impl Folder {
    fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(true).mode(0o400);
        let mut file = options.open(format!("{}/{name}", self.0))?;
        fchown(&file, Some(self.1.uid), None)?;
        file.write_all(contents)
    }

    /// Open both ways, so that it never reads as closed.
    fn fifo(&self, name: &str) -> io::Result<OwnedFd> {
        let path = format!("{}/{name}", self.0);
        mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR)?;
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let fifo = rustix::fs::open(&path, flags, Mode::empty())?;
        fchown(&fifo, Some(self.1.uid), None)?;
        Ok(fifo)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[derive(Debug, PartialEq)]
pub enum Report {
    Began,
    Bundle(Bundle, u64),
    Piece(Vec<u8>),
    Done,
}

#[derive(Default)]
pub struct Parser {
    header: Vec<u8>,
    /// Of the present report: its cell's number, and how many of its bytes are to come.
    number: u64,
    left: u64,
}

impl Parser {
    pub fn is_in_bundle(&self) -> bool {
        self.left > 0
    }

    fn parse(&mut self, mut bytes: &[u8], latest: u64) -> Option<Vec<Report>> {
        let mut reports = Vec::new();
        while let [first, rest @ ..] = bytes {
            let report = if self.is_in_bundle() {
                let piece = bytes.split_off(..self.left.min(bytes.len() as u64) as usize)?;
                self.left -= piece.len() as u64;
                Report::Piece(piece.into())
            } else if *first == b'\n' {
                bytes = rest;
                self.parse_header()?
            } else {
                bytes = rest;
                (self.header.len() < LONGEST_HEADER).then(|| self.header.push(*first))?;
                continue;
            };
            reports.extend((self.number == latest).then_some(report));
        }
        Some(reports)
    }

    fn parse_header(&mut self) -> Option<Report> {
        let header = String::from_utf8(std::mem::take(&mut self.header)).ok()?;
        let [kind, number, length] = Vec::from_iter(header.split(' '))[..] else {
            return None;
        };
        (self.number, self.left) = (number.parse().ok()?, length.parse().ok()?);
        match (kind, self.left) {
            ("began", 0) => Some(Report::Began),
            ("done", 0) => Some(Report::Done),
            ("display", length) => Some(Report::Bundle(Bundle::Display, length)),
            ("value", length) => Some(Report::Bundle(Bundle::Value, length)),
            ("error", length) => Some(Report::Bundle(Bundle::Error, length)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_survive_any_split_and_those_of_earlier_cells_are_dropped() {
        let stream = b"error 1 2\n\n\ndone 1 0\nbegan 2 0\nvalue 2 1\n\ndone 2 0\n";
        for split in 0..stream.len() {
            let mut parser = Parser::default();
            let halves = <[_; 2]>::from(stream.split_at(split));
            let reports = halves.map(|half| parser.parse(half, 2).unwrap());
            assert!(reports.into_iter().flatten().eq([
                Report::Began,
                Report::Bundle(Bundle::Value, 1),
                Report::Piece(b"\n".into()),
                Report::Done,
            ]));
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for stream in ["hello\n", "done 1 1\n", "value 1 -1\n", &"x".repeat(100)] {
            assert_eq!(Parser::default().parse(stream.as_bytes(), 1), None);
        }
    }
}
