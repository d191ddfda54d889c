//! From instructions to steps.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::account::NewAccount;
use super::copy::{self, Copy, Mode, Owner};
use super::dialect::Dialect;
use super::instruction::{CopyArguments, Instruction, Kind, RunArguments, check_path, check_user};
use super::location::{Location, recipe_error};
use super::mount::MountOptions;
use super::shell::shell_argv;
use super::step::{Action, Run, Settings, Step};
use super::variables::{Variables, Word};
use crate::commands::ImageCommands;
use crate::error::Error;
use crate::paths::normalize;

const MAX_STEPS: usize = 200;

pub(super) fn plan<'a>(
    instructions: impl Iterator<Item = &'a Instruction>,
    base: &Settings,
) -> Result<(Vec<Step>, Settings), Error> {
    let mut planner =
        Planner::new(base).map_err(|problem| recipe_error("the base image", problem))?;
    let mut steps = Vec::new();
    for instruction in instructions {
        let location = &instruction.location;
        for action in planner
            .apply(instruction)
            .map_err(|problem| location.error(problem))?
        {
            if steps.len() == MAX_STEPS {
                return Err(location.error(format!("a stage may have at most {MAX_STEPS} steps")));
            }
            steps.push(Step {
                title: instruction.title(),
                action,
            });
        }
    }
    if let Some(user) = &planner.user {
        assign_default_owner(user, planner.user != base.user, &mut steps);
    }
    let mut arguments = planner.build_env.to_vec();
    arguments.retain(|(name, value)| planner.template_env.values.get(name) != Some(value));
    let settings = Settings {
        env: planner.template_env.to_vec(),
        user: planner.user,
        workdir: planner.workdir,
        commands: planner.commands,
        arguments,
    };
    Ok((steps, settings))
}

struct Planner {
    /// The variables that the template keeps.
    template_env: Variables,
    /// The variables that steps see: `template_env` and the build arguments. The last one set wins.
    build_env: Variables,
    user: Option<String>,
    workdir: Option<String>,
    commands: ImageCommands,
    /// Whether `CMD` is this stage's own. `ENTRYPOINT` discards one that came with the source.
    has_own_cmd: bool,
}

impl Planner {
    fn new(base: &Settings) -> Result<Self, String> {
        let mut template_env = Variables::default();
        for (name, value) in &base.env {
            template_env.set(name, value)?;
        }
        let mut build_env = template_env.clone();
        for (name, value) in &base.arguments {
            build_env.set(name, value)?;
        }
        Ok(Self {
            build_env,
            template_env,
            user: base.user.clone().filter(|user| !user.is_empty()),
            workdir: base.workdir.clone().filter(|path| !path.is_empty()),
            commands: ImageCommands {
                on_build: Vec::new(),
                ..base.commands.clone()
            },
            has_own_cmd: false,
        })
    }

    fn apply(&mut self, instruction: &Instruction) -> Result<Vec<Action>, String> {
        let location = &instruction.location;
        let make_folder =
            |path: &str, owner| Action::Copy(Copy::folder(path, owner, location).into());
        let mut actions = Vec::new();
        match &instruction.kind {
            Kind::Packages(manager, packages) => actions.push(Action::Run(Run {
                manager: Some(*manager),
                ..self.run_as_root(manager.argv(packages))
            })),
            Kind::Run(arguments) => actions.push(Action::Run(self.run(arguments, location)?)),
            Kind::Copy(arguments) => {
                actions.push(Action::Copy(self.copy(arguments, location)?.into()))
            }
            Kind::Workdir(path, dialect) => {
                let path = self.absolute(&self.expand_path(path)?)?;
                let owner = match dialect {
                    Dialect::Toml => Owner::Default,
                    Dialect::Docker | Dialect::CurrentUser => self.current_owner(),
                };
                if path != "/" {
                    actions.push(make_folder(&path, owner));
                }
                self.workdir = Some(path);
            }
            Kind::Volume(paths) => {
                for path in paths {
                    let path = self.absolute(&self.expand_path(path)?)?;
                    actions.push(make_folder(&path, Owner::Unchanged));
                }
            }
            Kind::AddAccount(name) => {
                actions.push(Action::AddAccount(NewAccount { name: name.clone() }))
            }
            Kind::Shell(argv) => self.commands.shell.clone_from(argv),
            Kind::Entrypoint(command) => {
                self.commands.entrypoint = command.argv(&self.commands.shell);
                if !self.has_own_cmd {
                    self.commands.cmd.clear();
                }
            }
            Kind::Cmd(command) => {
                self.commands.cmd = command.argv(&self.commands.shell);
                self.has_own_cmd = true;
            }
            Kind::OnBuild(text) => self.commands.on_build.push(text.clone()),
            Kind::Env(pairs) => {
                let mut new = Variables::default();
                for (name, value) in pairs {
                    new.set(&self.expand(name)?, &self.expand(value)?)?;
                }
                for (name, value) in &new.values {
                    self.template_env.set(name, value)?;
                    self.build_env.set(name, value)?;
                }
            }
            Kind::Arg(pairs) => {
                for (name, value) in pairs {
                    self.build_env.set(name, &self.expand(value)?)?;
                }
            }
            Kind::User(user) => self.user = Some(self.expand_user(user)?),
        }
        Ok(actions)
    }

