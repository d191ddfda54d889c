//! Recipes for templates: TOML or a Dockerfile in, steps out. Nothing here runs a step.

mod contents;
mod copy;
mod dialect;
mod dockerfile;
mod instruction;
mod location;
mod packages;
mod plan;
mod shell;
mod sources;
mod step;
mod text;
mod toml;
mod variables;

use std::collections::BTreeMap;
use std::path::Path;

pub use self::contents::{Indexes, Recipe, Service};
pub use self::copy::{Copy, Lookup};
pub use self::instruction::Instruction;
use self::location::recipe_error;
pub use self::packages::Manager;
pub use self::sources::{HostConfig, PackageSources};
pub use self::step::{Action, Settings, Step};
use crate::error::Error;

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
        let bytes = text::read(path)?;
        let name = path.to_string_lossy();
        if !name.to_ascii_lowercase().ends_with(".toml") {
            return Self::from_dockerfile(&bytes, &name, build_args);
        }
        let mut recipe = Self::from_toml(&bytes, &name)?;
        let unused =
            |name| format!("the build argument {name} is unused; only Dockerfiles take them");
        recipe.notes.extend(build_args.keys().map(unused));
        Ok(recipe)
    }

    /// Expands variables against the base image's settings, and gives each step its own.
    /// Returns the final settings too.
    pub fn plan(&self, base: &Settings) -> Result<(Vec<Step>, Settings), Error> {
        let preload_error = |problem| recipe_error("preload", problem);
        for name in &self.python_imports {
            packages::check_python_module(name).map_err(preload_error)?;
        }
        for name in &self.node_imports {
            packages::check_node_module(name).map_err(preload_error)?;
        }
        plan::plan(&self.instructions, base)
    }
}
