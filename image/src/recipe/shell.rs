//! Running a script in a step.

/// The arguments that have `/bin/sh` run `script`.
pub(super) fn shell_argv(script: &str) -> Vec<String> {
    ["/bin/sh", "-c", script].map(str::to_owned).into()
}
