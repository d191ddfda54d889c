//! The templates that the config names and those that were built. It keeps those in use open.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use spacelet_vmm::{CacheBudget, CpuBaseline, Jail};

use super::offered::{MaxSize, OfferSettings, OfferedTemplate};
use crate::Result;
use crate::config::{Config, DEFAULT_TEMPLATE, TemplateConfig};
use crate::core::records::VmSize;
use crate::sync::lock;

/// Whether `name` is one of the templates that come with Spacelet.
pub fn is_built_in(name: &str) -> bool {
    spacelet_vmm::built_in_recipe(name).is_some()
}

pub struct Catalog {
    pub built: spacelet_vmm::Templates,
    configured: BTreeMap<String, TemplateConfig>,
    offers_built: bool,
    pub allows_builds: bool,
    jail: Jail,
    cpu_baseline: Option<CpuBaseline>,
    in_use: Mutex<HashMap<(TemplateId, VmSize), Arc<OfferedTemplate>>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum TemplateId {
    /// By the name under which it is offered.
    Machine(String),
    /// By the id of its build.
    Owned(String),
}

impl TemplateId {
    fn of(template: &OfferedTemplate) -> Self {
        if template.is_owned() {
            Self::Owned(template.source().into())
        } else {
            Self::Machine(template.name.clone())
        }
    }
}

impl Catalog {
    pub fn new(config: &Config, jail: &Jail) -> Result<Self> {
        Ok(Self {
            built: spacelet_vmm::Templates::open()?,
            configured: config.templates.clone(),
            offers_built: config.offer_built.unwrap_or(true),
            allows_builds: config.allow_builds,
            jail: jail.clone(),
            cpu_baseline: config.cpu_baseline,
            in_use: Mutex::default(),
        })
    }

    pub fn is_configured(&self, name: &str) -> bool {
        self.configured.contains_key(name)
    }

    /// The current revision of one of this machine's templates: a rebuild, by any process, replaces
    /// the cached value.
    ///
    /// This doesn't check that a key may use the template.
    pub fn get(&self, name: &str) -> Option<Arc<OfferedTemplate>> {
        let template = self.unopened(name);
        if self.offers_built && template.is_built() || self.is_configured(name) {
            return Some(self.cached(template));
        }
        self.close(&TemplateId::Machine(name.into()));
        None
    }

    /// A template with the config's settings for `name`, or else the defaults. It is not cached.
    pub(super) fn unopened(&self, name: &str) -> OfferedTemplate {
        let config = self.configured.get(name).cloned().unwrap_or_default();
        let source = config.from.unwrap_or_else(|| name.into());
        let settings = OfferSettings {
            store: self.built.clone(),
            revision: self.built.revision(&source),
            source,
            is_owned: false,
            claim: None,
            size: VmSize {
                cpus: config.cpus,
                memory: config.memory.0,
                disk: config.disk.0,
            },
            max_size: MaxSize::default(),
            pool: config.pool,
            opens_at_start: name == DEFAULT_TEMPLATE || config.pool > 0,
            cpu_baseline: self.cpu_baseline,
            jail: self.jail.clone(),
        };
        OfferedTemplate::new(name.into(), settings)
    }

    /// The result of the build `build_id`, which is kept in `store`. It is not cached.
    pub(super) fn owned(
        &self,
        store: &spacelet_vmm::Templates,
        name: &str,
        build_id: &str,
        size: VmSize,
        max_size: MaxSize,
    ) -> OfferedTemplate {
        let settings = OfferSettings {
            store: store.clone(),
            source: build_id.into(),
            revision: Some(build_id.into()),
            is_owned: true,
            claim: None,
            size,
            max_size,
            pool: 0,
            opens_at_start: false,
            cpu_baseline: self.cpu_baseline,
            jail: self.jail.clone(),
        };
        OfferedTemplate::new(name.into(), settings)
    }

    /// The same template in another size.
    pub fn resized(
        &self,
        template: Arc<OfferedTemplate>,
        size: VmSize,
    ) -> Result<Arc<OfferedTemplate>> {
        if size == template.size() {
            return Ok(template);
        }
        template.max_size().check(size)?;
        let settings = OfferSettings {
            size,
            pool: 0,
            opens_at_start: false,
            ..template.settings.clone()
        };
        let resized = OfferedTemplate::new(template.name.clone(), settings);
        resized.builder().check_sizes()?;
        Ok(self.cached(resized))
    }

    /// The equal of `template` that is in use already, or else `template` itself.
    pub(super) fn cached(&self, template: OfferedTemplate) -> Arc<OfferedTemplate> {
        let key = (TemplateId::of(&template), template.size());
        let known = lock(&self.in_use).get(&key).cloned();
        match known {
            Some(known) if known.settings.revision == template.settings.revision => return known,
            Some(_) => self.close(&key.0),
            None => {}
        }
        lock(&self.in_use)
            .entry(key)
            .or_insert_with(|| template.into())
            .clone()
    }

    pub(super) fn close_owned(&self, build_id: &str) {
        self.close(&TemplateId::Owned(build_id.into()));
    }

    /// Sandboxes that run keep what they need of it.
    fn close(&self, id: &TemplateId) {
        let _closed = Vec::from_iter(lock(&self.in_use).extract_if(|(other, _), _| other == id));
    }

    /// Closes the templates that are unused for `max_idle`, then the least recently used beyond `max_open`.
    pub(super) fn close_unused(&self, max_idle: Duration, max_open: usize) {
        let mut in_use = lock(&self.in_use);
        let can_close = |template: &Arc<OfferedTemplate>| {
            !template.opens_at_start() && Arc::strong_count(template) == 1
        };
        let open = in_use
            .values()
            .filter(|template| template.is_open() && can_close(template));
        let mut times = Vec::from_iter(open.map(|template| template.last_used()));
        times.sort_by(|one, other| other.cmp(one));
        let is_unused = |template: &OfferedTemplate| {
            let last_used = template.last_used();
            last_used.elapsed() > max_idle
                || times
                    .get(max_open)
                    .is_some_and(|&cutoff| last_used <= cutoff)
        };
        let _closed = Vec::from_iter(
            in_use.extract_if(|_, template| can_close(template) && is_unused(template)),
        );
        drop(in_use);
    }

    /// Deletes from the cache what is over `budget`, apart from the snapshots of open templates.
    pub(super) fn trim(&self, budget: CacheBudget) -> Result<()> {
        let in_use = Vec::from_iter(
            lock(&self.in_use)
                .values()
                .filter_map(|template| template.snapshot_folder()),
        );
        Ok(self.built.trim(budget, &in_use)?)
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
        lock(&self.in_use)
            .values()
            .map(|template| template.ready_count())
            .sum()
    }

    /// The names of the open templates in their sets.
    pub fn open_sources(&self) -> Vec<String> {
        let in_use = lock(&self.in_use);
        let open = in_use.values().filter(|template| template.is_open());
        open.map(|template| template.source().into()).collect()
    }

    pub fn open_count(&self) -> usize {
        lock(&self.in_use)
            .values()
            .filter(|template| template.is_open())
            .count()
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
