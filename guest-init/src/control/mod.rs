//! The control connection, on which the host runs programs, moves their files and prepares
//! snapshots, one operation at a time.

mod changes;
pub mod layer;
mod run;
mod step_mounts;
mod upload;

use std::convert::Infallible;
use std::mem::take;

use rustix::io::Errno;
use spacelet_protocol::control::{Request, Response, STAGED_FOLDER};
use spacelet_protocol::{CONTROL_PORT, VERSION};

use self::layer::UpperDir;
use self::step_mounts::StepMounts;
use crate::changes::Baseline;
use crate::connection::ControlConnection;
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::random::RandomCaches;
use crate::user::profile;
use crate::{sys, trust};

/// Connects to the host, and serves it until the connection fails or closes.
pub fn serve(guest: &Guest, mut upper_dir: Option<UpperDir>) -> Result<Infallible> {
    let socket = sys::connect_to_host(CONTROL_PORT).context("connect to the host")?;
    let connection = &mut ControlConnection::new(socket);
    connection.send(&Response::Booted { version: VERSION })?;
    let mut caches = RandomCaches::default();
    let mut step_mounts = StepMounts::default();
    let mut send_layer = |folder: &str, connection: &mut ControlConnection| match &mut upper_dir {
        Some(upper_dir) => {
            upper_dir.send_layer(folder.trim_start_matches('/').as_ref(), connection)
        }
        None => Err(Error::new("send a layer outside a build", Errno::INVAL)),
    };
    loop {
        let outcome = match connection.receive()? {
            Request::WarmUp => guest
                .runners()
                .warm_up(&guest.cgroups)
                .map(|found| caches = found),
            Request::GatherPages(groups) => guest
                .runners()
                .prepare_for_snapshot(&groups)
                .map(|found| caches = found),
            Request::Resume {
                entropy,
                unix_nanos,
            } => guest.resume(entropy, unix_nanos, take(&mut caches)),
            Request::Run(request) => match guest.start_program(&request) {
                Ok(process) => {
                    run::supervise(connection, process, request.has_input, guest)?;
                    continue;
                }
                Err(error) => Err(error),
            },
            Request::WriteFile {
                path,
                mode,
                modified,
            } => upload::write_file(connection, &path, mode, modified)?,
            Request::MakeFolder(path) => upload::make_folder(&path),
            Request::MarkFiles => Baseline::of_working_folder().map(|new| *guest.baseline() = new),
            Request::SendChanges => changes::send_changes(&guest.baseline(), connection),
            Request::TrustCertificate(certificate) => trust::add_certificate(&certificate),
            Request::Freeze { sync } => guest.freeze(sync).map(|found| caches = found),
            Request::Thaw => {
                caches = RandomCaches::default();
                guest.thaw();
                Ok(())
            }
            Request::ResumeCopy {
                entropy,
                unix_nanos,
                id,
            } => guest
                .resume(entropy, unix_nanos, take(&mut caches))
                .map(|()| guest.thaw_copy(&id)),
            Request::ApplySettings(settings) => profile::apply(settings),
            Request::SendLayer => send_layer("/", connection),
            Request::SetStepMounts(mounts) => step_mounts.replace(&mounts),
            Request::SendStagedChanges(name) => {
                send_layer(&format!("{STAGED_FOLDER}/{name}"), connection)
            }
            // Left over from an operation that has ended.
            Request::Input(_)
            | Request::InputEnd
            | Request::Signal(_)
            | Request::Kill
            | Request::Data(_)
            | Request::DataEnd
            | Request::DataAbort => continue,
        };
        connection.send(&match outcome {
            Ok(()) => Response::Done,
            Err(error) => Response::Failed(error.into()),
        })?;
    }
}
