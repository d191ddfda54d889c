//! The `spacelet` command.

#[expect(dead_code, reason = "only with-kvm is wired up")]
mod emulated;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use spacelet_image::cache::{Cache, Progress};

/// Runs untrusted Python and JavaScript in a fresh microVM.
#[derive(Parser)]
#[command(name = "spacelet")]
enum Command {
    /// Run a command on a machine that has KVM
    WithKvm {
        /// Advance the clock by 1 ns per instruction
        #[arg(long)]
        counted: bool,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    #[command(name = emulated::AGENT_COMMAND, hide = true)]
    Agent,
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Agent => emulated::agent_main(),
        Command::WithKvm { counted, command } => with_kvm(counted, command),
    }
}

fn with_kvm(counted: bool, command: Vec<OsString>) -> ExitCode {
    let (state, cache) = folders();
    let launch = emulated::Launch {
        command,
        view: emulated::View::Machine,
        counted,
        memory_mib: 4096,
        env: Vec::new(),
        state,
    };
    let progress = |progress| {
        if let Progress::Started { title } = progress {
            eprintln!("spacelet: building {title}");
        }
    };
    match emulated::run(&launch, &Cache::new(cache), &progress) {
        Ok(status) => status.into(),
        Err(error) => {
            eprintln!("spacelet: {error}");
            125.into()
        }
    }
}

/// The state folder, and the cache's.
fn folders() -> (PathBuf, PathBuf) {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    if let Some(home) = variable("SPACELET_HOME") {
        return (home.clone(), home.join("cache"));
    }
    let default = || env::home_dir().unwrap_or_default().join(".cache");
    let state = variable("XDG_CACHE_HOME")
        .unwrap_or_else(default)
        .join("spacelet");
    (state.clone(), state)
}
