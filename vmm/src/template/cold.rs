//! Sandboxes that boot, with no snapshot.

use spacelet_error::Result;
use spacelet_machine::Hypervisor;

use super::{Template, TemplateBuilder};
use crate::sandbox::Sandbox;

/// Starts sandboxes by booting them, with no snapshot. From [`TemplateBuilder::open_cold`].
#[derive(Debug)]
pub struct ColdTemplate(Template);

impl TemplateBuilder {
    /// As [`open`](Self::open), but no snapshot is taken, and each sandbox boots the kernel.
    pub fn open_cold(&self) -> Result<ColdTemplate> {
        self.inputs()?
            .cold_template(&Hypervisor::open()?)
            .map(ColdTemplate)
    }
}

impl ColdTemplate {
    /// Boots a sandbox, and waits until it is ready for a program.
    pub fn start(&mut self) -> Result<Sandbox> {
        self.0.sandbox().booting().start()
    }
}
