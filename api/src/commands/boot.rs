//! `spacelet boot`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{process, thread};

use clap::Args;
use spacelet_emulator::BlockingWriter;
use spacelet_server::report::EXIT_TIMED_OUT;
use spacelet_server::units;
use spacelet_vmm::{Attachments, BootConfig, Home, Hypervisor, StopReason, Vm};

use super::sizes::MachineSize;
use crate::console::{self, say};
use crate::failure::{Failure, Result, output_error_status};
use crate::host::{self, Host};
use crate::progress;

/// The serial port's buffer holds 64 bytes, and gives no notice when it has room again.
const INPUT_RETRY_DELAY: Duration = Duration::from_millis(10);

#[derive(Args)]
pub struct Arguments {
    /// A vmlinux or a bzImage [default: Spacelet's own]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// An initial RAM disk
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// Attach this template's root disk first, as /dev/vda
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// Attach a read-only disk; may be repeated
    #[arg(long, value_name = "FILE")]
    disk: Vec<PathBuf>,
    /// Kernel parameters, such as "root=/dev/vda init=/bin/bash"
    #[arg(long, value_name = "TEXT", default_value = "")]
    cmdline: String,
    #[command(flatten)]
    size: MachineSize,
    /// End the VM after this long
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    timeout: Option<Duration>,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let user_files = arguments
        .kernel
        .iter()
        .chain(&arguments.initrd)
        .chain(&arguments.disk);
    for path in user_files.clone() {
        open(path)?;
    }
    let host = host::choose()?;
    let root = arguments
        .template
        .as_deref()
        .map(|name| spacelet_vmm::Templates::open()?.root_disk(name, &progress::reporter()))
        .transpose()?;
    let kernel = match &arguments.kernel {
        Some(path) => path.clone(),
        None => build_kernel()?,
    };

    let MachineSize { cpus, memory } = arguments.size;
    let mut config = BootConfig::new(open(&kernel)?)
        .cmdline(&arguments.cmdline)
        .cpus(cpus)
        .memory(memory);
    if let Host::Emulated(emulated) = host {
        let mut launch = host::relaunch(memory)?;
        launch.readable.extend(user_files.cloned());
        return emulated.run(launch);
    }
    if let Some(initrd) = &arguments.initrd {
        config = config.initrd(open(initrd)?);
    }
    let mut attachments = Attachments::new().console(Console);
    for disk in root.iter().chain(&arguments.disk) {
        attachments = attachments.disk(open(disk)?);
    }
    let vm = Arc::new(Vm::boot(&Hypervisor::open()?, &config, attachments)?);
    let input_vm = vm.clone();
    thread::spawn(move || forward_input(&input_vm));
    match vm.wait_timeout(arguments.timeout.unwrap_or(Duration::MAX)) {
        Some(StopReason::Rebooted) => Ok(0),
        Some(reason) => Err(Failure::internal(reason)),
        None => {
            say("the VM was still running at its --timeout");
            Ok(EXIT_TIMED_OUT)
        }
    }
}

/// Standard output. A serial port drops what it can't write, so a failure ends the command here.
struct Console;

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Err(error) = BlockingWriter(io::stdout()).write_all(bytes) {
            let status = output_error_status(error).unwrap_or_else(console::report);
            process::exit(status.into());
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn open(path: &Path) -> Result<File> {
    File::open(path).map_err(|error| Failure::unreadable(path, &error))
}

fn build_kernel() -> Result<PathBuf> {
    let entry = Home::from_env()?
        .cache()
        .build(&spacelet_guest_kernel::RECIPE, &progress::reporter());
    Ok(entry
        .map_err(Failure::internal)?
        .path()
        .join(spacelet_guest_kernel::IMAGE))
}

fn forward_input(vm: &Vm) {
    for byte in io::stdin().lock().bytes().map_while(io::Result::ok) {
        while vm.send_console_input(&[byte]) == 0 {
            thread::sleep(INPUT_RETRY_DELAY);
        }
    }
}
