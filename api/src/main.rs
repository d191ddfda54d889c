//! The `spacelet` command.

mod commands;
mod emulated;
mod failure;
mod host;
mod progress;
mod units;

use std::process::ExitCode;

use clap::Parser;

use crate::commands::{bench, boot, doctor, run, setup, with_kvm};

/// Runs untrusted Python and JavaScript in a fresh microVM.
#[derive(Parser)]
#[command(name = "spacelet", version)]
enum Command {
    /// Run a program in a fresh sandbox
    Run(run::Arguments),
    /// Build what is missing: the kernel, the root disk and the warm snapshot
    Setup(setup::Arguments),
    /// Say what this machine can do and how to mend it, changing nothing
    Doctor,
    /// Run a command where KVM is usable: here if it is, else on the emulated host
    WithKvm(with_kvm::Arguments),
    /// Boot a bare VM, with its serial console on the standard streams
    Boot(boot::Arguments),
    /// Measure how fast sandboxes start
    #[command(subcommand)]
    Bench(bench::Benchmark),
    #[command(name = emulated::AGENT_COMMAND, hide = true)]
    EmulatedHostAgent,
}

fn main() -> ExitCode {
    let status = match Command::parse() {
        Command::Run(arguments) => run::main(&arguments),
        Command::Setup(arguments) => setup::main(&arguments),
        Command::Doctor => doctor::main(),
        Command::WithKvm(arguments) => with_kvm::main(arguments),
        Command::Boot(arguments) => boot::main(&arguments),
        Command::Bench(benchmark) => bench::main(&benchmark),
        Command::EmulatedHostAgent => return emulated::agent_main(),
    };
    status.unwrap_or_else(|failure| failure.report()).into()
}
