//! The templates that the config names and those that were built, each opened when it is first needed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use spacelet_vmm::{Error, Jail, Language, Progress, Template, TemplateBuilder};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use crate::config::{Config, DEFAULT_TEMPLATE, TemplateConfig};
use crate::core::records::VmSize;
use crate::sync::{lock, run_detached};
use crate::{Code, Result};

/// The warning for a jail that has no cgroup.
pub const NO_CGROUP: &str = "no cgroup is delegated, so the host doesn't limit a worker's share of CPU, \
    memory or threads; set Delegate=yes in the systemd unit, or name one in SPACELET_CGROUP";

/// Whether `name` is one of the templates that come with Spacelet.
pub fn is_built_in(name: &str) -> bool {
    spacelet_vmm::built_in_recipe(name).is_some()
}

/// A template under the name by which clients ask for it, with the config's settings for it.
pub struct OfferedTemplate {
    pub name: String,
    settings: TemplateConfig,
    jail: Jail,
    /// Changes with each rebuild of the user's template. `None` if no user has built the source.
    revision: Option<String>,
    opened: OnceCell<Template>,
}

pub struct Catalog {
    pub built: spacelet_vmm::Templates,
    configured: BTreeMap<String, TemplateConfig>,
    offers_built: bool,
    pub allows_builds: bool,
    jail: Jail,
    offered_templates: Mutex<BTreeMap<String, Arc<OfferedTemplate>>>,
}

impl Catalog {
    pub fn new(config: &Config, jail: &Jail) -> Result<Self> {
        Ok(Self {
            built: spacelet_vmm::Templates::open()?,
            configured: config.templates.clone(),
            offers_built: config.offer_built.unwrap_or(true),
            allows_builds: config.allow_builds,
            jail: jail.clone(),
            offered_templates: Mutex::default(),
        })
    }

    pub fn is_configured(&self, name: &str) -> bool {
        self.configured.contains_key(name)
    }

    /// The current revision of a template: a rebuild, by any process, replaces the cached value.
    ///
    /// This doesn't check that a key may use the template.
    pub fn get(&self, name: &str) -> Option<Arc<OfferedTemplate>> {
        let from = self
            .configured
            .get(name)
            .and_then(|settings| settings.from.as_deref());
        let revision = self.built.revision(from.unwrap_or(name));
        let mut offered_templates = lock(&self.offered_templates);
        if let Some(known) = offered_templates
            .get(name)
            .filter(|known| known.revision == revision)
        {
            return Some(known.clone());
        }
        let _outdated = offered_templates.remove(name);
        if !(self.offers_built && revision.is_some() || self.is_configured(name)) {
            return None;
        }
        let offered = Arc::new(self.unopened(name, revision));
        offered_templates.insert(name.into(), offered.clone());
        Some(offered)
    }

    /// A template with the config's settings for `name`, or else the defaults. It is not cached.
    pub fn unopened(&self, name: &str, revision: Option<String>) -> OfferedTemplate {
        OfferedTemplate {
            name: name.into(),
            settings: self.configured.get(name).cloned().unwrap_or_default(),
            jail: self.jail.clone(),
            revision,
            opened: OnceCell::new(),
        }
    }

    /// The templates that the config names. If clients may build and remove templates, those that
    /// don't exist are left out, so that they can't stop the server from starting.
    pub fn configured(&self) -> Vec<Arc<OfferedTemplate>> {
        let exists =
            |template: &OfferedTemplate| template.is_built() || is_built_in(template.source());
        self.configured
            .keys()
            .filter_map(|name| self.get(name))
            .filter(|template| !self.allows_builds || exists(template))
            .collect()
    }

    /// Opens the templates that must be ready before the server is.
    pub async fn open_at_start(&self) -> Result<()> {
        for template in self.configured() {
            if template.opens_at_start() {
                template.open().await?;
            }
        }
        Ok(())
    }

    /// How many sandboxes are ready, over all templates.
    pub fn ready_count(&self) -> usize {
        let templates = lock(&self.offered_templates);
        let open = templates
            .values()
            .filter_map(|template| template.opened.get());
        open.map(Template::pooled_count).sum()
    }

    pub fn all(&self) -> Result<Vec<Arc<OfferedTemplate>>> {
        let built = self.built.list()?.into_iter().map(|info| info.name);
        let others = built.filter(|name| !self.configured.contains_key(name));
        let mut all = self.configured();
        all.extend(others.filter_map(|name| self.get(&name)));
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }
}

impl OfferedTemplate {
    pub fn is_built(&self) -> bool {
        self.revision.is_some()
    }

    pub fn opens_at_start(&self) -> bool {
        self.name == DEFAULT_TEMPLATE || self.settings.pool > 0
    }

    /// The name of the library's template that this one is opened from.
    pub fn source(&self) -> &str {
        self.settings.from.as_ref().unwrap_or(&self.name)
    }

    pub fn size(&self) -> VmSize {
        VmSize {
            cpus: self.settings.cpus,
            memory: self.settings.memory.0,
            disk: self.settings.disk.0,
        }
    }

    pub fn builder(&self) -> TemplateBuilder {
        let VmSize { cpus, memory, disk } = self.size();
        Template::builder(self.source())
            .cpus(cpus)
            .memory(memory)
            .disk(disk)
            .jail(self.jail.clone())
            .pool(Language::Python, self.settings.pool)
    }

    /// Has an open template keep `count` sandboxes ready, or as many as its `pool` if that is more.
    pub fn keep_ready(&self, language: Option<Language>, mut count: usize) -> Result<()> {
        if language == Some(Language::Python) {
            count = count.max(self.settings.pool);
        }
        if let Some(template) = self.opened.get() {
            template.resize_pool(language, count)?;
        }
        Ok(())
    }

    /// The first call may build for minutes, and continues even if its caller is dropped.
    pub async fn open(self: &Arc<Self>) -> Result<Template> {
        if let Some(template) = self.opened.get() {
            return Ok(template.clone());
        }
        let offered = self.clone();
        run_detached(async move {
            offered
                .opened
                .get_or_try_init(|| offered.open_uncached())
                .await
                .cloned()
        })
        .await
    }

    async fn open_uncached(&self) -> Result<Template> {
        tracing::info!(template = self.name, "opening a template");
        if self.jail.cgroup.is_none() {
            tracing::warn!("{NO_CGROUP}");
        }
        let name = self.name.clone();
        let builder = self.builder().on_progress(move |progress| {
            if let Progress::Warning { message } = progress {
                tracing::warn!(template = name, "{message}");
            }
        });
        let template = match spawn_blocking(move || builder.open()).await? {
            // The library's message would name all the templates of this machine.
            Err(Error::UnknownTemplate { .. }) => {
                return Err(Code::NotFound
                    .because(format!("the template {:?} has not been built", self.name)));
            }
            opened => opened?,
        };
        for gap in template.jail_gaps() {
            tracing::warn!(
                gap,
                "the jail goes without a layer; `spacelet doctor` has the cure"
            );
        }
        Ok(template)
    }
}
