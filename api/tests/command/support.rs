//! What the tests share.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output};
use std::sync::Once;
use std::thread::{self, JoinHandle};

use rustix::process::Pid;

use crate::processes::{Running, descendants, status_field, wait_until};

pub const BINARY: &str = env!("CARGO_BIN_EXE_spacelet");
pub const NOTICE: &str = "spacelet: using the emulated host, which is slow and no security boundary: SPACELET_EMULATE is always\n";

/// The command, set to use the emulated host.
pub fn spacelet(arguments: &[&str]) -> Command {
    // The tests may have been started with signals ignored, as a background job is.
    let mut command = Command::new("env");
    command.args(["--default-signal", BINARY]).args(arguments);
    command
        .env("SPACELET_EMULATE", "always")
        .env_remove("RUST_LOG")
        .process_group(0);
    command
}

/// `spacelet run`, with nothing left to build and so no progress to report.
pub fn spacelet_run(arguments: &[&str]) -> Command {
    static SETUP: Once = Once::new();
    SETUP.call_once(|| {
        let output = Running::start(&mut spacelet(&["setup"])).output();
        assert!(output.status.success(), "{}", text(&output.stderr));
    });
    spacelet(&[&["run"], arguments].concat())
}

impl Running {
    /// Reads both streams to their end, with input left open.
    pub fn output(mut self) -> Output {
        let stdout = self.0.stdout.take().map(read_in_background);
        let stderr = self.0.stderr.take().map(read_in_background);
        self.status();
        let [stdout, stderr] =
            [stdout, stderr].map(|reader| reader.map(|thread| thread.join().unwrap()));
        Output {
            status: self.0.wait().unwrap(),
            stdout: stdout.unwrap_or_default(),
            stderr: stderr.unwrap_or_default(),
        }
    }

    /// Waits for the process to exit, without reading its output.
    pub fn status(&mut self) -> Option<i32> {
        wait_until("it ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

pub fn qemu_of(run: &Running) -> Pid {
    let is_qemu = |pid: &Pid| status_field(*pid, "Name").is_some_and(|name| name.contains("qemu"));
    let find = || descendants(run.pid()).into_iter().find(is_qemu);
    wait_until("QEMU starts", || find().is_some());
    find().unwrap()
}

pub fn read_in_background(mut pipe: impl Read + Send + 'static) -> JoinHandle<Vec<u8>> {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        pipe.read_to_end(&mut bytes).unwrap();
        bytes
    })
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Bytes in which a lost, repeated or misplaced piece shows.
pub fn pattern(length: u32) -> Vec<u8> {
    (0..length).map(|n| (n ^ (n >> 11)) as u8).collect()
}
