//! `spacelet with-kvm`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;

use clap::Args;

use crate::emulated::{self, View};
use crate::failure::{Failure, Result};
use crate::host::{self, Emulation, Host};
use crate::units;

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
    let host = match arguments.counted && !emulated::is_counted() {
        true => Host::Emulated(Emulation::counted()),
        false => host::choose()?,
    };
    if let Host::Emulated(emulation) = host {
        return emulation.run(arguments.command, View::Machine, arguments.memory);
    }
    let program = &arguments.command[0];
    let error = Command::new(program).args(&arguments.command[1..]).exec();
    Err(Failure {
        // As a shell would.
        status: if error.kind() == ErrorKind::NotFound {
            127
        } else {
            126
        },
        ..Failure::ours(format!("cannot run {program:?}: {error}"))
    })
}
