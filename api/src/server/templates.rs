//! The templates that the config names, each opened when it is first needed.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use spacelet_vmm::{Jail, Language, Template, TemplateBuilder};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::config::{Config, TemplateConfig};
use super::{Result, detached};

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
    opened: OnceCell<Template>,
}

pub type Templates = BTreeMap<String, Arc<Offer>>;

pub fn offered(config: &Config, jail: &Jail) -> Templates {
    let offer = |(name, settings): (&String, &TemplateConfig)| {
        let offer = Offer {
            name: name.clone(),
            settings: settings.clone(),
            jail: jail.clone(),
            opened: OnceCell::new(),
        };
        (name.clone(), Arc::new(offer))
    };
    config.templates.iter().map(offer).collect()
}

impl Offer {
    pub fn shape(&self) -> Shape {
        Shape {
            cpus: self.settings.cpus,
            memory: self.settings.memory.0,
            disk: self.settings.disk.0,
        }
    }

    pub fn builder(&self) -> TemplateBuilder {
        let Shape { cpus, memory, disk } = self.shape();
        Template::builder(self.settings.from.as_ref().unwrap_or(&self.name))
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
                .get_or_try_init(|| offer.build())
                .await
                .cloned()
        })
        .await
    }

    async fn build(&self) -> Result<Template> {
        tracing::info!(template = self.name, "opening a template");
        if self.jail.cgroup.is_none() {
            tracing::warn!("{}", crate::jail::NO_CGROUP);
        }
        let builder = self.builder();
        let template = spawn_blocking(move || builder.open()).await??;
        for gap in template.jail_gaps() {
            tracing::warn!(
                gap,
                "the jail goes without a layer; `spacelet doctor` has the cure"
            );
        }
        Ok(template)
    }
}
