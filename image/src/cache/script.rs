//! Running a recipe's script, and reading what it reports.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use super::{Error, Progress};
use crate::error::Context;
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
        // A signal to our own group must not take the supervisor with us.
        .process_group(0)
        .spawn()
        .context("run", bash)?;
    // `wait` would close this pipe, which is the order to stop.
    let _lifeline = supervisor.stdin.take();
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
    let name = name.to_owned();
    Progress::Step { name, count }
}

/// The line that best explains a failure, made safe to print.
pub(super) fn failure_reason(log: &Path) -> Option<String> {
    let log = fs::read(log).ok()?;
    let log = String::from_utf8_lossy(&log);
    let reason = telling_line(&log)?.chars().take(MAX_REASON_CHARS);
    Some(reason.filter(|c| !c.is_control()).collect())
}

/// The script's own explanation; else a tool's first complaint, since the later ones tend to be
/// its callers giving up; else the last line.
fn telling_line(log: &str) -> Option<&str> {
    let lines = log.lines().map(str::trim).filter(|line| !line.is_empty());
    let newest_first: Vec<_> = lines.rev().take(LINES_SEARCHED).collect();
    let lines = || newest_first.iter().copied();
    let is_complaint = |line: &&str| {
        let marks = [" error: ", "No space left"];
        line.starts_with("E: ") || marks.iter().any(|mark| line.contains(mark))
    };
    lines()
        .find_map(|line| line.strip_prefix("error: "))
        .or_else(|| lines().rfind(is_complaint))
        .or_else(|| lines().find(|line| !line.starts_with("make")))
}

#[cfg(test)]
mod tests {
    use super::telling_line;

    #[test]
    fn the_cause_is_preferred_to_its_echoes() {
        for (log, expected) in [
            ("E: no package\nerror: no source\nbye\n", "no source"),
            ("I: go\nE: no mirror\nE: failed to run\n", "E: no mirror"),
            ("a.c:1: error: x\n  CC b.o\nmake: ***\n", "a.c:1: error: x"),
            ("one\nld: killed\nmake: *** Error 2\n\n", "ld: killed"),
        ] {
            assert_eq!(telling_line(log), Some(expected));
        }
        assert_eq!(telling_line("\n \n"), None);
    }
}
