//! `spacelet manual`.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use clap::{Args, Command};
use clap_complete::Shell;

use crate::failure::{Context, Result};

const MAN_FOLDER: &str = "man/man1";
const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "spacelet"),
    (Shell::Fish, "fish/vendor_completions.d", "spacelet.fish"),
    (Shell::Zsh, "zsh/site-functions", "_spacelet"),
];

#[derive(Args)]
pub struct Arguments {
    /// The data folder to write them under, such as ~/.local/share
    #[arg(value_name = "FOLDER")]
    folder: PathBuf,
}

/// `command` is the definition of the whole command line.
pub fn main(arguments: &Arguments, command: &Command) -> Result<u8> {
    // Completions would offer the hidden subcommands too.
    let shown = command
        .get_subcommands()
        .filter(|subcommand| !subcommand.is_hide_set());
    let command = Command::new("spacelet")
        .version(env!("CARGO_PKG_VERSION"))
        .about(command.get_about().cloned().unwrap_or_default())
        .subcommand_required(true)
        .subcommands(shown.cloned());

    write_in(&arguments.folder.join(MAN_FOLDER), |folder| {
        clap_mangen::generate_to(command.clone(), folder)
    })?;
    for (shell, folder, name) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command.clone(), "spacelet", &mut script);
        write_in(&arguments.folder.join(folder), |folder| {
            fs::write(folder.join(name), script)
        })?;
    }
    Ok(0)
}

fn write_in(folder: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    fs::create_dir_all(folder)
        .and_then(|()| write(folder))
        .context(format_args!("write in {folder:?}"))
}
