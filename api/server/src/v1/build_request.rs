//! The body of a request for a build, and the recipe that it describes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use spacelet_vmm::Recipe;
use tempfile::TempDir;
use utoipa::ToSchema;

use crate::core::SizeRequest;
use crate::{Code, Problem, Result};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BuildRequest {
    /// A template, a registry's image, or an archive among `files`. It overrides the recipe's.
    from: Option<String>,
    /// The text of a TOML recipe.
    recipe: Option<String>,
    /// The text of a Dockerfile, in place of `recipe`.
    dockerfile: Option<String>,
    /// Values for the Dockerfile's `ARG`s.
    #[serde(default)]
    args: BTreeMap<String, String>,
    /// The Dockerfile's stage to build. The default is the last.
    target: Option<String>,
    /// Values for `RUN --mount=type=secret`, by id.
    #[serde(default)]
    secrets: BTreeMap<String, String>,
    /// Lets steps reach only the recipe's indexes and `allow` rules, and not all that the key's ceiling allows.
    #[serde(default)]
    only_allowed: bool,
    /// This and the next two are the default size of its sandboxes.
    #[schema(minimum = 1, maximum = 8)]
    cpus: Option<u8>,
    memory_bytes: Option<u64>,
    disk_bytes: Option<u64>,
    /// What the recipe may copy.
    #[serde(default)]
    files: Vec<BuildFile>,
    /// For the registry that the final stage descends from, and no other.
    credentials: Option<Credentials>,
    /// Whether to run every step anew.
    #[serde(default)]
    no_cache: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BuildFile {
    /// Relative, with no `..`.
    path: String,
    content_base64: String,
    #[serde(default)]
    executable: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    user: String,
    password: String,
}

impl BuildRequest {
    pub fn size(&self) -> SizeRequest {
        SizeRequest {
            cpus: self.cpus,
            memory: self.memory_bytes,
            disk: self.disk_bytes,
        }
    }

    /// The recipe, and the folder that holds its files.
    pub fn into_recipe(self) -> Result<(Recipe, TempDir)> {
        let folder = tempfile::Builder::new()
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()
            .map_err(Problem::cannot_store_build)?;
        let context = folder.path().join("context");
        fs::create_dir(&context).map_err(Problem::cannot_store_build)?;
        for file in &self.files {
            file.write(&context)?;
        }
        let args = Vec::from_iter(self.args.iter().map(|(name, value)| (&**name, &**value)));
        let mut recipe = match (self.recipe, self.dockerfile, &self.from) {
            (Some(text), None, _) => Recipe::from_toml(text.as_bytes(), "recipe.toml")?,
            (None, Some(text), _) => Recipe::from_dockerfile(text.as_bytes(), "Dockerfile", &args)?,
            (None, None, Some(source)) => Recipe::new(source),
            (None, None, None) => {
                return Err(Code::Invalid.because("give from, recipe or dockerfile"));
            }
            _ => return Err(Code::Invalid.because("give recipe or dockerfile, not both")),
        };
        if let Some(stage) = &self.target {
            recipe = recipe.target(stage)?;
        }
        for (id, value) in self.secrets {
            recipe = recipe.secret(id, value)?;
        }
        if let Some(source) = self.from {
            recipe = recipe.source(source);
        }
        if let Some(Credentials { user, password }) = self.credentials {
            recipe = recipe.credentials(user, password);
        }
        Ok((
            recipe
                .context(context)
                .cached(!self.no_cache)
                .public_network(!self.only_allowed),
            folder,
        ))
    }
}

impl BuildFile {
    fn write(&self, context: &Path) -> Result<()> {
        let invalid = |cause: &dyn std::fmt::Display| {
            Code::Invalid.because(format!(
                "cannot take the file {:?}: {cause}",
                format!("{:.200}", self.path)
            ))
        };
        let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(&self.path).components().all(stays_inside) {
            return Err(invalid(&"its path must be relative, with no `..`"));
        }
        let content = BASE64_STANDARD
            .decode(&self.content_base64)
            .map_err(|error| invalid(&error))?;
        let path = context.join(&self.path);
        let write = || {
            let folders = path
                .ancestors()
                .skip(1)
                .take_while(|folder| folder.starts_with(context));
            fs::create_dir_all(path.parent().unwrap_or(context))?;
            // The folders end up in the template, so their mode must not depend on the server's umask.
            for folder in folders {
                fs::set_permissions(folder, PermissionsExt::from_mode(0o755))?;
            }
            let mut file = File::create_new(&path)?;
            file.set_permissions(PermissionsExt::from_mode(if self.executable {
                0o755
            } else {
                0o644
            }))?;
            file.write_all(&content)
        };
        write().map_err(|error: io::Error| invalid(&error))
    }
}
