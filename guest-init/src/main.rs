//! The guest's PID 1. It mounts the disks, sets up the network and the cgroups, and then serves the
//! host over vsock.
//!
//! The host reaches it in two ways. `control` handles the single control connection, which runs
//! programs and prepares snapshots. `service` handles calls on processes, files and contexts, each
//! on a stream of its own. Both work on the shared state in `guest`, and the other modules lie
//! below that.

mod boot;
mod cgroup;
mod changes;
mod clock;
mod connection;
mod console;
mod control;
mod error;
mod files;
mod guest;
mod mounts;
mod mutex;
mod network;
mod poll;
mod process;
mod random;
mod service;
mod sys;
mod trust;
mod user;
mod warm;

use std::convert::Infallible;
use std::process::ExitCode;
use std::sync::Arc;

use crate::cgroup::Cgroups;
use crate::console::{fatal, log};
use crate::control::layer::UpperDir;
use crate::error::{Context, Result};
use crate::guest::Guest;
use crate::service::Service;
use crate::user::profile;

fn main() -> ExitCode {
    if !rustix::process::getpid().is_init() {
        log("this program only runs as PID 1 of a Spacelet guest");
        return ExitCode::from(2);
    }
    std::panic::set_hook(Box::new(|panic| {
        fatal(panic.to_string().replace('\n', " "));
    }));
    let Err(error) = start();
    fatal(error)
}

fn start() -> Result<Infallible> {
    let reaper = sys::Reaper::new().context("block SIGCHLD")?;
    let disk = boot::prepare_system()?;
    let relay = network::set_up()?;
    profile::set_up()?;
    boot::containers::prepare(&disk.root);
    let guest = Arc::new(Guest::new(Cgroups::set_up()?, relay.clone())?);
    let service = Service::new(guest.clone());
    relay
        .start(move |socket| service.accept(socket))
        .context("start the network relay")?;
    let upper_dir = disk.upper.map(UpperDir::new).transpose()?;
    std::thread::Builder::new()
        .spawn(move || {
            let Err(error) = control::serve(&guest, upper_dir);
            fatal(error)
        })
        .context("start the control thread")?;
    reaper.run()
}
