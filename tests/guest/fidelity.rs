//! Checks that a warm interpreter does what a cold one does.
//!
//! Only a sandbox's first program is warm. Each program is given a first statement that prints
//! `warm` or `cold`, so that no check passes by a silent fall back to a cold start.

use spacelet_vmm::{Language, Program, Sandbox, Status};

use crate::support::{TIMEOUT, sandbox, text};

/// Marks where the statement that prints `warm` or `cold` goes, in a source that can't begin with
/// it.
pub const PROBE: &str = "PROBE";

const PYTHON_PROBE: &str = r"print('warm' if open('/proc/self/cmdline').read().endswith('\0program\0') else 'cold', flush=True)";
const NODE_PROBE: &str = r"console.log(process.getBuiltinModule('fs').readFileSync('/proc/self/cmdline', 'utf8').endsWith('\0program\0') ? 'warm' : 'cold');";

/// How a program ended and what it wrote, without the probe's line.
#[derive(Debug, PartialEq)]
pub struct RunResult {
    pub status: Status,
    pub stdout: String,
    pub stderr: String,
}

impl RunResult {
    /// The standard output of a program that must succeed and say nothing on standard error.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!((self.status, &*self.stderr), (Status::Exited(0), ""));
        self.stdout
    }
}

/// A program, in a fresh sandbox of its own.
pub struct Case {
    pub sandbox: Sandbox,
    program: Program,
}

fn with_probe(language: Language, source: &str) -> String {
    let probe = match language {
        Language::Python => PYTHON_PROBE,
        _ => NODE_PROBE,
    };
    if source.contains(PROBE) {
        source.replace(PROBE, probe)
    } else {
        format!("{probe}\n{source}")
    }
}

impl Case {
    /// Runs `program` as it is, with no probe added.
    pub fn new(program: Program) -> Self {
        Self {
            sandbox: sandbox(),
            program: program.timeout(TIMEOUT),
        }
    }

    pub fn code(language: Language, source: &str) -> Self {
        Self::new(Program::code(language, with_probe(language, source)))
    }

    pub fn file(language: Language, path: &str, source: &str) -> Self {
        Self::new(Program::file(language, path)).with_file(path, with_probe(language, source))
    }

    /// Adds a file.
    pub fn with_file(self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        self.sandbox.write_file(path, contents.as_ref()).unwrap();
        self
    }

    /// Adds arguments, variables or input.
    pub fn map_program(mut self, change: impl FnOnce(Program) -> Program) -> Self {
        self.program = change(self.program);
        self
    }

    /// Runs the program, whose output must begin with `start`.
    #[track_caller]
    pub fn run(&self, start: &str) -> RunResult {
        let output = self.sandbox.run(&self.program).unwrap();
        let stdout = text(&output.stdout);
        let stderr = text(&output.stderr);
        let Some(stdout) = stdout.strip_prefix(start) else {
            panic!("expected {start:?} first, and got {stdout:?} with {stderr:?}");
        };
        RunResult {
            status: output.outcome.status,
            stdout: stdout.into(),
            stderr: stderr.into(),
        }
    }

    #[track_caller]
    pub fn warm(&self) -> RunResult {
        self.run("warm\n")
    }

    #[track_caller]
    pub fn cold(&self) -> RunResult {
        self.run("cold\n")
    }

    /// Runs the program warm and then cold, and the two results must be equal.
    #[track_caller]
    pub fn warm_and_cold(&self) -> RunResult {
        let warm = self.warm();
        assert_eq!(warm, self.cold());
        warm
    }
}
