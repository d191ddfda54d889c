//! Reads a `RUN`.

use super::Parser;
use super::lines::{self, Line};
use crate::recipe::dialect::Dialect;
use crate::recipe::instruction::{Kind, RunArguments};
use crate::recipe::shell::{CommandLine, shell_argv};

impl Parser {
    pub(super) fn run(&self, line: &Line) -> Result<Kind, String> {
        let (flags, command) = lines::split_flags(&line.arguments, self.escape);
        let mut mounts = Vec::new();
        let mut is_offline = false;
        for (flag, value) in flags {
            match (flag, value) {
                ("--mount", _) => mounts.push(self.word(value)?),
                ("--network", "none" | "default" | "host") => is_offline = value == "none",
                ("--network", _) => {
                    return Err("RUN --network must be default, none or host".into());
                }
                // A step has a machine of its own, in which root may do anything.
                ("--security", "insecure" | "sandbox") => {}
                _ => return Err(format!("RUN {flag} is not supported; remove it")),
            }
        }
        let is_only_heredoc = command.starts_with("<<")
            && !command
                .trim_start_matches(['<', '-', ' '])
                .contains(char::is_whitespace);
        let command = match (lines::json_list(command)?, &line.heredocs[..]) {
            (Some(argv), _) if !argv.is_empty() => CommandLine::Words(argv),
            (None, [script]) if is_only_heredoc => heredoc_command(&script.body),
            (None, _) if !command.is_empty() => CommandLine::Script(line.with_heredocs(command)),
            _ => return Err("RUN needs a command".into()),
        };
        Ok(Kind::Run(RunArguments {
            command,
            mounts,
            is_offline,
            user: None,
            dialect: Dialect::Docker,
        }))
    }
}

/// Runs a heredoc as a script. One that starts with `#!` is first written to a file.
fn heredoc_command(script: &str) -> CommandLine {
    if !script.starts_with("#!") {
        return CommandLine::Script(script.into());
    }
    let mut argv = shell_argv(
        r#"set -e; file=$(mktemp); trap 'rm -f "$file"' EXIT; printf %s "$1" >"$file"; chmod +x "$file"; "$file""#,
    );
    argv.extend(["heredoc", script].map(str::to_owned));
    CommandLine::Words(argv)
}
