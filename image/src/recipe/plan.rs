//! From instructions to steps.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::copy::{self, Copy, Owner};
use super::dialect::Dialect;
use super::instruction::{CopyArguments, Instruction, Kind, check_path, check_user};
use super::location::{Location, recipe_error};
use super::packages::Manager;
use super::shell::shell_argv;
use super::step::{Action, Settings, Step};
use super::variables::{Variables, Word};
use crate::error::Error;
use crate::paths::normalize;

const MAX_STEPS: usize = 200;

pub(super) fn plan(
    instructions: &[Instruction],
    base: &Settings,
) -> Result<(Vec<Step>, Settings), Error> {
    let mut planner =
        Planner::new(base).map_err(|problem| recipe_error("the base image", problem))?;
    let mut steps = Vec::new();
    for instruction in instructions {
        let location = &instruction.location;
        if let Some(action) = planner
            .apply(instruction)
            .map_err(|problem| location.error(problem))?
        {
            if steps.len() == MAX_STEPS {
                return Err(location.error(format!("a recipe may have at most {MAX_STEPS} steps")));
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
    let settings = Settings {
        env: planner.template_env.to_vec(),
        user: planner.user,
        workdir: planner.workdir,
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
}

impl Planner {
    fn new(base: &Settings) -> Result<Self, String> {
        let mut template_env = Variables::default();
        for (name, value) in &base.env {
            template_env.set(name, value)?;
        }
        Ok(Self {
            build_env: template_env.clone(),
            template_env,
            user: base.user.clone().filter(|user| !user.is_empty()),
            workdir: base.workdir.clone().filter(|path| !path.is_empty()),
        })
    }

    fn apply(&mut self, instruction: &Instruction) -> Result<Option<Action>, String> {
        let location = &instruction.location;
        match &instruction.kind {
            Kind::Packages(manager, packages) => {
                return Ok(Some(self.run(manager.argv(packages), None, Some(*manager))));
            }
            Kind::Run(argv, dialect) => {
                let user = self.user.clone().filter(|_| *dialect == Dialect::Docker);
                return Ok(Some(self.run(argv.clone(), user, None)));
            }
            Kind::Copy(arguments) => {
                return Ok(Some(Action::Copy(self.copy(arguments, location)?)));
            }
            Kind::Workdir(path, dialect) => {
                let path = self.absolute(&self.expand_path(path)?)?;
                self.workdir = Some(path.clone());
                let owner = match dialect {
                    Dialect::Toml => Owner::Default,
                    Dialect::Docker => self.user.clone().map_or(Owner::Root, Owner::Named),
                };
                if path != "/" {
                    return Ok(Some(Action::Copy(Copy::folder(&path, owner, location))));
                }
            }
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
        Ok(None)
    }

    fn run(&self, argv: Vec<String>, user: Option<String>, manager: Option<Manager>) -> Action {
        Action::Run {
            argv,
            settings: Settings {
                env: self.build_env.to_vec(),
                user,
                workdir: self.workdir.clone(),
            },
            manager,
        }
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
        let sources = arguments
            .sources
            .iter()
            .map(|source| self.expand_path(source));
        let mode = |word| copy::parse_mode(&self.expand(word)?);
        Ok(Copy {
            sources: sources.collect::<Result<_, _>>()?,
            into_folder: matches!(target.rsplit('/').next(), Some("" | "." | "..")),
            target: self.absolute(&target)?,
            owner: match (&arguments.chown, arguments.dialect) {
                (Some(owner), _) => Owner::Named(self.expand_user(owner)?),
                (None, Dialect::Toml) => Owner::Default,
                (None, Dialect::Docker) => Owner::Root,
            },
            mode: arguments.chmod.as_ref().map(mode).transpose()?,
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
            Action::Run { .. } => account_comes_later = may_be_missing,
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
            action: Action::Run {
                argv,
                settings: Settings::default(),
                manager: None,
            },
        });
    }
}
