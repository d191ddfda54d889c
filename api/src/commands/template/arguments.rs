//! The command line of `spacelet template build`, and the recipe that it describes.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use spacelet_vmm::{Language, Recipe};

use crate::commands::SandboxSize;
use crate::failure::{Failure, Result};
use crate::{network, units};

#[derive(Args)]
pub struct Arguments {
    /// What to call it. An older template of this name is replaced if the build succeeds
    pub name: String,
    /// A template, a registry's image, an OCI layout, a `docker save` archive or a root tarball
    #[arg(long, value_name = "SOURCE", required_unless_present = "recipe")]
    from: Option<String>,
    /// A .toml recipe or a Dockerfile, to which the flags add
    #[arg(short = 'f', long, value_name = "FILE")]
    recipe: Option<PathBuf>,
    /// The folder from which files are copied [default: the recipe's, or the current one]
    #[arg(long, value_name = "DIR")]
    context: Option<PathBuf>,
    /// Give a Dockerfile's ARG a value; may be repeated
    #[arg(long, value_name = "K=V", value_parser = assignment, requires = "recipe")]
    build_arg: Vec<(String, String)>,
    /// Run every step anew
    #[arg(long)]
    no_cache: bool,
    /// Where the process that has KVM finds its work: on standard input
    #[arg(long, hide = true)]
    pub job: bool,
    #[command(flatten)]
    steps: Steps,
    #[command(flatten)]
    pub network: network::Arguments,
    #[command(
        flatten,
        next_help_heading = "The size for which the snapshot is taken now"
    )]
    pub size: SandboxSize,
}

#[derive(Args)]
#[command(next_help_heading = "Steps, which run in this order; most may be repeated")]
struct Steps {
    /// Set a variable, for steps and for sandboxes
    #[arg(long, value_name = "K=V", value_parser = assignment)]
    env: Vec<(String, String)>,
    /// The working folder, for steps and for sandboxes
    #[arg(long, value_name = "DIR")]
    workdir: Option<String>,
    /// Install a Debian package
    #[arg(long, value_name = "PACKAGE")]
    apt: Vec<String>,
    /// Install a Python package
    #[arg(long, value_name = "PACKAGE")]
    pip: Vec<String>,
    /// Install a Node package
    #[arg(long, value_name = "PACKAGE")]
    npm: Vec<String>,
    /// Copy a file, or what a folder holds, from the context
    #[arg(long, value_name = "SOURCE:TARGET", value_parser = source_and_target)]
    copy: Vec<(String, String)>,
    /// Run a shell command, as root
    #[arg(long, value_name = "COMMAND")]
    run: Vec<String>,
    /// The account of sandboxes
    #[arg(long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Start this shell command ahead of the snapshot
    #[arg(long, value_name = "COMMAND")]
    service: Option<String>,
    /// Wait until the service listens here
    #[arg(long, value_name = "PORT", requires = "service", value_parser = clap::value_parser!(u16).range(1..))]
    service_port: Option<u16>,
    /// Have the warm Python import a module
    #[arg(long, value_name = "MODULE")]
    import: Vec<String>,
    /// Have the warm Node require a module
    #[arg(long, value_name = "MODULE")]
    require: Vec<String>,
    /// pip's index [default: the one that pip uses here]
    #[arg(long, value_name = "URL", help_heading = LIMITS)]
    pip_index: Option<String>,
    /// npm's registry [default: the one that npm uses here]
    #[arg(long, value_name = "URL", help_heading = LIMITS)]
    npm_registry: Option<String>,
    /// Memory for steps [default: 2G]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = LIMITS)]
    step_memory: Option<u64>,
    /// How much steps may write [default: 16G]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = LIMITS)]
    step_disk: Option<u64>,
    /// The time for each step [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = units::duration, help_heading = LIMITS)]
    step_timeout: Option<Duration>,
}

const LIMITS: &str = "What steps have";

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    pair(text.split_once('=')).ok_or("give a name and a value, such as DEBUG=1")
}

fn source_and_target(text: &str) -> Result<(String, String), &'static str> {
    pair(text.rsplit_once(':')).ok_or("give a source and a target, such as app:/opt/app")
}

fn pair(parts: Option<(&str, &str)>) -> Option<(String, String)> {
    parts
        .filter(|it| !it.0.is_empty())
        .map(|it| (it.0.into(), it.1.into()))
}

impl Arguments {
    pub fn recipe(&self) -> Result<Recipe> {
        if !self.network.publish.is_empty() {
            return Err(Failure::usage(
                "a build publishes no port; leave out --publish",
            ));
        }
        let args = Vec::from_iter(self.build_arg.iter().map(|it| (&*it.0, &*it.1)));
        let mut recipe = match &self.recipe {
            Some(path) => self
                .from
                .iter()
                .fold(Recipe::load(path, &args)?, Recipe::source),
            None => Recipe::new(self.from.clone().unwrap_or_default()),
        };
        recipe = self.context.iter().fold(recipe, Recipe::context);
        Ok(self.steps.add_to(recipe.cached(!self.no_cache))?)
    }
}

impl Steps {
    fn add_to(&self, mut recipe: Recipe) -> spacelet_vmm::Result<Recipe> {
        fn together(packages: &[String]) -> impl Iterator<Item = &[String]> {
            (!packages.is_empty()).then_some(packages).into_iter()
        }
        recipe = (self.env.iter()).try_fold(recipe, |it, (name, value)| it.env(name, value))?;
        recipe = self.workdir.iter().try_fold(recipe, Recipe::workdir)?;
        recipe = together(&self.apt).try_fold(recipe, Recipe::apt)?;
        recipe = together(&self.pip).try_fold(recipe, Recipe::pip)?;
        recipe = together(&self.npm).try_fold(recipe, Recipe::npm)?;
        recipe =
            (self.copy.iter()).try_fold(recipe, |it, (source, target)| it.copy(source, target))?;
        recipe = self.run.iter().try_fold(recipe, Recipe::run)?;
        recipe = self.user.iter().try_fold(recipe, Recipe::user)?;
        for (language, modules) in [
            (Language::Python, &self.import),
            (Language::JavaScript, &self.require),
        ] {
            recipe = modules
                .iter()
                .try_fold(recipe, |it, name| it.preload(language, name))?;
        }
        recipe = (self.service.iter())
            .fold(recipe, |it, command| it.service(command, self.service_port));
        recipe = self.pip_index.iter().fold(recipe, Recipe::pip_index);
        recipe = self.npm_registry.iter().fold(recipe, Recipe::npm_registry);
        recipe = self
            .step_memory
            .into_iter()
            .fold(recipe, Recipe::step_memory);
        recipe = self.step_disk.into_iter().fold(recipe, Recipe::step_disk);
        Ok(self
            .step_timeout
            .into_iter()
            .fold(recipe, Recipe::step_timeout))
    }
}
