//! What a template is built from, and how.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use spacelet_error::{Error, Result};
use spacelet_image::recipe::{self, Instruction, Service};
use spacelet_image::source::Options;
use spacelet_proxy::{Network, Policy};

use crate::Language;
use crate::template::MachineSize;

/// An image and the steps that change it, for
/// [`TemplateBuilder::build`](crate::TemplateBuilder::build).
///
/// Steps run in the order in which they are added, each in a sandbox.
#[derive(Clone)]
#[must_use]
pub struct Recipe {
    pub(super) content: recipe::Recipe,
    /// The folder from which files are copied.
    pub(super) context: PathBuf,
    /// Where a relative path in `content.from` starts.
    pub(super) source_folder: PathBuf,
    pub(super) import: Options,
    pub(super) policy: Policy,
    pub(super) network: Option<Arc<dyn Network>>,
    pub(super) size: MachineSize,
    pub(super) step_timeout: Duration,
    pub(super) uses_cache: bool,
    /// Whether a source that is a path must lie in the context.
    pub(super) is_confined: bool,
}

impl Recipe {
    /// Starts from `source`: another template, a registry's image, or the path of an OCI layout,
    /// a `docker save` archive or a root tarball. Files are copied from the current folder.
    pub fn new(source: impl Into<String>) -> Self {
        Self::with_content(recipe::Recipe::default(), Path::new(".")).source(source)
    }

    /// Reads a `.toml` recipe, or else a Dockerfile with these values for its `ARG`s. Files are
    /// copied from its folder.
    pub fn load(path: impl AsRef<Path>, args: &[(&str, &str)]) -> Result<Self> {
        let path = path.as_ref();
        let args = BTreeMap::from_iter(
            args.iter()
                .map(|&(name, value)| (name.into(), value.into())),
        );
        let folder = path
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty());
        Ok(Self::with_content(
            recipe::Recipe::load(path, &args)?,
            folder.unwrap_or(Path::new(".")),
        ))
    }

    fn with_content(content: recipe::Recipe, folder: &Path) -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            content,
            context: folder.into(),
            source_folder: folder.into(),
            import: Options::default(),
            policy: Policy::default(),
            network: None,
            size: MachineSize {
                cpus: cpus.min(8) as u8,
                memory: 2 << 30,
                disk: 16 << 30,
            },
            step_timeout: Duration::from_secs(3600),
            uses_cache: true,
            is_confined: false,
        }
    }

    /// Replaces the source, which is as for [`new`](Self::new).
    pub fn source(mut self, source: impl Into<String>) -> Self {
        self.content.from = Some(source.into());
        self.source_folder = ".".into();
        self
    }

    /// Sets the folder from which files are copied. Nothing outside it is read.
    pub fn context(mut self, folder: impl Into<PathBuf>) -> Self {
        self.context = folder.into();
        self
    }

    /// Installs Debian packages.
    pub fn apt(self, packages: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        self.add_instruction(Instruction::apt(strings(packages)))
    }

    /// Installs Python packages, for every account.
    pub fn pip(self, packages: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        self.add_instruction(Instruction::pip(strings(packages)))
    }

    /// Installs Node packages, where programs in any folder find them.
    pub fn npm(self, packages: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        self.add_instruction(Instruction::npm(strings(packages)))
    }

    /// Runs `script` with `/bin/sh`.
    pub fn run(self, script: impl Into<String>) -> Result<Self> {
        self.add_instruction(Instruction::run(script.into()))
    }

    /// Copies a file, or what a folder holds, from the [context](Self::context).
    pub fn copy(self, source: impl Into<String>, target: impl Into<String>) -> Result<Self> {
        self.add_instruction(Instruction::copy(source.into(), target.into()))
    }

    /// Sets a variable, for later steps and for sandboxes.
    pub fn env(self, name: impl Into<String>, value: impl Into<String>) -> Result<Self> {
        self.add_instruction(Instruction::env(name.into(), value.into()))
    }

    /// Sets the account of sandboxes: `USER[:GROUP]`, each a name or a number.
    pub fn user(self, account: impl Into<String>) -> Result<Self> {
        self.add_instruction(Instruction::user(account.into()))
    }

    /// Sets the working folder, for later steps and for sandboxes.
    pub fn workdir(self, folder: impl Into<String>) -> Result<Self> {
        self.add_instruction(Instruction::workdir(folder.into()))
    }

    /// Has the warm Python or Node import `module` ahead of the snapshot.
    pub fn preload(mut self, language: Language, module: impl Into<String>) -> Result<Self> {
        let module = module.into();
        let invalid = |problem| Error::invalid(format!("the module {module:?}"), problem);
        let imports = match language {
            _ if module.is_empty()
                || module.contains(|c: char| c.is_whitespace() || c.is_control()) =>
            {
                return Err(invalid("must be one name"));
            }
            Language::Python => &mut self.content.python_imports,
            Language::JavaScript => &mut self.content.node_imports,
            Language::Bash => return Err(invalid("can't be preloaded by bash")),
        };
        imports.push(module);
        Ok(self)
    }

    /// Starts the shell command `command` ahead of the snapshot, which is taken once `port`
    /// accepts a connection, or without one after a second.
    pub fn service(mut self, command: impl Into<String>, port: Option<u16>) -> Self {
        self.content.service = Some(Service {
            command: command.into(),
            port,
            ready: None,
        });
        self
    }

    /// Sets the index of pip's steps, in place of the one in this user's configuration.
    pub fn pip_index(mut self, url: impl Into<String>) -> Self {
        self.content.indexes.pip = vec![url.into()];
        self
    }

    /// Sets the registry of npm's steps, in place of the one in this user's configuration.
    pub fn npm_registry(mut self, url: impl Into<String>) -> Self {
        self.content.indexes.npm = Some(url.into());
        self
    }

    /// Sets where steps may connect, besides the package hosts and what a recipe's file allows.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = policy;
        self
    }

    /// Replaces the system's resolver and dialer, for steps and for registries.
    pub fn network(mut self, network: Arc<dyn Network>) -> Self {
        self.network = Some(network);
        self
    }

    /// Logs in to the source's registry with these, rather than with Docker's credentials file.
    pub fn credentials(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.import.credentials = Some((user.into(), password.into()));
        self
    }

    /// Sets the memory that steps have, 2 GiB by default.
    pub fn step_memory(mut self, bytes: u64) -> Self {
        self.size.memory = bytes;
        self
    }

    /// Sets how much steps may write, 16 GiB by default.
    pub fn step_disk(mut self, bytes: u64) -> Self {
        self.size.disk = bytes;
        self
    }

    /// Sets the time that each step has, an hour by default.
    pub fn step_timeout(mut self, timeout: Duration) -> Self {
        self.step_timeout = timeout;
        self
    }

    /// Sets whether a step that has not changed is taken from the cache, as it is by default.
    pub fn cached(mut self, enabled: bool) -> Self {
        self.uses_cache = enabled;
        self
    }

    /// Refuses a source that is a path leading out of the [context](Self::context). Use it for a
    /// recipe that someone else wrote.
    pub fn confined(mut self) -> Self {
        self.is_confined = true;
        self
    }

    fn add_instruction(mut self, next: Result<Instruction, spacelet_image::Error>) -> Result<Self> {
        self.content.instructions.push(next?);
        Ok(self)
    }
}

fn strings(items: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}

/// Leaves out the fields that may hold a password.
impl fmt::Debug for Recipe {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Recipe")
            .field("source", &self.content.from)
            .finish_non_exhaustive()
    }
}
