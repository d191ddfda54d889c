//! The `spacelet` command.

mod commands;
mod emulated;
mod failure;
mod host;
mod hosting;
mod jail;
mod network;
mod output;
mod progress;

use std::env;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use spacelet_server::units;

use crate::commands::{
    bench, boot, doctor, mcp, policy, run, sandbox, serve, setup, template, with_kvm,
};
use crate::failure::Failure;

/// Runs untrusted Python and JavaScript in a fresh microVM.
#[derive(Parser)]
#[command(name = "spacelet", version)]
enum Command {
    /// Run a program in a fresh sandbox
    Run(Box<run::Arguments>),
    /// Serve sandboxes over HTTP: our own API, the E2B protocol and MCP
    Serve(serve::Arguments),
    /// Offer a sandbox to an MCP client, on standard input and output
    Mcp(mcp::Arguments),
    /// Work with a server's sandboxes
    Sandbox(sandbox::Arguments),
    /// Build your own templates from images and recipes, and manage them
    #[command(subcommand)]
    Template(template::Action),
    /// Work with network policies
    #[command(subcommand)]
    Policy(policy::Action),
    /// Build what is missing: the kernel, the root disk and the warm snapshot
    Setup(setup::Arguments),
    /// Try a sandbox on this machine, and say what is wrong and how to mend it
    Doctor(doctor::Arguments),
    /// Run a command where KVM is usable: here if it is, else on the emulated host
    WithKvm(with_kvm::Arguments),
    /// Boot a bare VM, with its serial console on the standard streams
    Boot(boot::Arguments),
    /// Measure how fast sandboxes start, what they cost, and their throughput
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Write the man pages, and completions for bash, zsh and fish
    Manual(commands::manual::Arguments),
    #[command(hide = true)]
    Ship(commands::ship::Arguments),
    #[command(name = emulated::AGENT_COMMAND, hide = true)]
    EmulatedHostAgent,
    #[command(name = emulated::JAIL_COMMAND, hide = true)]
    EmulatedHostJail,
}

fn main() -> ExitCode {
    let command = match Command::try_parse() {
        Ok(command) => command,
        Err(error) => return refuse(&error).into(),
    };
    let status = match command {
        Command::Run(arguments) => run::main(&arguments),
        Command::Serve(arguments) => serve::main(&arguments),
        Command::Mcp(arguments) => mcp::main(&arguments),
        Command::Sandbox(arguments) => sandbox::main(arguments),
        Command::Template(action) => template::main(action),
        Command::Policy(action) => policy::main(&action),
        Command::Setup(arguments) => setup::main(&arguments),
        Command::Doctor(arguments) => doctor::main(&arguments),
        Command::WithKvm(arguments) => with_kvm::main(arguments),
        Command::Boot(arguments) => boot::main(&arguments),
        Command::Bench(benchmark) => bench::main(&benchmark),
        Command::Manual(arguments) => commands::manual::main(&arguments, &Command::command()),
        Command::Ship(arguments) => commands::ship::main(&arguments),
        Command::EmulatedHostAgent => return emulated::agent_main(),
        Command::EmulatedHostJail => return emulated::jail_main(),
    };
    status.unwrap_or_else(|failure| failure.report()).into()
}

/// Reports a wrong command line as any other failure, unless the answer is the help or the version.
fn refuse(error: &clap::Error) -> u8 {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let failure = Failure::from(error);
    let mut words = env::args_os().skip(1);
    if words.next().is_some_and(|word| word == "run") && words.any(|word| word == "--json") {
        run::print_refusal(&failure);
    }
    failure.report()
}
