//! The agent: process 1 of the emulated host. It is the calling binary, started from the initramfs.

mod command;
mod link;
mod root;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::process::getpid;
use rustix::system::finit_module;

use crate::error::{Context, Error};
use crate::frame::{read_frame, write_frame};
use crate::initramfs::MODULES;
use crate::mux::{Multiplexer, Side};
use crate::protocol::{AgentMessage, Channels, Layout, WINDOW_BYTES};
use crate::sys;

/// The hidden subcommand, without arguments, for which `main` must call [`run_agent`].
pub const AGENT_COMMAND: &str = "emulated-host-agent";
const USE_PORT: &str = "use the port";

/// Runs the agent, which refuses to work anywhere but as the emulated host's first process.
///
/// It returns only if it can't reach the outer process, which otherwise stops the machine.
pub fn run_agent() -> Result<(), Error> {
    if !is_first_process() {
        return Err(Error::NotInside);
    }
    root::mount_virtual("devtmpfs", "/dev", "")?;
    let channels = accept_channels().context(USE_PORT)?;
    let mut control = channels.control.clone();
    let last_message = match serve(channels) {
        Ok(status) => AgentMessage::Finished(status),
        Err(error) => AgentMessage::Failed(error.to_string()),
    };
    write_frame(&mut control, &last_message).context(USE_PORT)?;
    // Keep reading, or the outer process could block on a write before it sees that message.
    io::copy(&mut control, &mut io::sink()).context(USE_PORT)?;
    Ok(())
}

/// A container's first process is told apart by having `/proc` mounted already.
fn is_first_process() -> bool {
    getpid().is_init() && fs::metadata("/proc/self").is_err() && fs::metadata(MODULES).is_ok()
}

fn serve(channels: Channels) -> Result<u8, Error> {
    let mut control = channels.control.clone();
    load_modules()?;
    sys::bring_up_loopback().context("bring up the loopback interface")?;
    write_frame(&mut control, &AgentMessage::Booted).context(USE_PORT)?;
    let layout: Layout = read_frame(&mut control).context(USE_PORT)?;
    let writable_files = root::enter(&layout, &mut control)?;
    write_frame(&mut control, &AgentMessage::FilesReady).context(USE_PORT)?;
    let start = read_frame(&mut control).context(USE_PORT)?;
    let status = command::run(&start, &layout.user, channels)?;
    writable_files.write_back(&mut control)?;
    Ok(status)
}

fn accept_channels() -> io::Result<Channels> {
    // The driver learns of the port some time after it has found the device.
    let path = loop {
        let is_port = |path: &PathBuf| path.to_string_lossy().starts_with("/dev/vport");
        match sorted_entries("/dev")?.into_iter().find(is_port) {
            Some(path) => break path,
            None => thread::sleep(Duration::from_millis(2)),
        }
    };
    let mut port = File::options().read(true).write(true).open(path)?;
    // Until QEMU has connected the port, a write waits but a read finds the end of the file.
    port.write_all(&[0])?;
    let (sender, accepted) = mpsc::channel();
    let accept = move |(), channel| _ = sender.send(channel);
    Multiplexer::start(port.try_clone()?, port, Side::Inner, WINDOW_BYTES, accept);
    Channels::new(|| accepted.recv().map_err(io::Error::other))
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
    let mut paths = fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}
