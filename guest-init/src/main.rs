//! The guest's PID 1: it prepares the system, then serves the host's requests over vsock.

mod account;
mod boot;
mod cgroup;
mod changes;
mod connection;
mod daemon;
mod error;
mod files;
mod freezer;
mod generators;
mod hold;
mod layer;
mod memory;
mod network;
mod preload;
mod process;
mod profile;
mod program;
mod resume;
mod run;
mod run_folder;
mod scraps;
mod serve;
mod service;
mod sys;
mod user;
mod warm;

use std::convert::Infallible;
use std::io::Write;
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::system::{RebootCommand, reboot};
use spacelet_protocol::{CONTROL_PORT, Reply, VERSION};

use crate::connection::Connection;
use crate::error::{Context, Result};
use crate::layer::Upper;
use crate::serve::Guest;

fn main() -> ExitCode {
    if !rustix::process::getpid().is_init() {
        log("this program only runs as PID 1 of a Spacelet guest");
        return ExitCode::from(2);
    }
    std::panic::set_hook(Box::new(|panic| {
        stop(panic.to_string().replace('\n', " "));
    }));
    let Err(error) = start();
    stop(error)
}

fn start() -> Result<Infallible> {
    let reaper = sys::Reaper::new().context("block SIGCHLD")?;
    let (guest, upper) = boot::boot()?;
    std::thread::Builder::new()
        .spawn(move || {
            let Err(error) = serve_control(&guest, upper);
            stop(error)
        })
        .context("start the control thread")?;
    reaper.run()
}

fn serve_control(guest: &Guest, upper: Option<Upper>) -> Result<Infallible> {
    let socket = sys::connect_to_host(CONTROL_PORT).context("connect to the host")?;
    let mut connection = Connection::new(socket);
    connection
        .send(&Reply::Booted { version: VERSION })
        .context("greet the host")?;
    guest
        .serve(&mut connection, upper)
        .context("talk to the host")
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Prints one line on the console.
fn log(message: impl std::fmt::Display) {
    let line = format!("guest-init: {message}\n");
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Ends the guest, with the reason as the console's last line.
fn stop(reason: impl std::fmt::Display) -> ! {
    log(reason);
    sys::drain_console();
    let _ = reboot(RebootCommand::Restart);
    std::process::abort()
}
