//! Which of a snapshot's working sets suits a sandbox's work.

use spacelet_protocol::control::Source;
use spacelet_protocol::{self as protocol, service};
use spacelet_worker::messages::Preparation;

use super::program::{Language, Program};

/// A kind of first work for a sandbox. Each has the working set at its index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Workload {
    /// A Python program that imports nothing.
    Python,
    /// A JavaScript program that imports nothing.
    JavaScript,
    /// What those two have in common.
    Unknown,
    PythonImports,
    JavaScriptImports,
    Bash,
    /// A Python context and its first cell.
    Cell,
    /// A process that the guest's service starts.
    Process,
}

impl Workload {
    pub(crate) const COUNT: usize = Self::Process as usize + 1;

    /// The least that a first program in `language` needs.
    pub(crate) fn smallest(language: Option<Language>) -> Self {
        match language {
            Some(Language::Python) => Self::Python,
            Some(Language::JavaScript) => Self::JavaScript,
            Some(Language::Bash) => Self::Bash,
            None => Self::Unknown,
        }
    }

    /// The most that a first program in `language` is likely to need.
    pub(crate) fn largest(language: Option<Language>) -> Self {
        match Self::smallest(language) {
            Self::Python => Self::PythonImports,
            Self::JavaScript => Self::JavaScriptImports,
            other => other,
        }
    }

    /// A guess from a program's text. A wrong one costs a few milliseconds.
    pub(super) fn of_program(program: &Program) -> Self {
        let language = Some(program.language);
        let imports_nothing = |code: &[u8]| {
            let code = String::from_utf8_lossy(code);
            !code.contains("import") && !code.contains("require")
        };
        match &program.run.source {
            Source::Code(code) if imports_nothing(code) => Self::smallest(language),
            _ => Self::largest(language),
        }
    }

    /// The workload that a call to the guest's service begins, if any.
    pub(super) fn of_call(request: &service::Request) -> Option<Self> {
        match request {
            service::Request::CreateContext(protocol::Language::Python, _) => Some(Self::Cell),
            service::Request::Spawn(_) => Some(Self::Process),
            _ => None,
        }
    }

    /// Whether its working set holds that of `other`.
    pub(super) fn covers(self, other: Self) -> bool {
        self == other
            || matches!(
                (self, other),
                (Self::PythonImports, Self::Python) | (Self::JavaScriptImports, Self::JavaScript)
            )
    }

    pub(super) fn preparation(self) -> Preparation {
        Preparation::Prefault(self as u8)
    }
}
