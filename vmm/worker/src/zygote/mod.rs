//! The zygote: a jailed, single-threaded process that holds a snapshot ready, and forks a worker
//! for each sandbox.

mod commands;
mod config;
mod jail;
mod layers;
mod listener;
mod report;
mod rewind;
mod seccomp;
#[cfg(test)]
mod tests;
mod worker;

use std::io;

use spacelet_error::{During, Result};

use self::config::WorkerConfig;
use self::seccomp::Filters;
use crate::ipc::{MessageSocket, receive};
use crate::messages::{SetupResponse, SpawnRequest, monotonic_nanos};
use crate::sys;

/// The zygote's `main`. It ends when the supervisor closes its socket, or dies.
pub fn main() -> ! {
    let supervisor = MessageSocket(sys::init_process(c"spacelet-zygote"));
    // The first reading of the clock looks up the vDSO, with calls that the jail forbids.
    monotonic_nanos();
    match set_up(&supervisor) {
        Ok((config, filters, jail_gaps)) => {
            if supervisor.send(&SetupResponse::Ready { jail_gaps }).is_ok() {
                serve(supervisor, &config, Box::leak(filters.into()));
            }
        }
        Err(error) => drop(supervisor.send(&SetupResponse::Failed {
            error: error.to_string(),
        })),
    }
    sys::exit()
}

/// Also returns the layers of the jail that this host refused.
fn set_up(supervisor: &MessageSocket) -> Result<(WorkerConfig, Filters, Vec<String>)> {
    let config = WorkerConfig::receive(supervisor)?;
    let jail_gaps = jail::enter(supervisor, config.max_file_size()).during("enter the jail")?;
    let filters = seccomp::confine_zygote(config.has_cgroups)
        .map_err(io::Error::other)
        .during("turn on seccomp")?;
    Ok((config, filters, jail_gaps))
}

fn serve(supervisor: MessageSocket, config: &WorkerConfig, filters: &'static Filters) {
    loop {
        let mut request: SpawnRequest = match receive(&supervisor.0) {
            Ok(Some(request)) => request,
            // The supervisor learns of this when it sees the worker's socket close.
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => continue,
            Ok(None) | Err(_) => return,
        };
        let forked = match request.cgroup.take() {
            Some(cgroup) => sys::fork_into(cgroup.into()),
            None => sys::fork(),
        };
        match forked.during("start a worker process") {
            Ok(Some(_child)) => {}
            Ok(None) => {
                drop(supervisor);
                worker::main(config, filters, request);
            }
            Err(error) => report::failure(&MessageSocket(request.socket.into()), &error),
        }
    }
}
