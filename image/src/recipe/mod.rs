//! Recipes for templates: TOML or a Dockerfile in, steps out. Nothing here runs a step.

mod copy;
mod dockerfile;
mod instruction;
mod packages;
mod plan;
mod sources;
mod text;
mod toml;
mod variables;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::copy::{Copy, Lookup};
pub use self::instruction::Instruction;
pub use self::packages::Manager;
pub use self::sources::{HostConfig, PackageSources};
use crate::Error;

/// What to add to an image, and what to start in it before the snapshot.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    /// The image or template to start from.
    pub from: Option<String>,
    /// The changes, in order.
    pub instructions: Vec<Instruction>,
    /// Proxy rules, for the build only.
    pub allow: Vec<String>,
    /// Where packages come from.
    pub indexes: Indexes,
    /// Python modules to import before the snapshot.
    pub python_imports: Vec<String>,
    /// Node modules to load before the snapshot.
    pub node_imports: Vec<String>,
    /// What to start before the snapshot.
    pub service: Option<Service>,
    /// What the user should hear about parts that have no effect.
    pub notes: Vec<String>,
}

/// The URLs of package indexes that a recipe names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Indexes {
    /// Mirrors that the image's apt may reach. Its sources are not changed.
    pub apt: Vec<String>,
    /// pip's index, then its extra ones.
    pub pip: Vec<String>,
    /// npm's registry.
    pub npm: Option<String>,
}

/// A program that is already running in every sandbox of a template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Service {
    /// The shell command that runs it.
    pub command: String,
    /// It is ready once it listens here.
    pub port: Option<u16>,
    /// It is ready once this shell command succeeds.
    pub ready: Option<String>,
}

/// The surroundings in which an image's programs run.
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

/// What a step does.
#[derive(Clone, Debug)]
pub enum Action {
    /// Runs a program in a sandbox.
    Run {
        /// The program and its arguments.
        argv: Vec<String>,
        /// With build arguments among the variables. No user means root, and no folder `/`.
        settings: Settings,
        /// Whose packages it installs, if it is a package step.
        manager: Option<Manager>,
    },
    /// Adds files from the host, or makes the working folder.
    Copy(Copy),
}

impl Recipe {
    /// Reads a TOML recipe. Errors name it `file_name`.
    pub fn from_toml(bytes: &[u8], file_name: &str) -> Result<Self, Error> {
        toml::parse(&text::decode(bytes, file_name)?, file_name)
    }

    /// Reads a Dockerfile of one stage. Errors name it `file_name`.
    pub fn from_dockerfile(
        bytes: &[u8],
        file_name: &str,
        build_args: &BTreeMap<String, String>,
    ) -> Result<Self, Error> {
        dockerfile::parse(&text::decode(bytes, file_name)?, file_name, build_args)
    }

    /// Reads a file of at most 1 MiB: TOML if its name ends in `.toml`, else a Dockerfile.
    pub fn load(path: &Path, build_args: &BTreeMap<String, String>) -> Result<Self, Error> {
        let (bytes, name) = (text::read(path)?, path.to_string_lossy());
        if !name.to_ascii_lowercase().ends_with(".toml") {
            return Self::from_dockerfile(&bytes, &name, build_args);
        }
        let mut recipe = Self::from_toml(&bytes, &name)?;
        let unused =
            |name| format!("the build argument {name} is unused; only Dockerfiles take them");
        recipe.notes.extend(build_args.keys().map(unused));
        Ok(recipe)
    }

    /// Expands variables against the base image's settings, and gives each step its surroundings.
    /// Returns the final settings too.
    pub fn plan(&self, base: &Settings) -> Result<(Vec<Step>, Settings), Error> {
        let python = (self.python_imports.iter()).map(|name| packages::check_python_module(name));
        let node = (self.node_imports.iter()).map(|name| packages::check_node_module(name));
        (python.chain(node).collect::<Result<(), _>>())
            .map_err(|problem| fault("preload", problem))?;
        plan::plan(&self.instructions, base)
    }
}

/// Where in a recipe something stands.
#[derive(Clone, Debug)]
struct Place {
    /// The file's name, or the kind of an instruction that comes from no file.
    name: String,
    line: Option<usize>,
}

impl Place {
    fn line(file_name: &str, line: usize) -> Self {
        Self {
            name: file_name.to_owned(),
            line: Some(line),
        }
    }

    fn fault(&self, problem: impl AsRef<str>) -> Error {
        match self.line {
            Some(line) => fault(&format!("{}, line {line}", self.name), problem),
            None => fault(&self.name, problem),
        }
    }
}

fn fault(place: &str, problem: impl AsRef<str>) -> Error {
    Error::Recipe {
        place: text::one_line(place, 300),
        problem: text::one_line(problem.as_ref(), 500),
    }
}
