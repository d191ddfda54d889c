//! The templates that the config names and those that were built, each opened when it is first needed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use spacelet_vmm::{Error, Jail, Language, Template, TemplateBuilder, internal};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::config::{Config, DEFAULT_TEMPLATE, TemplateConfig};
use super::{Code, Result, detached, lock};

/// The warning for a jail that has no cgroup.
pub const NO_CGROUP: &str = "no cgroup is delegated, so the host doesn't limit a worker's share of CPU, \
    memory or threads; set Delegate=yes in the systemd unit, or name one in SPACELET_CGROUP";

/// The size of a sandbox. Memory and disk are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub cpus: u8,
    pub memory: u64,
    pub disk: u64,
}

pub struct Offer {
    pub name: String,
    pub settings: TemplateConfig,
    jail: Jail,
    /// Of the user's template that it comes from.
    revision: Option<String>,
    opened: OnceCell<Template>,
}

pub struct Templates {
    pub built: spacelet_vmm::Templates,
    configured: BTreeMap<String, TemplateConfig>,
    offers_built: bool,
    allows_builds: bool,
    jail: Jail,
    offers: Mutex<BTreeMap<String, Arc<Offer>>>,
}

impl Templates {
    pub fn new(config: &Config, jail: &Jail) -> Result<Self> {
        Ok(Self {
            built: spacelet_vmm::Templates::open()?,
            configured: config.templates.clone(),
            offers_built: config.offer_built.unwrap_or(true),
            allows_builds: config.allow_builds,
            jail: jail.clone(),
            offers: Mutex::default(),
        })
    }

    /// For any key; [`Server::template`](super::Server::template) checks that one may use it.
    ///
    /// As it is now: a rebuild, by any process, makes it a new offer.
    pub fn get(&self, name: &str) -> Option<Arc<Offer>> {
        let from = self.configured.get(name).and_then(|it| it.from.as_deref());
        let revision = internal::revision(&self.built, from.unwrap_or(name));
        let mut offers = lock(&self.offers);
        if let Some(known) = offers.get(name).filter(|it| it.revision == revision) {
            return Some(known.clone());
        }
        let _outdated = offers.remove(name);
        let is_offered =
            self.offers_built && revision.is_some() || self.configured.contains_key(name);
        let offer = is_offered.then(|| Arc::new(self.offer(name, revision)))?;
        offers.insert(name.into(), offer.clone());
        Some(offer)
    }

    /// Has the settings that `name` has or would have.
    pub fn offer(&self, name: &str, revision: Option<String>) -> Offer {
        Offer {
            name: name.into(),
            settings: self.configured.get(name).cloned().unwrap_or_default(),
            jail: self.jail.clone(),
            revision,
            opened: OnceCell::new(),
        }
    }

    /// Where clients build and remove templates, one that is absent must not stop the server.
    pub fn configured(&self) -> Vec<Arc<Offer>> {
        let exists = |it: &Offer| it.is_built() || internal::root_recipe(it.origin()).is_some();
        let offers = self.configured.keys().filter_map(|name| self.get(name));
        offers
            .filter(|it| !self.allows_builds || exists(it))
            .collect()
    }

    pub fn all(&self) -> Result<Vec<Arc<Offer>>> {
        let built = self.built.list()?.into_iter().map(|it| it.name);
        let others = built.filter(|name| !self.configured.contains_key(name));
        let mut all = self.configured();
        all.extend(others.filter_map(|name| self.get(&name)));
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }
}

impl Offer {
    pub fn is_built(&self) -> bool {
        self.revision.is_some()
    }

    pub fn opens_at_start(&self) -> bool {
        self.name == DEFAULT_TEMPLATE || self.settings.pool > 0
    }

    /// The template whose system it has.
    pub fn origin(&self) -> &str {
        self.settings.from.as_ref().unwrap_or(&self.name)
    }

    pub fn shape(&self) -> Shape {
        Shape {
            cpus: self.settings.cpus,
            memory: self.settings.memory.0,
            disk: self.settings.disk.0,
        }
    }

    pub fn builder(&self) -> TemplateBuilder {
        let Shape { cpus, memory, disk } = self.shape();
        Template::builder(self.origin())
            .cpus(cpus)
            .memory(memory)
            .disk(disk)
            .jail(self.jail.clone())
            .pool(Language::Python, self.settings.pool)
    }

    /// The first call may build for minutes, and goes on if its caller leaves.
    pub async fn open(self: &Arc<Self>) -> Result<Template> {
        if let Some(template) = self.opened.get() {
            return Ok(template.clone());
        }
        let offer = self.clone();
        detached(async move {
            offer
                .opened
                .get_or_try_init(|| offer.start())
                .await
                .cloned()
        })
        .await
    }

    async fn start(&self) -> Result<Template> {
        tracing::info!(template = self.name, "opening a template");
        if self.jail.cgroup.is_none() {
            tracing::warn!("{NO_CGROUP}");
        }
        let name = self.name.clone();
        let builder = self.builder().on_progress(move |progress| {
            if let Some(problem) = internal::training_failure(&progress) {
                tracing::warn!(template = name, "{problem}");
            }
        });
        let template = match spawn_blocking(move || builder.open()).await? {
            // Its message would name all the templates of this machine.
            Err(Error::UnknownTemplate { .. }) => {
                let detail = format!("the template {:?} has not been built", self.name);
                return Err(Code::NotFound.because(detail));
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
