//! Commands, and the shell that runs a script.

/// A command as a recipe writes it.
#[derive(Clone, Debug)]
pub(super) enum CommandLine {
    /// For the image's shell.
    Script(String),
    /// A program and its arguments.
    Words(Vec<String>),
}

impl CommandLine {
    /// An empty `shell` stands for `/bin/sh -c`.
    pub fn argv(&self, shell: &[String]) -> Vec<String> {
        match self {
            Self::Words(words) => words.clone(),
            Self::Script(script) if shell.is_empty() => shell_argv(script),
            Self::Script(script) => shell.iter().chain([script]).cloned().collect(),
        }
    }
}

/// The arguments that have `/bin/sh` run `script`.
pub(super) fn shell_argv(script: &str) -> Vec<String> {
    ["/bin/sh", "-c", script].map(str::to_owned).into()
}
