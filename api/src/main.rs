//! The `spacelet` command: arguments in, text out.
//!
//! Each subcommand has a module in [`commands`]. One that needs a VM asks [`host`] where VMs can run.
//! Without a usable KVM, it runs its own command line again on the emulated host. The first process
//! is then called the *outer* one, and the second the *inner* one.

mod commands;
mod console;
mod failure;
mod host;
mod jail;
mod logging;
mod mounts;
mod network;
mod private;
mod progress;
mod server;
mod traces;
mod watchdog;

use std::env;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use spacelet_server::report::RunRecord;

use crate::commands::{
    bench, boot, cluster, doctor, manual, mcp, policy, run, sandbox, serve, setup, ship, template,
    with_kvm,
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
    /// Work with a cluster of servers
    #[command(subcommand)]
    Cluster(cluster::Action),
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
    Manual(manual::Arguments),
    #[command(hide = true)]
    Ship(ship::Arguments),
    #[command(name = spacelet_emulator::AGENT_COMMAND, hide = true)]
    EmulatedHostAgent,
    #[command(name = spacelet_emulator::JAIL_COMMAND, hide = true)]
    EmulatedHostJail,
}

fn main() -> ExitCode {
    let command = match Command::try_parse() {
        Ok(command) => command,
        Err(error) => return report_usage_error(&error).into(),
    };
    match command {
        Command::Serve(ref arguments) if !arguments.private => logging::start_server_log(),
        _ => logging::start_text_log(),
    }
    let status = match command {
        Command::Run(arguments) => run::main(&arguments),
        Command::Serve(arguments) => serve::main(&arguments),
        Command::Mcp(arguments) => mcp::main(&arguments),
        Command::Sandbox(arguments) => sandbox::main(arguments),
        Command::Template(action) => template::main(action),
        Command::Cluster(action) => cluster::main(action),
        Command::Policy(action) => policy::main(&action),
        Command::Setup(arguments) => setup::main(&arguments),
        Command::Doctor(arguments) => doctor::main(&arguments),
        Command::WithKvm(arguments) => with_kvm::main(arguments),
        Command::Boot(arguments) => boot::main(&arguments),
        Command::Bench(benchmark) => bench::main(&benchmark),
        Command::Manual(arguments) => manual::main(&arguments, &Command::command()),
        Command::Ship(arguments) => ship::main(&arguments),
        Command::EmulatedHostAgent => spacelet_emulator::run_agent()
            .map(|()| 1)
            .map_err(|error| Failure::new(1, error)),
        Command::EmulatedHostJail => {
            let Err(error) = spacelet_emulator::exec_jailed_qemu();
            // The outer process quotes this line, so it gets no prefix.
            eprintln!("{error}");
            Ok(1)
        }
    };
    status.unwrap_or_else(console::report).into()
}

/// Reports a wrong command line as any other failure, unless clap has the help or the version to print.
fn report_usage_error(error: &clap::Error) -> u8 {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let failure = Failure::from(error);
    let mut words = env::args_os().skip(1);
    let subcommand = words.next().unwrap_or_default();
    if words.any(|word| word == "--json") {
        match subcommand.to_str() {
            Some("run") => _ = run::print_json(RunRecord::default(), Some(&failure)),
            Some("sandbox") => sandbox::print_json_failure(&failure),
            _ => {}
        }
    }
    console::report(failure)
}
