//! The server's templates, which the first key may build, share and remove.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path};
use std::sync::{Arc, Mutex};

use axum::Json;
use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use spacelet_vmm::{Error, Progress, Recipe, internal};
use tokio::task::spawn_blocking;
use utoipa::ToSchema;

use super::App;
use super::input::{Id, Object, Options};
use super::paging::{Page, Paging};
use crate::keys::FIRST;
use crate::templates::Offer;
use crate::{Caller, Code, Key, Problem, Result, Server, lock};

const LOG_LINES: usize = 1000;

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

fn describe(server: &Server, key: &Key, offer: &Offer) -> Template {
    Template {
        name: offer.name.clone(),
        cpus: offer.shape().cpus,
        memory_bytes: offer.shape().memory,
        disk_bytes: offer.shape().disk,
        shared_with: (key.id() == FIRST).then(|| server.shared_with(&offer.name)),
    }
}

fn require_first(key: &Key) -> Result<()> {
    if key.id() != FIRST {
        return Err(Code::Forbidden.because("only the first key manages templates"));
    }
    Ok(())
}

/// A build has the server's own network, registry credentials and package settings.
fn require_builder(server: &Server, key: &Key) -> Result<()> {
    require_first(key)?;
    if !server.config.allow_builds {
        let detail = "the server's config must have allow_builds = true for this";
        return Err(Code::Forbidden.because(detail));
    }
    Ok(())
}

/// List the templates that the key may use
#[utoipa::path(get, path = "/v1/templates", tag = "templates", params(Paging),
    responses((status = 200, description = "A page of them.", body = Page<Template>)))]
pub async fn list_templates(
    server: App,
    Caller(key): Caller,
    Options(paging): Options<Paging>,
) -> Result<Json<Page<Template>>> {
    let lister = server.clone();
    let mut offers = spawn_blocking(move || lister.templates.all()).await??;
    offers.retain(|offer| server.may_use(&key, &offer.name));
    let named = offers.into_iter().map(|offer| (offer.name.clone(), offer));
    paging.page(named, |offer| describe(&server, &key, &offer))
}

/// Share a template with other keys
///
/// They can then read all that was built into it, and into its later rebuilds.
#[utoipa::path(patch, path = "/v1/templates/{template}", tag = "templates", request_body = TemplateChange,
    responses((status = 200, description = "The template.", body = Template)))]
pub async fn share_template(
    server: App,
    Caller(key): Caller,
    Id(name): Id<String>,
    Object(change): Object<TemplateChange>,
) -> Result<Json<Template>> {
    require_first(&key)?;
    let unknown = || Code::NotFound.because(format!("the template {name:?} was not found"));
    let offer = server.template(&key, &name).ok_or_else(unknown)?;
    server
        .share(&offer, change.shared_with.into_iter().collect())
        .await?;
    Ok(Json(describe(&server, &key, &offer)))
}

/// Build a template, or build it anew
///
/// It answers when the build has ended, and goes on if the client leaves. One build runs at a time.
#[utoipa::path(put, path = "/v1/templates/{template}", tag = "templates", request_body = BuildRequest,
    responses((status = 200, description = "New sandboxes start from it.", body = BuiltTemplate)))]
pub async fn build_template(
    server: App,
    Caller(key): Caller,
    Id(name): Id<String>,
    Object(request): Object<BuildRequest>,
) -> Result<Json<BuiltTemplate>> {
    require_builder(&server, &key)?;
    let turn = (server.building.clone().try_lock_owned())
        .map_err(|_| Code::Busy.because("another build is under way"))?;
    let build = move || {
        let _turn = turn;
        build(&server, &key, &name, request)
    };
    spawn_blocking(build).await?.map(Json)
}

/// Remove a template that was built
///
/// Its sandboxes and their snapshots go on.
#[utoipa::path(delete, path = "/v1/templates/{template}", tag = "templates",
    responses((status = 204, description = "It is gone.")))]
