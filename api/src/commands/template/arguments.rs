//! The command line of `spacelet template build`, and the recipe that it describes.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use spacelet_server::units;
use spacelet_vmm::{Language, Recipe};

use super::secret::Secret;
use crate::commands::sizes::SandboxSize;
use crate::failure::{Failure, Result};
use crate::network;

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
    #[arg(long, value_name = "K=V", value_parser = parse_assignment, requires = "recipe")]
    build_arg: Vec<(String, String)>,
    /// The stage of the Dockerfile to build [default: the last]
    #[arg(long, value_name = "STAGE", requires = "recipe")]
    target: Option<String>,
    /// Give RUN --mount=type=secret a file or a variable; may be repeated
    #[arg(long, value_name = "id=ID[,src=FILE|,env=NAME]", requires = "recipe")]
    secret: Vec<Secret>,
    /// Try this server before a registry, by default that of short names; may be repeated
    #[arg(
        long,
        value_name = "[REGISTRY=]HOST",
        env = "SPACELET_REGISTRY_MIRROR",
        value_delimiter = ','
    )]
    registry_mirror: Vec<String>,
    /// Let steps reach only the package indexes and what rules allow, not every public address
    #[arg(long)]
    only_allowed: bool,
    /// Run every step anew
    #[arg(long)]
    no_cache: bool,
    /// Carry out one job of a build, which is read from standard input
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
    #[arg(long, value_name = "K=V", value_parser = parse_assignment)]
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
    #[arg(long, value_name = "SOURCE:TARGET", value_parser = parse_copy)]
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
    #[arg(long, value_name = "URL", help_heading = LIMITS_HEADING)]
    pip_index: Option<String>,
    /// npm's registry [default: the one that npm uses here]
    #[arg(long, value_name = "URL", help_heading = LIMITS_HEADING)]
    npm_registry: Option<String>,
    /// Memory for steps [default: 2G]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = LIMITS_HEADING)]
    step_memory: Option<u64>,
    /// How much steps may write [default: 16G]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = LIMITS_HEADING)]
    step_disk: Option<u64>,
    /// The time for each step [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = units::duration, help_heading = LIMITS_HEADING)]
    step_timeout: Option<Duration>,
}

const LIMITS_HEADING: &str = "What steps have";

fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    owned_pair(text.split_once('=')).ok_or("give a name and a value, such as DEBUG=1")
}

fn parse_copy(text: &str) -> Result<(String, String), &'static str> {
    owned_pair(text.rsplit_once(':')).ok_or("give a source and a target, such as app:/opt/app")
}

fn owned_pair(parts: Option<(&str, &str)>) -> Option<(String, String)> {
    let (first, second) = parts?;
    (!first.is_empty()).then(|| (first.into(), second.into()))
}

impl Arguments {
    pub fn recipe(&self) -> Result<Recipe> {
        if !self.network.publish.is_empty() {
            return Err(Failure::usage(
                "a build publishes no port; leave out --publish",
            ));
        }
        let build_args = Vec::from_iter(
            self.build_arg
                .iter()
                .map(|(name, value)| (name.as_str(), value.as_str())),
        );
        let mut recipe = match &self.recipe {
            Some(path) => Recipe::load(path, &build_args)?,
            None => Recipe::new(""),
        };
        if let Some(stage) = &self.target {
            recipe = recipe.target(stage)?;
        }
        if let Some(source) = &self.from {
            recipe = recipe.source(source);
        }
        for secret in &self.secret {
            recipe = recipe.secret(&secret.id, secret.read()?)?;
        }
        for mirror in self
            .registry_mirror
            .iter()
            .filter(|text| !text.trim().is_empty())
        {
            recipe = recipe.mirror(mirror.parse().map_err(spacelet_vmm::Error::from)?);
        }
        recipe = recipe.public_network(!self.only_allowed);
        if let Some(folder) = &self.context {
            recipe = recipe.context(folder);
        }
        Ok(self.steps.add_to(recipe.cached(!self.no_cache))?)
    }
}

impl Steps {
    fn add_to(&self, mut recipe: Recipe) -> spacelet_vmm::Result<Recipe> {
        for (name, value) in &self.env {
            recipe = recipe.env(name, value)?;
        }
        if let Some(folder) = &self.workdir {
            recipe = recipe.workdir(folder)?;
        }
        if !self.apt.is_empty() {
            recipe = recipe.apt(&self.apt)?;
        }
        if !self.pip.is_empty() {
            recipe = recipe.pip(&self.pip)?;
        }
        if !self.npm.is_empty() {
            recipe = recipe.npm(&self.npm)?;
        }
        for (source, target) in &self.copy {
            recipe = recipe.copy(source, target)?;
        }
        for command in &self.run {
            recipe = recipe.run(command)?;
        }
        if let Some(user) = &self.user {
            recipe = recipe.user(user)?;
        }
        for module in &self.import {
            recipe = recipe.preload(Language::Python, module)?;
        }
        for module in &self.require {
            recipe = recipe.preload(Language::JavaScript, module)?;
        }
        if let Some(command) = &self.service {
            recipe = recipe.service(command, self.service_port);
        }
        if let Some(url) = &self.pip_index {
            recipe = recipe.pip_index(url);
        }
        if let Some(url) = &self.npm_registry {
            recipe = recipe.npm_registry(url);
        }
        if let Some(bytes) = self.step_memory {
            recipe = recipe.step_memory(bytes);
        }
        if let Some(bytes) = self.step_disk {
            recipe = recipe.step_disk(bytes);
        }
        if let Some(timeout) = self.step_timeout {
            recipe = recipe.step_timeout(timeout);
        }
        Ok(recipe)
    }
}
