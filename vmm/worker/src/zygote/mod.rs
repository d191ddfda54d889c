//! The zygote: a jailed process with one thread and a snapshot ready, which forks a worker for
//! each sandbox.

mod inheritance;
mod jail;
mod ports;
mod seccomp;
mod seed;
mod sys;
#[cfg(test)]
mod tests;
mod worker;

use std::io;
use std::os::fd::OwnedFd;

use spacelet_error::{During, Result};

use self::ports::Ports;
use self::seccomp::Filters;
use self::seed::Seed;
use self::worker::OwnFiles;
use crate::link::Link;
use crate::messages::{Order, Ready, monotonic_nanos};

/// The zygote's `main`. It ends when the supervisor closes its socket, or dies.
pub fn main() -> ! {
    let supervisor = Link(sys::start());
    // The first reading looks up the vDSO, with calls that the jail forbids.
    monotonic_nanos();
    let prepare = || -> Result<_> {
        let seed = Seed::receive(&supervisor)?;
        let refused = jail::enter(&supervisor, seed.largest_file()).during("enter the jail")?;
        let filters = seccomp::confine_zygote(seed.has_cgroups).map_err(io::Error::other);
        Ok((refused, seed, filters.during("turn on seccomp")?))
    };
    match prepare() {
        Ok((refused, seed, filters)) => {
            if supervisor.send(&Ready(Ok(refused)), &[]).is_ok() {
                serve(supervisor, &seed, Box::leak(filters.into()));
            }
        }
        Err(error) => drop(supervisor.send(&Ready(Err(error.to_string())), &[])),
    }
    sys::exit()
}

fn serve(supervisor: Link, seed: &Seed, filters: &'static Filters) {
    while let Ok(Some((Order::Spawn(preparation), mut files))) = supervisor.receive() {
        let mut inherited = files.split_off(files.len().min(6));
        // With fewer, descriptors ran out, and the supervisor sees those that it sent close.
        let Ok([link, control, layer, connections, growth, final_map]) =
            <[OwnedFd; 6]>::try_from(files)
        else {
            continue;
        };
        let forked = match seed.has_cgroups {
            true if inherited.is_empty() => continue,
            true => sys::fork_into(inherited.remove(0)),
            false => sys::fork(),
        };
        let link = Link(link);
        match forked.during("start a worker process") {
            Ok(Some(_)) => {}
            Ok(None) => {
                drop(supervisor);
                let ports = Ports::new(seed, control.into(), Link(connections));
                let own = OwnFiles {
                    layer: layer.into(),
                    growth: growth.into(),
                    final_map: final_map.into(),
                    inherited,
                };
                worker::main(seed, filters, link, ports, own, preparation);
            }
            Err(error) => worker::report_failure(&link, &error),
        }
    }
}
