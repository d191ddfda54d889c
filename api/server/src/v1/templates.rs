//! The server's templates, which the first key may build, share and remove.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path};

use axum::Json;
use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use spacelet_vmm::Recipe;
use utoipa::ToSchema;

use super::extract::{JsonBody, PathId, QueryParams};
use super::paging::{Page, Paging};
use crate::core::{Key, OfferedTemplate, Server};
use crate::http::extract::{Caller, ServerState};
use crate::{Code, Problem, Result};

#[derive(Serialize, ToSchema)]
pub struct Template {
    name: String,
    cpus: u8,
    memory_bytes: u64,
    disk_bytes: u64,
    /// The ids of the other keys that may use it, or `*` for all. Only the first key is told.
    shared_with: Option<BTreeSet<String>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TemplateChange {
    /// The ids of the keys that may use it from now on, or `*` for all.
    shared_with: Vec<String>,
}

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
    /// What the recipe may copy.
    #[serde(default)]
    files: Vec<BuildFile>,
    /// For the source's registry, in place of the server's own credentials file.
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

#[derive(Serialize, ToSchema)]
pub struct BuiltTemplate {
    #[serde(flatten)]
    template: Template,
    /// The last 1,000 lines of its steps and their output.
    log: Vec<String>,
}

fn describe(server: &Server, key: &Key, offered: &OfferedTemplate) -> Template {
    Template {
        name: offered.name.clone(),
        cpus: offered.size().cpus,
        memory_bytes: offered.size().memory,
        disk_bytes: offered.size().disk,
        shared_with: key
            .is_first()
            .then(|| server.templates.shared_with(&offered.name)),
    }
}

/// List the templates that the key may use
#[utoipa::path(get, path = "/v1/templates", tag = "templates", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<Template>)))]
pub async fn list_templates(
    server: ServerState,
    Caller(key): Caller,
    QueryParams(paging): QueryParams<Paging>,
) -> Result<Json<Page<Template>>> {
    let named = server
        .templates
        .list(&key)
        .await?
        .into_iter()
        .map(|offered| (offered.name.clone(), offered));
    paging.page(named, |offered| describe(&server, &key, &offered))
}

/// Share a template with other keys
///
/// They can then read all that was built into it, and into its later rebuilds.
#[utoipa::path(patch, path = "/v1/templates/{template}", tag = "templates", request_body = TemplateChange,
    responses((status = 200, description = "The template.", body = Template)))]
pub async fn share_template(
    server: ServerState,
    Caller(key): Caller,
    PathId(name): PathId<String>,
    JsonBody(change): JsonBody<TemplateChange>,
) -> Result<Json<Template>> {
    key.check_may_manage("templates")?;
    let unknown = || Code::NotFound.because(format!("the template {name:?} was not found"));
    let offered = server.templates.find(&key, &name).ok_or_else(unknown)?;
    server
        .templates
        .share(name, change.shared_with.into_iter().collect())
        .await?;
    Ok(Json(describe(&server, &key, &offered)))
}

/// Build a template, or build it anew
///
/// It answers when the build has ended, and goes on if the client leaves. One build runs at a time.
#[utoipa::path(put, path = "/v1/templates/{template}", tag = "templates", request_body = BuildRequest,
    responses((status = 200, description = "New sandboxes start from it.", body = BuiltTemplate)))]
pub async fn build_template(
    server: ServerState,
    Caller(key): Caller,
    PathId(name): PathId<String>,
    JsonBody(request): JsonBody<BuildRequest>,
) -> Result<Json<BuiltTemplate>> {
    let (offered, log) = server
        .templates
        .build(&key, name, |folder| request.into_recipe(folder))
        .await?;
    Ok(Json(BuiltTemplate {
        template: describe(&server, &key, &offered),
        log,
    }))
}

/// Remove a template that was built
///
/// Its sandboxes and their snapshots go on.
#[utoipa::path(delete, path = "/v1/templates/{template}", tag = "templates",
    responses((status = 204, description = "It is gone.")))]
pub async fn remove_template(
    server: ServerState,
    Caller(key): Caller,
    PathId(name): PathId<String>,
) -> Result<StatusCode> {
    server.templates.remove(&key, name).await?;
    Ok(StatusCode::NO_CONTENT)
}

impl BuildRequest {
    /// Writes the request's files under `folder`.
    fn into_recipe(self, folder: &Path) -> Result<Recipe> {
        let context = folder.join("context");
        fs::create_dir(&context).map_err(Problem::cannot_store_build)?;
        for file in &self.files {
            file.write(&context)?;
        }
        let args = Vec::from_iter(self.args.iter().map(|(name, value)| (&**name, &**value)));
        let load = |name, text| {
            fs::write(folder.join(name), text).map_err(Problem::cannot_store_build)?;
            Result::<_>::Ok(Recipe::load(folder.join(name), &args)?)
        };
        let mut recipe = match (self.recipe, self.dockerfile, &self.from) {
            (Some(text), None, _) => load("recipe.toml", text)?,
            (None, Some(text), _) => load("Dockerfile", text)?,
            (None, None, Some(source)) => Recipe::new(source),
            (None, None, None) => {
                return Err(Code::Invalid.because("give from, recipe or dockerfile"));
            }
            _ => return Err(Code::Invalid.because("give recipe or dockerfile, not both")),
        };
        if let Some(source) = self.from {
            recipe = recipe.source(source);
        }
        if let Some(Credentials { user, password }) = self.credentials {
            recipe = recipe.credentials(user, password);
        }
        Ok(recipe.context(context).cached(!self.no_cache))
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
