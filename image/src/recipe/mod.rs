//! Recipes for templates: TOML or a Dockerfile in, steps out. Nothing here runs a step.

mod account;
mod contents;
mod copy;
mod dialect;
mod dockerfile;
mod dockerfile_parser;
mod instruction;
mod location;
mod mount;
mod packages;
mod pattern;
mod plan;
mod shell;
mod sources;
mod stage;
mod step;
mod text;
mod toml;
mod variables;

use std::collections::BTreeMap;
use std::path::Path;

pub use self::account::NewAccount;
pub use self::contents::{Indexes, Recipe, Service};
pub use self::copy::{BuildContext, Copy, Download, Files, Lookup};
pub use self::instruction::Instruction;
use self::location::recipe_error;
pub use self::mount::{Mount, MountKind, Permissions};
pub use self::packages::Manager;
pub use self::sources::{HostConfig, IndexLogin, PackageSources};
pub use self::stage::Stage;
pub use self::step::{Action, Run, Settings, Step};
use crate::error::Error;

impl Recipe {
    /// Reads a TOML recipe. Errors name it `file_name`.
    pub fn from_toml(bytes: &[u8], file_name: &str) -> Result<Self, Error> {
        toml::parse(&text::decode(bytes, file_name)?, file_name)
    }

    /// Reads a Dockerfile. Errors name it `file_name`.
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

    /// Makes the stage `name` the one that becomes the template, and drops the stages after it.
    pub fn select_target(&mut self, name: &str) -> Result<(), Error> {
        let mut stages = self.earlier_stages.clone();
        stages.push(self.stage.clone());
        let Some(index) = find_stage(&stages, name) else {
            let names = Vec::from_iter(stages.iter().filter_map(|stage| stage.name.as_deref()));
            let hint = if names.is_empty() {
                "a Dockerfile names one with FROM IMAGE AS NAME".into()
            } else {
                text::suggest(name, &names)
            };
            let problem = format!("no stage is named {name:?}; {hint}");
            return Err(recipe_error("the target", problem));
        };
        self.stage = stages.swap_remove(index);
        self.earlier_stages.truncate(index);
        Ok(())
    }

    /// The stage at `index`. The last one is [`stage`](Self::stage).
    pub fn stage_at(&self, index: usize) -> &Stage {
        self.earlier_stages.get(index).unwrap_or(&self.stage)
    }

    /// The index of the stage called `name`, among those before `index`.
    pub fn earlier_stage(&self, index: usize, name: &str) -> Option<usize> {
        find_stage(&self.earlier_stages[..index], name)
    }

    /// Checks the names of the modules to preload.
    pub fn check_imports(&self) -> Result<(), Error> {
        let preload_error = |problem| recipe_error("preload", problem);
        for name in &self.python_imports {
            packages::check_python_module(name).map_err(preload_error)?;
        }
        for name in &self.node_imports {
            packages::check_node_module(name).map_err(preload_error)?;
        }
        Ok(())
    }
}

fn find_stage(stages: &[Stage], name: &str) -> Option<usize> {
    let name = Some(name.to_ascii_lowercase());
    stages.iter().rposition(|stage| stage.name == name)
}
