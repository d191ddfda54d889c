//! What a build reports while it runs.

/// What a slow build is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// Another process or thread is building the same thing, and this build waits for it.
    Waiting,
    /// A build began.
    Started {
        /// What is being built, such as "the guest kernel".
        title: String,
    },
    /// The build began a step, or advanced in one.
    Step {
        /// The step, such as "compiling".
        name: String,
        /// How many parts are done and how many there are, where the step can tell.
        count: Option<(u64, u64)>,
    },
    /// A template's step printed a line, or the build has a note for the user.
    Output {
        /// The line, with control characters escaped.
        line: String,
    },
    /// Something failed, but the build goes on without it.
    Warning {
        /// What failed, on one line.
        message: String,
    },
    /// The build succeeded.
    Finished,
}