    fn current_owner(&self) -> Owner {
        self.user.clone().map_or(Owner::Unchanged, Owner::Named)
    }

    fn run_as_root(&self, argv: Vec<String>) -> Run {
        Run {
            argv,
            env: self.build_env.to_vec(),
            workdir: self.workdir.clone(),
            ..Run::default()
        }
    }

    fn run(&self, arguments: &RunArguments, location: &Location) -> Result<Run, String> {
        if arguments.dialect == Dialect::Toml {
            return Ok(self.run_as_root(arguments.command.argv(&[])));
        }
        let mut mounts = Vec::new();
        for text in &arguments.mounts {
            let options = MountOptions::parse(&self.expand(text)?)?;
            mounts.extend(options.to_mount(|path| self.absolute(path), location)?);
        }
        // A mount inside another must come after it.
        mounts.sort_by(|one, other| one.target.cmp(&other.target));
        Ok(Run {
            user: arguments.user.clone().or(self.user.clone()),
            mounts,
            is_offline: arguments.is_offline,
            ..self.run_as_root(arguments.command.argv(&self.commands.shell))
        })
    }

    fn copy(&self, arguments: &CopyArguments, location: &Location) -> Result<Copy, String> {
        let target = self.expand_path(&arguments.target)?;
        // Without a working folder, sandboxes start in a home that is not known yet.
        if arguments.dialect == Dialect::Toml && self.workdir.is_none() && !target.starts_with('/')
        {
            return Err(format!(
                "the target {target:?} must start with /, unless you set workdir"
            ));
        }
        let optional =
            |word: &Option<Word>| word.as_ref().map(|word| self.expand(word)).transpose();
        let sources = arguments
            .sources
            .iter()
            .map(|source| self.expand_path(source));
        let texts = arguments
            .texts
            .iter()
            .map(|(name, text)| Ok((name.clone(), self.expand(text)?)));
        let excludes = arguments
            .excludes
            .iter()
            .map(|pattern| self.expand(pattern));
        Ok(Copy {
            sources: sources.collect::<Result<_, _>>()?,
            texts: texts.collect::<Result<_, String>>()?,
            from: optional(&arguments.from)?,
            into_folder: matches!(target.rsplit('/').next(), Some("" | "." | "..")),
            target: self.absolute(&target)?,
            owner: match (&arguments.chown, arguments.dialect) {
                (Some(owner), _) => Owner::Named(self.expand_user(owner)?),
                (None, Dialect::Toml) => Owner::Default,
                (None, Dialect::Docker) => Owner::Unchanged,
                (None, Dialect::CurrentUser) => self.current_owner(),
            },
            mode: optional(&arguments.chmod)?
                .as_deref()
                .map(Mode::parse)
                .transpose()?,
            excludes: excludes.collect::<Result<_, _>>()?,
            keeps_parents: arguments.keeps_parents,
            is_add: arguments.is_add,
            unpacks: arguments.unpacks,
            checksum: optional(&arguments.checksum)?,
            dialect: arguments.dialect,
            location: location.clone(),
        })
    }

    fn expand(&self, word: &Word) -> Result<String, String> {
        word.expand(&self.build_env)
    }

    fn expand_user(&self, word: &Word) -> Result<String, String> {
        let user = self.expand(word)?;
        check_user(&user).map(|()| user)
    }

    fn expand_path(&self, word: &Word) -> Result<String, String> {
        let path = self.expand(word)?;
        check_path(&path).map(|()| path)
    }

    /// Resolves a path in the image against the working folder, and removes `.` and `..`.
    fn absolute(&self, path: &str) -> Result<String, String> {
        let joined = Path::new(self.workdir.as_deref().unwrap_or("/")).join(path);
        let names = normalize(joined.as_os_str().as_bytes());
        let path = format!("/{}", String::from_utf8_lossy(&names.join(&b'/')));
        if path.len() > 4095 {
            return Err("a path is longer than the limit of 4,095 bytes".into());
        }
        Ok(path)
    }
}

/// Gives the final user the files that have no other owner. If a later command may be what creates
/// that account, the files get a placeholder owner, which an added last step changes.
fn assign_default_owner(user: &str, is_newly_named: bool, steps: &mut Vec<Step>) {
    let is_known = |part: &str| part == "root" || part.parse::<u32>().is_ok();
    let may_be_missing = is_newly_named && !user.split(':').all(is_known);
    let mut account_comes_later = false;
    let mut deferred_paths = Vec::new();
    for step in steps.iter_mut().rev() {
        match &mut step.action {
            Action::Run(_) | Action::AddAccount(_) => account_comes_later = may_be_missing,
            Action::Copy(copy) if copy.owner != Owner::Default => {}
            Action::Copy(copy) if account_comes_later => {
                copy.owner = Owner::Deferred(user.into());
                deferred_paths.push(copy.target.clone());
            }
            Action::Copy(copy) => copy.owner = Owner::Named(user.into()),
        }
    }
    if !deferred_paths.is_empty() {
        let mut argv = shell_argv(include_str!("hand-over.sh"));
        argv.extend(["hand-over", &copy::PLACEHOLDER_ID.to_string(), user].map(str::to_owned));
        argv.extend(deferred_paths);
        steps.push(Step {
            title: format!("give the files to {user}"),
            action: Action::Run(Run {
                argv,
                ..Run::default()
            }),
        });
    }
}
