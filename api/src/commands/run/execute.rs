//! The life of the sandbox: start it, upload the files, run the program, and download what changed.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;
use spacelet_emulator::BlockingWriter;
use spacelet_server::report::{Ending, RunRecord};
use spacelet_vmm::{DownloadLimits, Error, Outcome, Program, Sandbox, SandboxBuilder, Transfer};

use super::arguments::Arguments;
use super::files::Files;
use super::{interrupt, report};
use crate::failure::{Failure, Result, output_error_status};
use crate::network::Networking;

/// Returns the command's exit status.
pub fn run(
    builder: SandboxBuilder,
    networking: &mut Networking,
    files: &Files,
    program: &Program,
    arguments: &Arguments,
    record: &mut RunRecord,
) -> Result<u8> {
    let requested = Instant::now();
    let builder = builder.language(arguments.language()?);
    let sandbox = Arc::new(networking.configure(builder).start()?);
    let _published = networking.publish_ports(&sandbox)?;
    files.refuse_to_upload_into_mounts(&sandbox)?;
    for upload in &files.uploads {
        let transfer = sandbox.upload(&upload.host, Path::new(".").join(&upload.guest))?;
        report::warn_of_skipped_files(&transfer, "sent");
    }
    if arguments.output.is_some() {
        sandbox.mark_files()?;
    }

    tracing::debug!("running the program");
    let outcome = match run_program(&sandbox, program, arguments.json, record) {
        Err(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::BrokenPipe => {
            return output_error_status(cause);
        }
        outcome => outcome?,
    };
    record.first_result = Some(requested.elapsed());
    record.timings = sandbox.timings().ok();
    record.outcome = Some(outcome.clone());
    report::explain_outcome(&outcome, arguments);

    if let Some(folder) = &arguments.output {
        let transfer = download(&sandbox, folder, arguments.output_limit)?;
        report::warn_of_skipped_files(&transfer, "brought back");
    }
    Ok(Ending::from(outcome.status).exit_code)
}

/// The output goes into `record` if `capture` is set, and otherwise to this process's own streams.
fn run_program(
    sandbox: &Arc<Sandbox>,
    program: &Program,
    capture: bool,
    record: &mut RunRecord,
) -> Result<Outcome, Error> {
    let stdin = io::stdin();
    // Reading a terminal from the background would stop this process, though the program may never read.
    let in_background = tcgetpgrp(&stdin).is_ok_and(|group| group != getpgrp());
    // `nohup` replaces a terminal with a file that is open for writing only.
    let write_only = fcntl_getfl(&stdin).is_ok_and(|flags| flags.contains(OFlags::WRONLY));
    let input = (!in_background && !write_only).then(|| stdin.as_fd());
    let output_watch = interrupt::forward_to(Arc::downgrade(sandbox));
    if capture {
        return sandbox.stream(program, input, &mut record.stdout, &mut record.stderr);
    }
    let mut stdout = output_watch.wrap(BlockingWriter(io::stdout()));
    let mut stderr = output_watch.wrap(BlockingWriter(io::stderr()));
    sandbox.stream(program, input, &mut stdout, &mut stderr)
}

fn download(sandbox: &Sandbox, folder: &Path, max_bytes: u64) -> Result<Transfer> {
    sandbox
        .download_changes(folder, DownloadLimits::default().bytes(max_bytes))
        .map_err(|error| match error {
            Error::TooManyBytes { .. } => Failure::internal(format!(
                "{error}; have the code leave less, or raise --output-limit"
            )),
            other => other.into(),
        })
}
