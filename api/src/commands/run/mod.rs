//! `spacelet run`.

mod arguments;
mod files;
mod interrupt;
mod result;

use std::fs;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use rustix::fs::{Access, access};
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;
use spacelet_vmm::{DownloadLimits, Error, Outcome, Program, Sandbox, Transfer};

pub use self::arguments::Arguments;
use self::files::Files;
use crate::failure::{Failure, Result, print, say, signal_status};
use crate::host::{self, Host};
use crate::network::Networking;
use crate::output::Blocking;
use spacelet_server::report::{Clock, Ending, Record, Report, RunFailure};

pub fn main(arguments: &Arguments) -> Result<u8> {
    let mut record = Record::default();
    let status = run(arguments, &mut record);
    // With neither, the emulated host ran it, and printed the result.
    if arguments.json && (status.is_err() || record.outcome.is_some()) {
        print(format_args!("{}\n", report(&record, status.as_ref().err())))?;
    }
    status
}

/// What `--json` prints for a command line that can't be parsed.
pub fn print_refusal(failure: &Failure) {
    _ = print(format_args!(
        "{}\n",
        report(&Record::default(), Some(failure))
    ));
}

fn report(record: &Record, failure: Option<&Failure>) -> Report {
    let failure = failure.map(|failure| RunFailure {
        exit_code: failure.status,
        message: failure.message.clone(),
        console: failure.console.clone(),
    });
    let clock: Clock = host::report_clock();
    record.report(clock, failure)
}

fn run(arguments: &Arguments, record: &mut Record) -> Result<u8> {
    let builder = arguments.template.builder()?;
    let files = Files::plan(&arguments.files, arguments.script())?;
    let program = arguments.program(files.script.as_deref())?;
    let host = host::choose()?;
    arguments
        .output
        .as_deref()
        .map(prepare_output)
        .transpose()?;
    let mut networking = Networking::open(&arguments.network)?;
    networking
        .secret_files()
        .try_for_each(|secret| files.keep_out(secret))?;
    if let Host::Emulated(emulation) = host {
        builder.prepare()?;
        let named = files.uploads.into_iter().map(|upload| upload.host);
        let read = Vec::from_iter(named.chain(arguments.script().map(Path::to_owned)));
        let write = Vec::from_iter(arguments.output.clone());
        let memory = arguments.template.size.machine.memory;
        return networking.lend(|extras| emulation.with(extras).rerun(read, write, memory));
    }

    let template = builder.huge_pages(false).open()?;
    warn_of_gaps(template.jail_gaps());
    let requested = Instant::now();
    let connected = networking.start(template.sandbox().language(arguments.language()?))?;
    let status = run_in(
        &connected.sandbox,
        requested,
        (&files, &program),
        arguments,
        record,
    )?;
    drop(connected);
    Ok(networking.finish(status))
}

fn warn_of_gaps(gaps: &[String]) {
    if !gaps.is_empty() {
        say(format_args!(
            "warning: the sandbox's jail goes without {}; `spacelet doctor` has the cure",
            gaps.join(", and without ")
        ));
    }
}

fn run_in(
    sandbox: &Arc<Sandbox>,
    requested: Instant,
    (files, program): (&Files, &Program),
    arguments: &Arguments,
    record: &mut Record,
) -> Result<u8> {
    for upload in &files.uploads {
        name_skipped(
            &sandbox.upload(&upload.host, Path::new(".").join(&upload.guest))?,
            "sent",
        );
    }
    if arguments.output.is_some() {
        sandbox.mark_files()?;
    }
    let outcome = match execute(sandbox, program, arguments.json, record) {
        // As for any program whose reader has left.
        Err(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::BrokenPipe => {
            return Ok(signal_status(libc::SIGPIPE));
        }
        outcome => outcome?,
    };
    record.first_result = Some(requested.elapsed());
    record.timings = sandbox.timings().ok();
    record.outcome = Some(outcome.clone());
    result::notes(&outcome, arguments).iter().for_each(say);
    if let Some(folder) = &arguments.output {
        name_skipped(
            &download(sandbox, folder, arguments.output_limit)?,
            "brought back",
        );
    }
    Ok(Ending::from(outcome.status).exit_code)
}

/// Ahead of the run, so that no result is computed only to be lost.
fn prepare_output(folder: &Path) -> Result<()> {
    let writable = fs::create_dir_all(folder).and_then(|()| Ok(access(folder, Access::WRITE_OK)?));
    writable.map_err(|error| {
        Failure::usage(format!(
            "cannot write to the folder {folder:?}: {error}; give --output another"
        ))
    })
}

fn execute(
    sandbox: &Arc<Sandbox>,
    program: &Program,
    capture: bool,
    record: &mut Record,
) -> Result<Outcome, Error> {
    let stdin = io::stdin();
    // Reading a terminal from the background would stop us, though the program may never read.
    let in_background =
        stdin.is_terminal() && tcgetpgrp(&stdin).is_ok_and(|group| group != getpgrp());
    // `nohup` leaves a terminal's place open for writing only.
    let write_only = rustix::fs::fcntl_getfl(&stdin)
        .is_ok_and(|flags| flags.contains(rustix::fs::OFlags::WRONLY));
    let input = (!in_background && !write_only).then(|| stdin.as_fd());
    let listening = interrupt::forward_to(Arc::downgrade(sandbox));
    if capture {
        sandbox.stream(program, input, &mut record.stdout, &mut record.stderr)
    } else {
        let mut stdout = listening.unless_blocked_on(Blocking(io::stdout()));
        sandbox.stream(
            program,
            input,
            &mut stdout,
            &mut listening.unless_blocked_on(Blocking(io::stderr())),
        )
    }
}

fn download(sandbox: &Sandbox, folder: &Path, limit: u64) -> Result<Transfer> {
    sandbox
        .download_changes(folder, DownloadLimits::default().bytes(limit))
        .map_err(|error| match error {
            Error::TooManyBytes { .. } => Failure::ours(format!(
                "{error}; have the code leave less, or raise --output-limit"
            )),
            other => other.into(),
        })
}

fn name_skipped(transfer: &Transfer, verb: &str) {
    const SHOWN: usize = 5;
    let (shown, rest) = transfer.skipped.split_at(SHOWN.min(transfer.skipped.len()));
    if !shown.is_empty() {
        let more = if rest.is_empty() { "" } else { " and more" };
        say(format_args!(
            "not {verb}, being links, special files or the like: {shown:?}{more}"
        ));
    }
}
