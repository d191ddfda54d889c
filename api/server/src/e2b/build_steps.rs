//! E2B's description of a build, as a recipe.

use serde::Deserialize;
use spacelet_vmm::{Instruction, Recipe};

use super::error::{E2bError, Result};
use super::listing::template_name;
use crate::config::DEFAULT_TEMPLATE;
use crate::core::{DEFAULT_TAG, Key, Server};

/// The image that the SDKs start from by default. Our own `base` stands in for it.
const DEFAULT_IMAGE: &str = "e2bdev/base";
const DEFAULT_USER: &str = "user";
/// Runs `$0` in bash, as E2B does, or in `sh` if the image has no bash.
const IN_BASH: &str = r#"[ -x /bin/bash ] && exec /bin/bash -c "$0"; exec /bin/sh -c "$0""#;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Definition {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<serde_json::Value>,
    #[serde(default)]
    force: bool,
    #[serde(default)]
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Step {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
    /// The client has acted on these three.
    #[serde(rename = "forceUpload")]
    _force_upload: Option<bool>,
    #[serde(rename = "resolveSymlinks")]
    _resolve_symlinks: Option<bool>,
    #[serde(rename = "gzip")]
    _gzip: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Login {
    Registry { username: String, password: String },
}

impl Definition {
    pub fn into_recipe(self, server: &Server, key: &Key) -> Result<Recipe> {
        let mut recipe = self
            .source(server, key)?
            .context(server.builds.uploads.folder_of(key.id()));
        if let Some(login) = self.from_image_registry {
            let Login::Registry { username, password } =
                serde_json::from_value(login).map_err(|_| {
                    E2bError::unsupported("a registry's login other than a username and a password")
                })?;
            recipe = recipe.credentials(username, password);
        }
        recipe = recipe.add_instruction(Instruction::shell(
            ["/bin/sh", "-c", IN_BASH].map(String::from).into(),
        ))?;
        for step in &self.steps {
            let hash = step.files_hash.as_deref().unwrap_or_default();
            if step.kind.eq_ignore_ascii_case("COPY") && !server.builds.uploads.keep(key, hash) {
                return Err(E2bError::invalid(format_args!(
                    "the files {hash:?} have not been uploaded"
                )));
            }
            recipe = step.add_to(recipe)?;
        }
        if let Some(start) = self.start_cmd.filter(|command| !command.is_empty()) {
            // In E2B a start command may end, and a service here may not.
            recipe = recipe.service(
                format!("{} && exec sleep 2147483647", in_bash(&start)),
                None,
            );
        }
        if let Some(ready) = self.ready_cmd.filter(|command| !command.is_empty()) {
            recipe = recipe.ready_when(in_bash(&ready));
        }
        Ok(recipe.cached(!self.force && self.steps.iter().all(|step| step.force != Some(true))))
    }

    fn source(&self, server: &Server, key: &Key) -> Result<Recipe> {
        let image = match (&self.from_image, &self.from_template) {
            (None, Some(name)) => {
                let name = template_name(server, key, name);
                server.templates.find(key, name).ok_or_else(|| {
                    E2bError::invalid(format_args!("the template {name:?} was not found"))
                })?;
                // With its tag, the name also stands for the template that is being built again.
                let is_owned = server.templates.owned.get(key, name).is_some();
                return Ok(Recipe::new(if is_owned {
                    format!("{name}:{DEFAULT_TAG}")
                } else {
                    name.into()
                }));
            }
            (Some(image), None) => image,
            _ => return Err(E2bError::invalid("give either fromImage or fromTemplate")),
        };
        let source = match image.strip_suffix(":latest").unwrap_or(image) {
            DEFAULT_IMAGE => DEFAULT_TEMPLATE.into(),
            _ => format!("docker://{image}"),
        };
        Ok(with_user(Recipe::new(source), DEFAULT_USER)?
            .workdir(format!("/home/{DEFAULT_USER}"))?)
    }
}

impl Step {
    fn add_to(&self, recipe: Recipe) -> Result<Recipe> {
        let optional = |index: usize| {
            self.args
                .get(index)
                .filter(|text| !text.is_empty())
                .cloned()
        };
        let kind = self.kind.to_ascii_uppercase();
        Ok(match (kind.as_str(), &self.args[..]) {
            ("RUN", [command, ..]) => recipe.add_instruction(
                Instruction::run(command.clone()).map(|run| run.by_user(optional(1))),
            )?,
            ("COPY", [source, target, ..]) => {
                let copy = Instruction::copy(without_pattern(source), target.clone()).map(|copy| {
                    let copy = copy
                        .with_archive(self.files_hash.as_deref().unwrap_or_default())
                        .by_user(optional(2));
                    optional(3).into_iter().fold(copy, Instruction::with_mode)
                });
                recipe.add_instruction(copy)?
            }
            ("ENV" | "ARG", pairs) if pairs.len() % 2 == 0 => pairs
                .chunks(2)
                .try_fold(recipe, |recipe, pair| recipe.env(&pair[0], &pair[1]))?,
            ("USER", [user, ..]) => with_user(recipe, user)?,
            ("WORKDIR", [path]) => recipe.add_instruction(
                Instruction::workdir(path.clone()).map(Instruction::by_current_user),
            )?,
            ("RUN" | "COPY" | "ENV" | "ARG" | "USER" | "WORKDIR", _) => {
                return Err(E2bError::invalid(format_args!(
                    "a {kind} step has the wrong number of arguments"
                )));
            }
            _ => {
                return Err(E2bError::unsupported(format_args!(
                    "steps of the type {kind:?}"
                )));
            }
        })
    }
}

/// E2B makes an account that is missing.
fn with_user(mut recipe: Recipe, user: &str) -> spacelet_vmm::Result<Recipe> {
    let name = user.split(':').next().unwrap_or_default();
    if name != "root" && name.parse::<u32>().is_err() {
        recipe = recipe.add_instruction(Instruction::add_account(name.into()))?;
    }
    recipe.user(user)
}

/// The client has put only what matches into the archive, so the folder before any wildcard is copied.
fn without_pattern(source: &str) -> String {
    let parts = source
        .split('/')
        .take_while(|part| !part.contains(['*', '?', '[', '{']));
    ["."].into_iter().chain(parts).collect::<Vec<_>>().join("/")
}

fn in_bash(command: &str) -> String {
    format!(
        "/bin/sh -c '{IN_BASH}' '{}'",
        command.replace('\'', r"'\''")
    )
}
