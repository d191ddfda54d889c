//! One image of a recipe: its source, and the changes to it.

use super::dockerfile_parser::Parser;
use super::instruction::Instruction;
use super::location::Location;
use super::plan::plan;
use super::step::{Settings, Step};
use crate::error::Error;

/// A `FROM` and what follows it, or all the changes in a TOML recipe.
#[derive(Clone, Debug, Default)]
pub struct Stage {
    /// The image, the template or the earlier stage to start from.
    pub from: Option<String>,
    /// The changes, in order.
    pub instructions: Vec<Instruction>,
    /// What follows `AS`, in lower case.
    pub(super) name: Option<String>,
    /// Where `from` is written.
    pub(super) location: Option<Location>,
    /// Why the stage can't be built. That matters only if it is used.
    pub(super) problem: Option<String>,
    /// Reads the `ONBUILD` instructions of the source. Only a Dockerfile's stage has one.
    pub(super) parser: Option<Parser>,
}

impl Stage {
    /// Replaces the source with one that comes from no file.
    pub fn set_source(&mut self, source: String) {
        self.from = Some(source);
        self.location = None;
    }

    /// Fails if the stage is for another platform.
    pub fn check(&self) -> Result<(), Error> {
        match (&self.problem, &self.location) {
            (Some(problem), Some(location)) => Err(location.error(problem)),
            _ => Ok(()),
        }
    }

    /// Adds the line of the stage's `FROM` to an error about its source.
    pub fn locate(&self, error: Error) -> Error {
        match &self.location {
            Some(location) => location.locate(error),
            None => error,
        }
    }

    /// Expands variables against the source's settings, and gives each step its own. Returns the
    /// final settings too.
    pub fn plan(&self, base: &Settings) -> Result<(Vec<Step>, Settings), Error> {
        let triggers = match &self.parser {
            Some(parser) => parser.triggers(&base.commands.on_build)?,
            None => Vec::new(),
        };
        plan(triggers.iter().chain(&self.instructions), base)
    }
}
