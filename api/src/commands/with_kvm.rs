//! `spacelet with-kvm`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use clap::Args;
use spacelet_emulator::{View, exec_error_status};
use spacelet_server::units;

use crate::failure::{Failure, Result};
use crate::host::{self, EmulatedHost, Host};

#[derive(Args)]
pub struct Arguments {
    /// Always use the emulated host, with a clock that advances 1 ns for each instruction
    #[arg(long)]
    counted: bool,
    /// How much memory the command and its VMs may use on the emulated host
    #[arg(long, value_name = "SIZE", default_value = "3G", value_parser = units::size)]
    memory: u64,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let host = if arguments.counted && !spacelet_emulator::is_counted() {
        Host::Emulated(EmulatedHost {
            counted: true,
            ..EmulatedHost::new("only it can count instructions")
        })
    } else {
        host::choose()?
    };
    if let Host::Emulated(emulated) = host {
        let mut launch = host::relaunch(arguments.memory)?;
        launch.command = arguments.command;
        launch.view = View::Everything;
        return emulated.run(launch);
    }
    let program = &arguments.command[0];
    let error = Command::new(program).args(&arguments.command[1..]).exec();
    Err(Failure::new(
        exec_error_status(&error),
        format!("cannot run {program:?}: {error}"),
    ))
}
