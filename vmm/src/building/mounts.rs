//! Turns a step that runs a program into a command with its mounts, and gathers the files of those.

use std::collections::{BTreeMap, HashSet};

use spacelet_error::{During, Error, printable};
use spacelet_image::recipe::{Copy, MountKind, Permissions, Run};
use spacelet_image::tree::Tree;
use spacelet_protocol::Settings;
use spacelet_protocol::control::{StepMount, StepMountSource};

use super::command::{CacheMount, StepCommand};
use super::mount_cache::{self, staged_path};
use super::stages::{Build, StagePlan};

impl<E: From<Error>> Build<'_, E> {
    pub(super) fn command(
        &self,
        plan: &StagePlan,
        index: usize,
        run: &Run,
    ) -> Result<StepCommand, E> {
        let recipe = self.fetcher.recipe;
        let mut command = StepCommand {
            title: printable(&plan.steps[index].title),
            position: plan.position(index),
            argv: run.argv.clone(),
            settings: Settings {
                env: run.env.clone(),
                user: run.user.clone().or(Some("0".into())),
                folder: run.workdir.clone().or(Some("/".into())),
                ..Settings::default()
            },
            inputs: vec![
                recipe.import.cache_scope.clone(),
                self.fetcher.access.sources.fingerprint_for(run.manager),
            ],
            mounts: Vec::new(),
            caches: BTreeMap::new(),
            secret_env: Vec::new(),
            is_offline: run.is_offline,
        };
        for (number, mount) in run.mounts.iter().enumerate() {
            let (input, source) = match &mount.kind {
                MountKind::Bind(copy) => {
                    let (fingerprint, _) = self.fingerprint(plan.stage, copy)?;
                    (
                        fingerprint,
                        Some(StepMountSource::Staged(bind_name(index, number))),
                    )
                }
                MountKind::Cache {
                    id,
                    permissions,
                    initial_files,
                } => {
                    let name =
                        self.cache_name(plan.stage, id, permissions, initial_files.as_deref())?;
                    let cache = CacheMount {
                        name: name.clone(),
                        is_read_only: mount.is_read_only,
                    };
                    command.caches.insert(number, cache);
                    (name.clone(), Some(StepMountSource::Staged(name)))
                }
                MountKind::Tmpfs { size } => (
                    format!("tmpfs {size:?}"),
                    Some(StepMountSource::Tmpfs(*size)),
                ),
                MountKind::Secret {
                    id,
                    variable,
                    permissions,
                    is_required,
                } => {
                    let value = recipe.secrets.get(id);
                    if value.is_none() && *is_required {
                        return Err(command
                            .failure(format!("needs the secret {id:?}, which was not given"))
                            .into());
                    }
                    command
                        .secret_env
                        .extend(variable.clone().zip(value.cloned()));
                    let file = value.map(|value| StepMountSource::Secret {
                        bytes: value.clone().into(),
                        mode: permissions.mode,
                        owner: (permissions.uid, permissions.gid),
                    });
                    // As in Docker, a new value does not run the step again.
                    (
                        format!(
                            "secret {id:?} {variable:?} {permissions:?} {}",
                            value.is_some()
                        ),
                        file,
                    )
                }
            };
            command
                .inputs
                .push(format!("{input} {:?} {}", mount.target, mount.is_read_only));
            command
                .mounts
                .extend(
                    mount
                        .target
                        .clone()
                        .zip(source)
                        .map(|(target, source)| StepMount {
                            target,
                            source,
                            is_read_only: mount.is_read_only,
                        }),
                );
        }
        Ok(command)
    }

    /// The files of the bind and cache mounts of `runs`, each of which comes with its step's index.
    /// `commands` has the command of each.
    pub(super) fn stage_mounts(
        &self,
        stage: usize,
        runs: &[(usize, &Run)],
        commands: &[StepCommand],
    ) -> Result<Option<Tree>, E> {
        let mut tree = Tree::new(self.fetcher.recipe.import.limits);
        let mut names = HashSet::new();
        for (&(index, run), command) in runs.iter().zip(commands) {
            for (number, mount) in run.mounts.iter().enumerate() {
                match &mount.kind {
                    MountKind::Bind(copy) => {
                        names.insert(bind_name(index, number));
                        self.stage_files(stage, copy, &bind_name(index, number), &mut tree)?;
                    }
                    MountKind::Cache {
                        permissions,
                        initial_files,
                        ..
                    } => {
                        let name = &command.caches[&number].name;
                        if !names.insert(name.clone())
                            || mount_cache::load(&self.cache, name, &mut tree)?
                        {
                            continue;
                        }
                        let owner = (permissions.uid, permissions.gid);
                        tree.make_folder(&staged_path(name), permissions.mode, owner)
                            .map_err(Error::from)?;
                        if let Some(copy) = initial_files {
                            self.stage_files(stage, copy, name, &mut tree)?;
                        }
                        mount_cache::store(&self.cache, name, &tree)?;
                    }
                    MountKind::Tmpfs { .. } | MountKind::Secret { .. } => {}
                }
            }
        }
        Ok((!names.is_empty()).then_some(tree))
    }

    fn stage_files(&self, stage: usize, copy: &Copy, name: &str, tree: &mut Tree) -> Result<(), E> {
        const ACTION: &str = "gather the files of a mount";
        let files = self.files(stage, copy)?;
        let copy = copy.with_target(staged_path(name).to_string_lossy().into());
        let layer = tempfile::tempfile_in(self.scratch()).during(ACTION)?;
        let written = copy.write_layer(
            files,
            tree,
            &self.scratch(),
            layer.try_clone().during(ACTION)?,
        );
        Ok(written
            .and_then(|()| tree.apply(layer, "a mount"))
            .map_err(Error::from)?)
    }

    /// As in Docker, another owner, mode or source gives another folder.
    fn cache_name(
        &self,
        stage: usize,
        id: &str,
        permissions: &Permissions,
        initial_files: Option<&Copy>,
    ) -> Result<String, E> {
        let Permissions { mode, uid, gid } = permissions;
        let mut key = self
            .fetcher
            .recipe
            .import
            .key("cache")
            .with(id)
            .with(format!("{mode} {uid} {gid}"));
        if let Some(copy) = initial_files {
            key = key.with(self.fingerprint(stage, copy)?.0);
        }
        Ok(key.name())
    }
}

fn bind_name(step_index: usize, mount_number: usize) -> String {
    format!("bind-{step_index}-{mount_number}")
}
