//! What a recipe holds, whichever format it came from.

use serde::{Deserialize, Serialize};

use super::stage::Stage;

/// What to add to an image, and what to start in it before the snapshot.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    /// The stage that becomes the template.
    pub stage: Stage,
    /// A Dockerfile's stages before that one, which are built only if a later one uses them.
    pub earlier_stages: Vec<Stage>,
    /// Proxy rules, for the build only.
    pub allow: Vec<String>,
    /// Where packages come from.
    pub indexes: Indexes,
    /// Python modules to import before the snapshot.
    pub python_imports: Vec<String>,
    /// Node modules to load before the snapshot.
    pub node_imports: Vec<String>,
    /// What to start before the snapshot.
    pub service: Option<Service>,
    /// Notes for the user about parts that have no effect.
    pub notes: Vec<String>,
}

/// The URLs of package indexes that a recipe names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Indexes {
    /// Mirrors that the image's apt may reach, even at private addresses. Its sources are not changed.
    pub apt: Vec<String>,
    /// pip's index, then its extra ones.
    pub pip: Vec<String>,
    /// npm's registry.
    pub npm: Option<String>,
}

/// A program that is already running in every sandbox of a template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Service {
    /// The shell command that runs it.
    pub command: String,
    /// The service is ready once it listens on this port.
    pub port: Option<u16>,
    /// The service is ready once this shell command succeeds.
    pub ready: Option<String>,
}
