//! What the tests share.

use std::env;
use std::mem::discriminant;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use spacelet_vmm::{Error, Language, Output, Program, Sandbox, Status, StopReason, Template};

/// Long enough for the emulated host on a busy machine. It only ends a test that has hung.
pub const TIMEOUT: Duration = Duration::from_secs(300);

/// The default template, opened once.
pub fn template() -> &'static Template {
    static BASE: LazyLock<Template> = LazyLock::new(|| Template::open("base").unwrap());
    &BASE
}

/// A fresh sandbox of the default template.
pub fn sandbox() -> Sandbox {
    template().start().unwrap()
}

pub fn python(code: &str) -> Program {
    Program::code(Language::Python, code).timeout(TIMEOUT)
}

pub fn javascript(code: &str) -> Program {
    Program::code(Language::JavaScript, code).timeout(TIMEOUT)
}

pub fn bash(code: &str) -> Program {
    Program::code(Language::Bash, code).timeout(TIMEOUT)
}

pub fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

/// Runs `program` in a fresh sandbox.
pub fn run(program: Program) -> Output {
    sandbox().run(&program).unwrap()
}

/// The standard output of a program that must succeed and say nothing on standard error.
#[track_caller]
pub fn stdout(sandbox: &Sandbox, program: Program) -> String {
    let output = sandbox.run(&program).unwrap();
    assert_eq!(
        (output.outcome.status, text(&output.stderr)),
        (Status::Exited(0), "")
    );
    text(&output.stdout).into()
}

#[track_caller]
pub fn assert_killed<T: std::fmt::Debug>(result: Result<T, Error>) {
    assert!(
        matches!(
            result,
            Err(Error::Stopped {
                reason: StopReason::Killed,
                ..
            })
        ),
        "{result:?}"
    );
}

/// The sandbox must have ended for a reason of this `kind`, whose text holds `words`.
#[track_caller]
pub fn assert_stopped<T: std::fmt::Debug>(
    kind: fn(String) -> StopReason,
    result: Result<T, Error>,
    words: &str,
) {
    let expected = kind(words.into());
    let is_expected = |reason: &StopReason| {
        discriminant(reason) == discriminant(&expected) && reason.to_string().contains(words)
    };
    assert!(
        matches!(&result, Err(Error::Stopped { reason, .. }) if is_expected(reason)),
        "expected {expected:?}, but got {result:?}"
    );
}

/// The `spacelet` command that was built with these tests.
pub fn spacelet() -> Command {
    // Opened first, so that the command has no snapshot to take, and no progress to report.
    template();
    let deps = env::current_exe().unwrap().parent().unwrap().to_owned();
    // The tests may have been started with signals ignored, as a background job is.
    let mut command = Command::new("env");
    command
        .arg("--default-signal")
        .arg(deps.with_file_name("spacelet"));
    command
}

/// Runs `future` on one thread, with no timers or I/O of the caller's that the library could rely
/// on.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    runtime.unwrap().block_on(future)
}
