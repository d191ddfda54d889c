//! Starts a template's `ENTRYPOINT` and `CMD` in a new sandbox.

use std::sync::Arc;

use spacelet_vmm::Command;

use super::entry::SandboxEntry;
use super::registry::Sandboxes;
use crate::core::keys::Key;
use crate::{Code, Result};

/// By this label a client finds the process in the sandbox's list.
const LABEL: &str = "entrypoint";

impl Sandboxes {
    /// The program and its arguments.
    pub(super) async fn entrypoint(&self, key: &Key, template: &str) -> Result<Vec<String>> {
        let unknown = || Code::NotFound.because(format!("the template {template:?} was not found"));
        let offered = self.templates.find(key, template).ok_or_else(unknown)?;
        self.templates.owned.fetch(&offered).await?;
        offered.entrypoint()
    }

    /// If it can't be started, the sandbox is removed.
    pub(super) async fn start_entrypoint(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        argv: &[String],
    ) -> Result<()> {
        let mut command = Command::new(&argv[0]).args(&argv[1..]).label(LABEL);
        for (name, value) in entry.read(|record| record.env.clone()) {
            command = command.env(name, value);
        }
        let start = async { Result::<_>::Ok(self.lease(entry).await?.spawn(&command).await?) };
        let started = start.await.map(drop);
        if started.is_err() {
            self.discard(entry).await;
        }
        started.map_err(|problem| {
            Code::Invalid.because(format!("cannot start the entrypoint: {problem}"))
        })
    }
}