pub async fn remove_template(
    server: App,
    Caller(key): Caller,
    Id(name): Id<String>,
) -> Result<StatusCode> {
    require_builder(&server, &key)?;
    let remove = move || {
        server.templates.built.remove(&name)?;
        // Which lets go of it.
        server.templates.get(&name);
        Ok(StatusCode::NO_CONTENT)
    };
    spawn_blocking(remove).await?
}

fn build(server: &Server, key: &Key, name: &str, request: BuildRequest) -> Result<BuiltTemplate> {
    let offer = server.templates.offer(name, None);
    if let Some(from) = offer.settings.from.as_ref().filter(|it| *it != name) {
        return Err(Code::Conflict.because(format!("the config makes {name:?} a form of {from:?}")));
    }
    // Only its owner can enter it.
    let folder = (tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir())
    .map_err(failure)?;
    let mut recipe = internal::confine(request.into_recipe(folder.path())?);
    recipe = server.network.iter().cloned().fold(recipe, Recipe::network);
    let log = Arc::new(Mutex::new(VecDeque::new()));
    let (lines, template) = (log.clone(), name.to_owned());
    let report = move |progress| {
        let line = match progress {
            Progress::Step { name, count: None } => {
                tracing::info!(template, step = name, "building a template");
                name
            }
            Progress::Output { line } => line,
            _ => return,
        };
        let mut lines = lock(&lines);
        let excess = lines.len().saturating_sub(LOG_LINES - 1);
        lines.drain(..excess);
        lines.push_back(line);
    };
    (offer.builder().on_progress(report).build(&recipe)).map_err(|error| match error {
        // No sandbox of the caller's is lost.
        Error::Stopped { .. } => Code::Invalid.because(error),
        other => other.into(),
    })?;
    Ok(BuiltTemplate {
        template: describe(server, key, &offer),
        log: lock(&log).drain(..).collect(),
    })
}

impl BuildRequest {
    /// Its files are written in `folder`.
    fn into_recipe(self, folder: &Path) -> Result<Recipe> {
        let context = folder.join("context");
        fs::create_dir(&context).map_err(failure)?;
        self.files
            .iter()
            .try_for_each(|file| file.write(&context))?;
        let args = Vec::from_iter(self.args.iter().map(|(name, value)| (&**name, &**value)));
        let load = |name, text| {
            fs::write(folder.join(name), text).map_err(failure)?;
            Result::<_>::Ok(Recipe::load(folder.join(name), &args)?)
        };
        let recipe = match (self.recipe, self.dockerfile, &self.from) {
            (Some(text), None, _) => load("recipe.toml", text)?,
            (None, Some(text), _) => load("Dockerfile", text)?,
            (None, None, Some(source)) => Recipe::new(source),
            (None, None, None) => {
                return Err(Code::Invalid.because("give from, recipe or dockerfile"));
            }
            _ => return Err(Code::Invalid.because("give recipe or dockerfile, not both")),
        };
        let recipe = self.from.into_iter().fold(recipe, Recipe::source);
        let recipe = (self.credentials.into_iter()).fold(recipe, |recipe, it| {
            recipe.credentials(it.user, it.password)
        });
        Ok(recipe.context(context).cached(!self.no_cache))
    }
}

impl BuildFile {
    fn write(&self, context: &Path) -> Result<()> {
        let refusal = |cause: &dyn std::fmt::Display| {
            Code::Invalid.because(format!(
                "cannot take the file {:?}: {cause}",
                format!("{:.200}", self.path)
            ))
        };
        let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(&self.path).components().all(stays) {
            return Err(refusal(&"its path must be relative, with no `..`"));
        }
        let content = BASE64_STANDARD
            .decode(&self.content_base64)
            .map_err(|it| refusal(&it))?;
        let path = context.join(&self.path);
        let write = || {
            let folders = path
                .ancestors()
                .skip(1)
                .take_while(|it| it.starts_with(context));
            fs::create_dir_all(path.parent().unwrap_or(context))?;
            // They end up in the template, whatever the server's umask.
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
        write().map_err(|error: io::Error| refusal(&error))
    }
}

fn failure(error: io::Error) -> Problem {
    Code::Internal.because(format!("cannot store the build's files: {error}"))
}
