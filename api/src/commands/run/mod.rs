//! `spacelet run`: checks the arguments, chooses the host, runs the program in a sandbox, and reports.

mod arguments;
mod batch;
mod execute;
mod files;
mod interrupt;
mod report;

use std::fs;
use std::path::Path;

use rustix::fs::{Access, access};
use spacelet_server::report::RunRecord;
use spacelet_vmm::Mount;

pub use self::arguments::Arguments;
use self::files::Files;
pub use self::report::print_json;
use crate::failure::{Failure, Result};
use crate::network::Networking;
use crate::{host, mounts};

pub fn main(arguments: &Arguments) -> Result<u8> {
    if let Some(file) = &arguments.batch.file {
        return batch::main(arguments, file);
    }
    let mut record = RunRecord::default();
    let status = run(arguments, &mut record);
    // With no failure and no outcome, the inner process on the emulated host has printed the JSON.
    if arguments.json && (status.is_err() || record.outcome.is_some()) {
        print_json(record, status.as_ref().err())?;
    }
    status
}

/// Fills `record` as far as the run gets. All that the user can get wrong is checked before any VM starts.
fn run(arguments: &Arguments, record: &mut RunRecord) -> Result<u8> {
    let builder = arguments.template.builder()?;
    let files = Files::plan(&arguments.files, arguments.script(), &arguments.mounts)?;
    let program = arguments.program(files.script.as_deref())?;
    let host = host::choose_for_one_vm()?;
    let mut networking = Networking::open(&arguments.network)?;
    for secret in networking.secret_files() {
        files.refuse_to_expose(secret)?;
    }
    let mounts = match networking.link() {
        Some(link) => link.mounts(&arguments.mounts)?,
        None => mounts::open_all(&arguments.mounts)?,
    };
    if let Some(folder) = &arguments.output {
        create_output_folder(folder, &mounts)?;
    }

    match host {
        Ok(hypervisor) => {
            let template = builder.hypervisor(hypervisor).huge_pages(false).open()?;
            report::warn_of_jail_gaps(template.jail_gaps());
            let mut builder = template.sandbox();
            for mount in mounts {
                builder = builder.mount(mount);
            }
            let status = execute::run(
                builder,
                &mut networking,
                &files,
                &program,
                arguments,
                record,
            )?;
            Ok(networking.finish(status))
        }
        // This same command line runs again there, and takes the other arm.
        Err(emulated) => {
            builder.prepare()?;
            let mut launch = host::relaunch(arguments.template.size.machine.memory)?;
            launch
                .readable
                .extend(files.uploads.into_iter().map(|upload| upload.host));
            launch
                .readable
                .extend(arguments.script().map(Path::to_owned));
            launch.writable.extend(arguments.output.clone());
            networking.run_emulated(&emulated, launch, mounts)
        }
    }
}

/// Before the run, so that no result is computed only to be lost.
fn create_output_folder(folder: &Path, mounts: &[Mount]) -> Result<()> {
    if let Some(mount) = mounts.iter().find(|mount| mount.can_redirect(folder)) {
        return Err(Failure::usage(format!(
            "--output {folder:?} is in a writable mount, where the code could put a link in its place; give --output another folder, or have the code write to {:?}",
            mount.guest_path()
        )));
    }
    fs::create_dir_all(folder)
        .and_then(|()| Ok(access(folder, Access::WRITE_OK)?))
        .map_err(|error| {
            Failure::usage(format!(
                "cannot write to the folder {folder:?}: {error}; give --output another"
            ))
        })
}
