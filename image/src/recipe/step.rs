//! The steps that a recipe is planned into.

use serde::{Deserialize, Serialize};

use super::copy::Copy;
use super::packages::Manager;

/// The environment, account and folder with which an image's programs run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// Environment variables.
    pub env: Vec<(String, String)>,
    /// `USER` or `USER:GROUP`, by name or number.
    pub user: Option<String>,
    /// The working folder.
    pub workdir: Option<String>,
}

/// One change to the image's files.
#[derive(Clone, Debug)]
pub struct Step {
    /// A short line for progress and errors, such as `RUN make (line 4)`.
    pub title: String,
    /// What to do.
    pub action: Action,
}

impl Step {
    /// The package manager, if this step installs packages.
    pub(super) fn manager(&self) -> Option<Manager> {
        match self.action {
            Action::Run { manager, .. } => manager,
            Action::Copy(_) => None,
        }
    }
}

/// What a step does.
#[derive(Clone, Debug)]
pub enum Action {
    /// Runs a program in a sandbox.
    Run {
        /// The program and its arguments.
        argv: Vec<String>,
        /// The variables include the build arguments. The user defaults to root, and the folder
        /// to `/`.
        settings: Settings,
        /// The package manager, if this step installs packages.
        manager: Option<Manager>,
    },
    /// Adds files from the host, or makes the working folder.
    Copy(Copy),
}
