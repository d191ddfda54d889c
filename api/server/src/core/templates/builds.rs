//! Builds and removes templates for the first key.

use std::collections::VecDeque;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use spacelet_vmm::{Error, Progress, Recipe};
use tokio::task::spawn_blocking;

use super::access::Templates;
use super::catalog::OfferedTemplate;
use crate::core::keys::Key;
use crate::sync::lock;
use crate::{Code, Problem, Result};

const MAX_LOG_LINES: usize = 1000;

impl Templates {
    /// Builds the template `name`, and returns it with the last lines of the build's log.
    ///
    /// `make_recipe` gets a private temporary folder for the build's files.
    pub async fn build(
        self: &Arc<Self>,
        key: &Key,
        name: String,
        make_recipe: impl FnOnce(&Path) -> Result<Recipe> + Send + 'static,
    ) -> Result<(OfferedTemplate, Vec<String>)> {
        self.check_may_build(key)?;
        let guard = self
            .build_lock
            .clone()
            .try_lock_owned()
            .map_err(|_| Code::Busy.because("another build is under way"))?;
        let template = self.catalog.unopened(&name, None);
        let source = template.source();
        if source != name {
            return Err(
                Code::Conflict.because(format!("the config makes {name:?} a form of {source:?}"))
            );
        }
        let network = self.network.clone();
        spawn_blocking(move || {
            let _guard = guard;
            let folder = tempfile::Builder::new()
                .permissions(PermissionsExt::from_mode(0o700))
                .tempdir()
                .map_err(Problem::cannot_store_build)?;
            let mut recipe = make_recipe(folder.path())?.confined();
            if let Some(network) = network {
                recipe = recipe.network(network);
            }
            build_with_log(&template, &recipe).map(|log| (template, log))
        })
        .await?
    }

    /// Removes a built template. Its sandboxes and their snapshots are not affected.
    pub async fn remove(self: &Arc<Self>, key: &Key, name: String) -> Result<()> {
        self.check_may_build(key)?;
        let templates = self.clone();
        spawn_blocking(move || {
            templates.catalog.built.remove(&name)?;
            // The lookup closes the opened template, which is now outdated.
            templates.catalog.get(&name);
            Ok(())
        })
        .await?
    }

    /// A build uses the server's own network, registry credentials and package settings.
    fn check_may_build(&self, key: &Key) -> Result<()> {
        key.check_may_manage("templates")?;
        if !self.catalog.allows_builds {
            return Err(Code::Forbidden
                .because("the server's config must have allow_builds = true for this"));
        }
        Ok(())
    }
}

fn build_with_log(template: &OfferedTemplate, recipe: &Recipe) -> Result<Vec<String>> {
    let log = Arc::new(Mutex::new(VecDeque::new()));
    let shared_log = log.clone();
    let template_name = template.name.clone();
    let on_progress = move |progress| {
        let line = match progress {
            Progress::Step { name, count: None } => {
                tracing::info!(template = template_name, step = name, "building a template");
                name
            }
            Progress::Output { line } | Progress::Warning { message: line } => line,
            _ => return,
        };
        let mut log = lock(&shared_log);
        if log.len() == MAX_LOG_LINES {
            log.pop_front();
        }
        log.push_back(line);
    };
    match template.builder().on_progress(on_progress).build(recipe) {
        Ok(_) => Ok(lock(&log).drain(..).collect()),
        // The guest that ended was the build's, so the caller has lost no sandbox.
        Err(error @ Error::Stopped { .. }) => Err(Code::Invalid.because(error)),
        Err(error) => Err(error.into()),
    }
}
