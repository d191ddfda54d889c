//! Running a recipe's script, and reading what it reports.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use crate::error::{Context, Error};
use crate::progress::Progress;
use crate::tool::search_path;

/// How far from its end a log is searched for the cause of a failure.
const LINES_SEARCHED: usize = 60;
const MAX_REASON_CHARS: usize = 400;

/// Runs `build.sh` in `scratch`, and returns once its whole process group has ended.
pub(super) fn run(
    scratch: &Path,
    out: &Path,
    log: &Path,
    progress: &dyn Fn(Progress),
) -> Result<ExitStatus, Error> {
    let bash = Path::new("bash");
    let mut supervisor = Command::new(bash)
        .args(["-c", include_str!("supervise.sh"), "spacelet-build"])
        .arg(out)
        .current_dir(scratch)
        .env("PATH", search_path())
        .env("LC_ALL", "C")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(File::create(log).context("create", log)?)
        // A signal to our own process group must not kill the supervisor.
        .process_group(0)
        .spawn()
        .context("run", bash)?;
    // `wait` would close this pipe, and the supervisor stops the script when it closes.
    let _stdin = supervisor.stdin.take();
    if let Some(steps) = supervisor.stdout.take() {
        for line in BufReader::new(steps).split(b'\n').map_while(Result::ok) {
            progress(parse_step(&String::from_utf8_lossy(&line)));
        }
    }
    supervisor.wait().context("wait for", bash)
}

fn parse_step(line: &str) -> Progress {
    let counted = || {
        let (count, name) = line.split_once(' ')?;
        let (done, total) = count.split_once('/')?;
        Some((name, Some((done.parse().ok()?, total.parse().ok()?))))
    };
    let (name, count) = counted().unwrap_or((line, None));
    Progress::Step {
        name: name.to_owned(),
        count,
    }
}

/// The line that best explains a failure, made safe to print.
pub(super) fn failure_reason(log: &Path) -> Option<String> {
    let log = fs::read(log).ok()?;
    let log = String::from_utf8_lossy(&log);
    let reason = cause_line(&log)?.chars().take(MAX_REASON_CHARS);
    Some(reason.filter(|c| !c.is_control()).collect())
}

/// The script's own `error:` line; else a tool's first error, since later errors tend to come from
/// its callers; else the last line.
fn cause_line(log: &str) -> Option<&str> {
    let lines = log.lines().map(str::trim).filter(|line| !line.is_empty());
    let newest_first: Vec<_> = lines.rev().take(LINES_SEARCHED).collect();
    let lines = || newest_first.iter().copied();
    let is_error = |line: &&str| {
        let markers = [" error: ", "No space left"];
        line.starts_with("E: ") || markers.iter().any(|mark| line.contains(mark))
    };
    lines()
        .find_map(|line| line.strip_prefix("error: "))
        .or_else(|| lines().rfind(is_error))
        .or_else(|| lines().find(|line| !line.starts_with("make")))
}

#[cfg(test)]
mod tests {
    use super::cause_line;

    #[test]
    fn the_cause_is_preferred_to_the_errors_that_follow_it() {
        for (log, expected) in [
            ("E: no package\nerror: no source\nbye\n", "no source"),
            ("I: go\nE: no mirror\nE: failed to run\n", "E: no mirror"),
            ("a.c:1: error: x\n  CC b.o\nmake: ***\n", "a.c:1: error: x"),
            ("one\nld: killed\nmake: *** Error 2\n\n", "ld: killed"),
        ] {
            assert_eq!(cause_line(log), Some(expected));
        }
        assert_eq!(cause_line("\n \n"), None);
    }
}
