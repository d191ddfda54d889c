//! What a template is built from, and how.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use spacelet_error::{Error, Result};
use spacelet_image::recipe::{
    self, BuildContext, HostConfig, Instruction, PackageSources, Service,
};
use spacelet_image::source::{Mirror, Options};
use spacelet_proxy::{Network, Policy, PolicyInputs};

use super::access::NetworkAccess;
use crate::template::MachineSize;
use crate::{Language, Templates};

/// Leaves room for several in one message to the guest.
const MAX_SECRET_BYTES: usize = 256 << 10;

type FindTemplate = dyn Fn(&str) -> Option<(Templates, String)> + Send + Sync;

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
    /// Where the relative path of a source starts.
    source_folder: PathBuf,
    pub(super) import: Options,
    policy: Policy,
    pub(super) has_ceiling: bool,
    is_public: bool,
    pub(super) ready: Option<String>,
    pub(super) secrets: BTreeMap<String, Vec<u8>>,
    pub(super) find_template: Option<Arc<FindTemplate>>,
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
        let folder = path
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty());
        Ok(Self::with_content(
            recipe::Recipe::load(path, &owned_map(args))?,
            folder.unwrap_or(Path::new(".")),
        ))
    }

    /// Reads the text of a Dockerfile, which errors call `name`. Files are copied from the current folder.
    pub fn from_dockerfile(text: &[u8], name: &str, args: &[(&str, &str)]) -> Result<Self> {
        let content = recipe::Recipe::from_dockerfile(text, name, &owned_map(args))?;
        Ok(Self::with_content(content, Path::new(".")))
    }

    /// As [`from_dockerfile`](Self::from_dockerfile), for a TOML recipe.
    pub fn from_toml(text: &[u8], name: &str) -> Result<Self> {
        Ok(Self::with_content(
            recipe::Recipe::from_toml(text, name)?,
            Path::new("."),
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
            has_ceiling: false,
            is_public: true,
            ready: None,
            secrets: BTreeMap::new(),
            find_template: None,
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
        self.content.stage.set_source(source.into());
        self.source_folder = ".".into();
        self
    }

    /// Makes the Dockerfile's stage `name` the template, in place of the last one.
    pub fn target(mut self, name: &str) -> Result<Self> {
        self.content.select_target(name)?;
        Ok(self)
    }

    /// Gives `value`, of at most 256 KiB, to the steps with `--mount=type=secret,id=ID`.
    pub fn secret(mut self, id: impl Into<String>, value: impl Into<Vec<u8>>) -> Result<Self> {
        let id = id.into();
        let value = value.into();
        if value.len() > MAX_SECRET_BYTES {
            return Err(Error::invalid(
                format!("the secret {id:?}"),
                "is past the limit of 256 KiB",
            ));
        }
        self.secrets.insert(id, value);
        Ok(self)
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

    /// Has the snapshot wait until the shell command `command` succeeds. It applies to the
    /// recipe's [`service`](Self::service), or else to the source's.
    pub fn ready_when(mut self, command: impl Into<String>) -> Self {
        self.ready = Some(command.into());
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

    /// Sets where steps may connect, besides public addresses, the indexes and what a recipe's file
    /// allows. Its deny rules win over all of those.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = policy;
        self.has_ceiling = false;
        self
    }

    /// In place of a [`policy`](Self::policy), sets the most that steps, downloads and pulls may reach.
    /// The recipe's own rules and indexes add nothing to it.
    pub fn ceiling(mut self, policy: Policy) -> Self {
        self.policy = policy;
        self.has_ceiling = true;
        self
    }

    /// Sets whether steps may reach any public address, as they may by default. If not, they reach only
    /// the indexes and what rules name.
    pub fn public_network(mut self, enabled: bool) -> Self {
        self.is_public = enabled;
        self
    }

    /// Adds a mirror, which is tried before its registry.
    pub fn mirror(mut self, mirror: Mirror) -> Self {
        self.import.mirrors.push(mirror);
        self
    }

    /// Replaces the system's resolver and dialer, for steps and for registries.
    pub fn network(mut self, network: Arc<dyn Network>) -> Self {
        self.network = Some(network);
        self
    }

    /// Logs in with these to the registry that the final stage descends from, and to no other.
    pub fn credentials(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.import.credentials = Some((user.into(), password.into()));
        self
    }

    /// Sets the number of vCPUs that steps have, by default as many as this machine has, up to 8.
    pub fn step_cpus(mut self, count: u8) -> Self {
        self.size.cpus = count;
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

    /// Refuses a source that is a path leading out of the [context](Self::context), and uses none of
    /// this user's logins and indexes. Use it for a recipe that someone else wrote.
    pub fn confined(mut self) -> Self {
        self.is_confined = true;
        self.import.ignores_docker_config = true;
        self
    }

    /// Shares downloads, steps and cache folders only with the builds that have the same `scope`.
    pub fn cache_scope(mut self, scope: impl Into<String>) -> Self {
        self.import.cache_scope = scope.into();
        self
    }

    /// Sets which users' templates a source may name. `find` gives the set that has one, and its name there.
    pub fn find_templates(
        mut self,
        find: impl Fn(&str) -> Option<(Templates, String)> + Send + Sync + 'static,
    ) -> Self {
        self.find_template = Some(Arc::new(find));
        self
    }

    /// Has the build fail soon after `flag` is set. A snapshot that is being taken is finished first.
    pub fn cancel_when(mut self, flag: Arc<AtomicBool>) -> Self {
        self.import.is_cancelled = flag;
        self
    }

    /// Adds what one of [`Instruction`]'s constructors has returned.
    pub fn add_instruction(
        mut self,
        next: Result<Instruction, spacelet_image::Error>,
    ) -> Result<Self> {
        self.content.stage.instructions.push(next?);
        Ok(self)
    }

    pub(super) fn check_not_cancelled(&self) -> Result<()> {
        if self.import.is_cancelled.load(Relaxed) {
            return Err(Error::invalid("the build", "was cancelled"));
        }
        Ok(())
    }

    /// The image or the template that the final stage descends from.
    pub fn first_source(&self) -> &str {
        let mut index = self.content.earlier_stages.len();
        loop {
            let from = self
                .content
                .stage_at(index)
                .from
                .as_deref()
                .unwrap_or_default();
            match self.content.earlier_stage(index, from) {
                Some(earlier) => index = earlier,
                None => return from,
            }
        }
    }

    pub(super) fn source_folder(&self) -> &Path {
        if self.is_confined {
            &self.context
        } else {
            &self.source_folder
        }
    }

    pub(super) fn build_context(&self) -> BuildContext {
        BuildContext {
            path: self.context.clone(),
            is_temporary: self.is_confined,
        }
    }

    /// The policy or the ceiling, with this machine's HTTP proxy unless its network is replaced.
    pub(super) fn given_policy(&self) -> Policy {
        let mut policy = self.policy.clone();
        if self.network.is_none() {
            policy.use_host_proxy(&mut PolicyInputs::default());
        }
        policy
    }

    pub(super) fn access(&self) -> Result<NetworkAccess> {
        let host = if self.is_confined {
            HostConfig::only_certificates()
        } else {
            HostConfig::gather()
        };
        let look_up = |name: &str| {
            if self.has_ceiling {
                Vec::new()
            } else {
                PackageSources::look_up(name)
            }
        };
        let access = NetworkAccess {
            rules: self.content.allow.clone(),
            sources: PackageSources::new(&self.content.indexes, &host, &look_up)?,
            is_public: self.is_public,
            has_ceiling: self.has_ceiling,
        };
        // Reports a wrong rule before any step runs.
        access.for_steps(Policy::default())?;
        Ok(access)
    }
}

fn owned_map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs
        .iter()
        .map(|&(name, value)| (name.into(), value.into()))
        .collect()
}

fn strings(items: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}

/// Leaves out the fields that may hold a password.
impl fmt::Debug for Recipe {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Recipe")
            .field("source", &self.content.stage.from)
            .finish_non_exhaustive()
    }
}
