//! Process 1 of the emulated host. It is our own binary, started from the initramfs.

mod command;
mod root;
mod sockets;

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use rustix::process::getpid;
use rustix::system::finit_module;

use super::error::{Context, Error};
use super::initramfs::MODULES;
use super::link::Link;
use super::sys;
use super::wire::{Message, out_of_turn};

const TALK: &str = "use the port";

/// What [`AGENT_COMMAND`](super::AGENT_COMMAND) runs. It refuses to work anywhere but inside.
pub fn agent_main() -> ExitCode {
    let port = if is_first_process() {
        open_port()
    } else {
        Err(Error::NotInside)
    };
    let (port, link) = match port {
        Ok(halves) => halves,
        Err(error) => {
            eprintln!("spacelet: {error}");
            return ExitCode::FAILURE;
        }
    };
    let last = match serve(&port, &link) {
        Ok(status) => Message::Exited(status),
        Err(error) => Message::Failed(error.to_string()),
    };
    // The other side ends the machine. Reading on keeps it from blocking before it sees this.
    match link.send(&last) {
        Ok(()) => _ = io::copy(&mut &port, &mut io::sink()),
        Err(error) => eprintln!("spacelet: {error}"),
    }
    ExitCode::FAILURE
}

/// A container's first process has a `/proc` already.
fn is_first_process() -> bool {
    getpid().is_init() && fs::metadata("/proc/self").is_err() && fs::metadata(MODULES).is_ok()
}

fn serve(port: &File, link: &Link) -> Result<u8, Error> {
    let mut port = BufReader::new(port.try_clone().context(TALK)?);
    load_modules()?;
    sys::raise_loopback().context("bring up the loopback interface")?;
    link.send(&Message::Hello).context(TALK)?;
    let Message::Layout(layout) = Message::read(&mut port).context(TALK)? else {
        return Err(out_of_turn()).context(TALK);
    };
    let root = root::enter(&layout, &mut port)?;
    link.send(&Message::Ready).context(TALK)?;
    let Message::Start(start) = Message::read(&mut port).context(TALK)? else {
        return Err(out_of_turn()).context(TALK);
    };
    let status = command::run(&start, &layout.user, port, link)?;
    root.write_back(link)?;
    Ok(status)
}

fn open_port() -> Result<(File, Link), Error> {
    root::mount_new("devtmpfs", "/dev", "")?;
    // The driver learns of the port some time after it has found the device.
    let path = loop {
        let devices = sorted_entries("/dev").context("list the devices")?;
        let is_port = |path: &PathBuf| path.to_string_lossy().starts_with("/dev/vport");
        match devices.into_iter().find(is_port) {
            Some(path) => break path,
            None => thread::sleep(Duration::from_millis(2)),
        }
    };
    let port = File::options()
        .read(true)
        .write(true)
        .open(path)
        .context(TALK)?;
    let link = Link::new(port.try_clone().context(TALK)?);
    Ok((port, link))
}

fn load_modules() -> Result<(), Error> {
    for path in sorted_entries(MODULES).context("list the kernel's modules")? {
        File::open(&path)
            .and_then(|module| Ok(finit_module(module, c"", 0)?))
            .context(format_args!("load {path:?}"))?;
    }
    Ok(())
}

fn sorted_entries(folder: &str) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}
