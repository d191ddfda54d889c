//! The steps that a recipe is planned into.

use super::account::NewAccount;
use super::copy::Copy;
use super::mount::Mount;
use super::packages::Manager;
use crate::commands::ImageCommands;

/// The environment, account and folder with which an image's programs run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// Environment variables.
    pub env: Vec<(String, String)>,
    /// `USER` or `USER:GROUP`, by name or number.
    pub user: Option<String>,
    /// The working folder.
    pub workdir: Option<String>,
    /// The commands that the image names.
    pub commands: ImageCommands,
    /// The build arguments of a stage, which the stages that start from it have too.
    pub arguments: Vec<(String, String)>,
}

/// One change to the image's files.
#[derive(Clone, Debug)]
pub struct Step {
    /// A short line for progress and errors, such as `RUN make (line 4)`.
    pub title: String,
    /// What to do.
    pub action: Action,
}

/// What a step does.
#[derive(Clone, Debug)]
pub enum Action {
    /// Runs a program in a sandbox.
    Run(Run),
    /// Adds files, or makes a folder.
    Copy(Box<Copy>),
    /// Adds an account, unless the image has it.
    AddAccount(NewAccount),
}

/// A program that a step runs.
#[derive(Clone, Debug, Default)]
pub struct Run {
    /// The program and its arguments.
    pub argv: Vec<String>,
    /// Its variables, which include the build arguments.
    pub env: Vec<(String, String)>,
    /// The default is root.
    pub user: Option<String>,
    /// The default is `/`.
    pub workdir: Option<String>,
    /// The package manager, if this step installs packages.
    pub manager: Option<Manager>,
    /// What it sees only while it runs.
    pub mounts: Vec<Mount>,
    /// Whether it has no network.
    pub is_offline: bool,
}
