//! Starts and watches host processes. The command's own tests share this file.

use std::fs;
use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

/// This only turns a hang into a failure.
const TIMEOUT: Duration = Duration::from_secs(900);

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let step = Duration::from_millis(50);
    for _ in 0..TIMEOUT.div_duration_f32(step) as u32 {
        if condition() {
            return;
        }
        thread::sleep(step);
    }
    panic!("gave up waiting until {what}");
}

/// A line of `/proc/PID/status`, unless the process has gone.
pub fn status_field(pid: Pid, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).ok()?;
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.trim().into())
}

/// A zombie counts as gone, since the tests don't reap orphans.
pub fn is_gone(pid: Pid) -> bool {
    status_field(pid, "State").is_none_or(|state| state.starts_with('Z'))
}

/// Parents come before their children.
pub fn descendants(ancestor: Pid) -> Vec<Pid> {
    let names = fs::read_dir("/proc")
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    let pids = names.filter_map(|name| Pid::from_raw(name.to_str()?.parse().ok()?));
    let parents = Vec::from_iter(pids.filter_map(|pid| {
        Some((
            pid,
            Pid::from_raw(status_field(pid, "PPid")?.parse().ok()?)?,
        ))
    }));
    let mut process_tree = vec![ancestor];
    let mut next = 0;
    while let Some(&parent) = process_tree.get(next) {
        process_tree.extend(
            parents
                .iter()
                .filter(|(_, its_parent)| *its_parent == parent)
                .map(|(pid, _)| *pid),
        );
        next += 1;
    }
    process_tree.split_off(1)
}

/// A process with pipes for its streams, killed if the test fails.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    #[track_caller]
    pub fn expect_line(&mut self, line: &str) {
        let mut seen = String::new();
        self.0
            .stdout
            .as_mut()
            .unwrap()
            .take(line.len() as u64 + 1)
            .read_to_string(&mut seen)
            .unwrap();
        if seen.is_empty() {
            panic!("it ended early: {:?}", self.finish());
        }
        assert_eq!(seen, format!("{line}\n"));
    }

    /// Waits for the end with input open and output unread. Returns the status and standard error.
    pub fn finish(&mut self) -> (Option<i32>, String) {
        wait_until("the process ends", || self.0.try_wait().unwrap().is_some());
        let mut stderr = String::new();
        self.0
            .stderr
            .take()
            .unwrap()
            .read_to_string(&mut stderr)
            .unwrap();
        (self.0.wait().unwrap().code(), stderr)
    }

    /// Sends `signal`, and waits until the process and its descendants have exited.
    pub fn end_with(&mut self, signal: Signal) -> (Option<i32>, String) {
        let process_tree = descendants(self.pid());
        kill_process(self.pid(), signal).unwrap();
        wait_until("its descendants have gone", || {
            process_tree.iter().all(|&pid| is_gone(pid))
        });
        self.finish()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
