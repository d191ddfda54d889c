//! The templates that a build starts from or copies from. From when the build finds one until it
//! ends, the disks stay, even if the template is rebuilt or removed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::runtime::Handle;

use super::access::Templates;
use super::build::Build;
use super::offered::OfferedTemplate;
use crate::core::claims::Claim;
use crate::core::keys::Key;
use crate::sync::{lock, wait_for};

pub(super) struct Sources {
    templates: Arc<Templates>,
    key: Arc<Key>,
    own_name: String,
    /// The first source as it was when the build was queued, in case it is removed before the build runs.
    when_queued: Option<(String, Source)>,
    found: Mutex<HashMap<String, Source>>,
    runtime: Handle,
}

#[derive(Clone)]
struct Source {
    store: spacelet_vmm::Templates,
    name: String,
    _claim: Option<Claim>,
}

impl From<&OfferedTemplate> for Source {
    fn from(template: &OfferedTemplate) -> Self {
        Self {
            store: template.settings.store.clone(),
            name: template.source().into(),
            _claim: template.settings.claim.clone(),
        }
    }
}

impl Sources {
    pub(super) fn new(templates: Arc<Templates>, build: &Build, first_source: &str) -> Self {
        let first = templates.find(&build.key, first_source);
        Self {
            when_queued: first
                .filter(|template| template.is_owned())
                .map(|template| (first_source.into(), Source::from(&*template))),
            templates,
            key: build.key.clone(),
            own_name: build.template.name.clone(),
            found: Mutex::default(),
            runtime: Handle::current(),
        }
    }

    /// The set that has the template `name`, and its name there. This may block.
    pub(super) fn find(&self, name: &str) -> Option<(spacelet_vmm::Templates, String)> {
        // A template never builds on its own previous version, or each rebuild would add to the last.
        if name == self.own_name {
            return None;
        }
        let mut found = lock(&self.found);
        let source = found.get(name).cloned().or_else(|| self.claim(name))?;
        found.insert(name.into(), source.clone());
        Some((source.store, source.name))
    }

    fn claim(&self, name: &str) -> Option<Source> {
        let template = self.templates.find(&self.key, name);
        if let Some((first_name, source)) = &self.when_queued
            && first_name == name
            && !template
                .as_ref()
                .is_some_and(|template| template.is_owned())
        {
            return Some(source.clone());
        }
        let template = template?;
        let owned = self.templates.owned.clone();
        let fetched = template.clone();
        if let Err(problem) = wait_for(&self.runtime, async move { owned.fetch(&fetched).await }) {
            tracing::warn!(error = problem.detail, "cannot download a build's source");
        }
        // Any process may replace one of this machine's templates, so a claim can't keep it.
        if template.is_built() && !template.is_owned() {
            let owned = &self.templates.owned;
            match owned.add_temporary_copy(&self.key, &template) {
                Ok((name, claim)) => {
                    return Some(Source {
                        store: owned.disks.clone(),
                        name,
                        _claim: Some(claim),
                    });
                }
                Err(problem) => {
                    tracing::warn!(error = problem.detail, "cannot copy a build's source");
                }
            }
        }
        Some(Source::from(&*template))
    }
}
