//! The tool that runs a command, in a shell whose folder and variables last.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use spacelet_vmm::{Async, Process, ProcessEvent, Status};
use tokio::time::{sleep, timeout};

use super::execution::{CANCELLED, describe_exit};
use super::tool_output::ToolOutput;
use super::workspace::Workspace;
use crate::problem::shorten;
use crate::{Code, Result};

const SETUP: &str = include_str!("shell.sh");
/// One line, so that bash's messages count the lines of the command. The command itself is not an
/// argument, or `pkill -f` would find its own pattern there.
const SCRIPT: &str = r#"eval "$_spacelet_setup"; builtin eval -- "$_spacelet_command"; { _spacelet_finish; } 2>/dev/null"#;
/// In the guest's memory, so that it is forked, saved and rolled back with the processes.
const STATE_FILE: &str = "/dev/shm/.spacelet-shell";
/// Linux limits a variable to 128 KiB, with its name.
const MAX_COMMAND_BYTES: usize = 127 << 10;
/// How long a shell that is told to end has for writing its state.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunCommand {
    command: String,
    pub timeout_seconds: Option<u64>,
}

pub async fn run(
    sandbox: &Workspace,
    request: RunCommand,
    time: Duration,
    output: &mut ToolOutput,
    cancelled: impl Future<Output = ()>,
) -> Result<()> {
    if request.command.len() > MAX_COMMAND_BYTES || request.command.contains('\0') {
        return Err(Code::Invalid.because(format_args!(
            "a command may have {} KiB, and no NUL byte",
            MAX_COMMAND_BYTES >> 10
        )));
    }
    // No timeout is set in the guest, since it would also kill what the command leaves
    // in the background.
    let command = sandbox
        .command("bash", BTreeMap::new())
        .args(["-c", SCRIPT])
        .env("_spacelet_setup", SETUP)
        .env("_spacelet_file", STATE_FILE)
        .env("_spacelet_command", &request.command)
        .folder(&sandbox.folder)
        .label(shorten(&request.command));
    let (process, mut events) = sandbox.spawn(&command).await?;
    let follow = async {
        loop {
            match events.receive().await? {
                Some(ProcessEvent::Stdout(bytes)) => output.stdout.add(&bytes),
                Some(ProcessEvent::Stderr(bytes)) => output.stderr.add(&bytes),
                Some(ProcessEvent::Ended(status)) => return Ok(status),
                Some(_) => {}
                None => return Err(Code::Internal.because("the command's end is missing")),
            }
        }
    };
    let status = tokio::select! {
        status = follow => Some(status?),
        () = sleep(time) => Some(Status::TimedOut),
        () = cancelled => None,
    };
    drop(events);
    match status {
        Some(Status::Exited(0)) => {}
        None => {
            output.fail(CANCELLED);
            stop(&process).await?;
        }
        Some(Status::TimedOut) => {
            stop(&process).await?;
            output.fail(format!(
                "It was killed after {time:?}. Raise timeout_seconds, or run it in the background."
            ));
        }
        Some(status) => output.fail(format!("It {}.", describe_exit(status))),
    }
    Ok(())
}

/// Lets the shell write its state, and then kills all that it started.
async fn stop(process: &Process<Async>) -> Result<()> {
    // This fails if the shell has just ended.
    if process.signal(libc::SIGTERM).await.is_ok() {
        _ = timeout(GRACE_PERIOD, process.wait()).await;
    }
    Ok(process.kill().await?)
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use tempfile::TempDir;

    use super::*;

    /// Runs the commands in this machine's bash, as a guest would.
    /// The second field is the value of the variable `GIVEN`.
    struct Shell(TempDir, &'static str);

    impl Shell {
        fn new() -> Self {
            Self(tempfile::tempdir().unwrap(), "given")
        }

        /// The exit status, and both outputs with `@` for the first folder.
        fn run(&self, command: &str) -> (Option<i32>, String) {
            let folder = self.0.path().canonicalize().unwrap();
            let ended = Command::new("bash")
                .args(["-c", SCRIPT])
                .env_clear()
                .envs([("PATH", "/usr/bin:/bin"), ("GIVEN", self.1)])
                .envs([("_spacelet_setup", SETUP), ("_spacelet_command", command)])
                .env("_spacelet_file", folder.join(".state"))
                .current_dir(&folder)
                .stdin(Stdio::null())
                .output()
                .unwrap();
            let text = String::from_utf8([ended.stdout, ended.stderr].concat()).unwrap();
            (
                ended.status.code(),
                text.replace(folder.to_str().unwrap(), "@"),
            )
        }

        fn succeed(&self, command: &str) -> String {
            let (status, text) = self.run(command);
            assert_eq!(status, Some(0), "{text}");
            text
        }
    }

    #[test]
    fn the_folder_variables_functions_and_aliases_last() {
        let shell = Shell::new();
        let changes = r#"
            mkdir -p 'a b/c'; cd 'a b'; cd c; unset GIVEN; umask 027
            export A=$'é "1"\n$(2)'; plain=2; list=(x 'y z'); declare -A map=([k]=v)
            greet() { echo "hi $1"; }; alias short='echo long'; PATH=/nowhere:$PATH"#;
        assert_eq!(shell.succeed(changes), "");
        let report = r#"pwd; printenv A GIVEN plain; echo $plain "${list[1]}" ${map[k]} $PATH
            greet you; short; umask; cd -; env | grep _spacelet; true"#;
        assert_eq!(
            shell.succeed(report),
            "@/a b/c\né \"1\"\n$(2)\n2 y z v /nowhere:/usr/bin:/bin\nhi you\nlong\n0027\n@/a b\n"
        );
    }

    #[test]
    fn the_state_outlasts_every_way_to_end() {
        let shell = Shell::new();
        let endings = [
            ("exit 3", Some(3)),
            ("set -euo pipefail; false; n=wrong", Some(1)),
            (
                "set -Cu; IFS=:; PATH=; (exit 4); s=$?; PATH=/bin; exit $s",
                Some(4),
            ),
            ("trap 'exit 5' EXIT", Some(5)),
            ("kill $$; sleep 60", None),
        ];
        for (number, (ending, status)) in endings.into_iter().enumerate() {
            let ended = shell.run(&format!("n={number}; {ending}"));
            assert_eq!(ended, (status, String::new()), "{ending}");
            assert_eq!(shell.succeed("false; echo $n"), format!("{number}\n"));
        }
        assert_eq!(shell.run("echo (").0, Some(2));
        assert_eq!(
            shell.succeed("set -x; cat; echo $n"),
            "4\n++ cat\n++ echo 4\n"
        );
        let (_, message) = shell.run("true\nno-such-program");
        assert_eq!(
            message,
            "bash: line 2: no-such-program: command not found\n"
        );
    }

    #[test]
    fn a_sandbox_that_starts_from_a_snapshot_has_its_own_variables() {
        let mut shell = Shell::new();
        shell.succeed("GIVEN=changed; own=kept");
        assert_eq!(shell.succeed("echo $GIVEN"), "changed\n");
        shell.1 = "new";
        assert_eq!(shell.succeed("printenv GIVEN; echo $own"), "new\nkept\n");
    }

    #[test]
    fn a_command_is_not_run_if_its_folder_is_gone() {
        let shell = Shell::new();
        shell.succeed("touch kept; mkdir gone; cd gone; rmdir ../gone; n=1");
        let (status, message) = shell.run("rm -f kept");
        assert_eq!(status, Some(1));
        assert!(message.ends_with("The shell is now in @.\n"), "{message}");
        assert_eq!(shell.succeed("ls; echo $n"), "kept\n1\n");
    }
}
