//! The commands that an image names.

use serde::{Deserialize, Serialize};

/// An image's `ENTRYPOINT`, `CMD`, `SHELL` and `ONBUILD`. A template stores this as JSON: add only
/// fields that have a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageCommands {
    /// A program and its first arguments.
    pub entrypoint: Vec<String>,
    /// The default for what follows the entrypoint.
    pub cmd: Vec<String>,
    /// What runs a Dockerfile's shell commands, if not `/bin/sh -c`.
    pub shell: Vec<String>,
    /// Instructions that come first in a Dockerfile which starts from this image.
    pub on_build: Vec<String>,
}
