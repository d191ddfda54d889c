//! From instructions to steps.

use super::copy::{self, Owner};
use super::instruction::{CopyWords, Dialect, Kind, check_path, check_user, shell_argv};
use super::variables::{Variables, Word};
use super::{Action, Copy, Instruction, Manager, Place, Settings, Step, fault};
use crate::Error;

const MAX_STEPS: usize = 200;

pub(super) fn plan(
    instructions: &[Instruction],
    base: &Settings,
) -> Result<(Vec<Step>, Settings), Error> {
    let mut state = State::new(base).map_err(|problem| fault("the base image", problem))?;
    let mut steps = Vec::new();
    for instruction in instructions {
        let place = &instruction.place;
        if let Some(action) = state
            .apply(instruction)
            .map_err(|problem| place.fault(problem))?
        {
            if steps.len() == MAX_STEPS {
                return Err(place.fault(format!("a recipe may have at most {MAX_STEPS} steps")));
            }
            let title = instruction.title();
            steps.push(Step { title, action });
        }
    }
    if let Some(user) = &state.user {
        give_files_to(user, state.user != base.user, &mut steps);
    }
    let settings = Settings {
        env: state.kept.list,
        user: state.user,
        workdir: state.workdir,
    };
    Ok((steps, settings))
}

struct State {
    /// The variables that the template keeps.
    kept: Variables,
    /// Those and the build arguments. Of two with one name, the later counts.
    visible: Variables,
    user: Option<String>,
    workdir: Option<String>,
}

impl State {
    fn new(base: &Settings) -> Result<Self, String> {
        let mut kept = Variables::default();
        (base.env.iter()).try_for_each(|(name, value)| kept.set(name, value))?;
        Ok(Self {
            visible: kept.clone(),
            kept,
            user: base.user.clone().filter(|user| !user.is_empty()),
            workdir: base.workdir.clone().filter(|path| !path.is_empty()),
        })
    }

    fn apply(&mut self, instruction: &Instruction) -> Result<Option<Action>, String> {
        let place = &instruction.place;
        match &instruction.kind {
            Kind::Packages(manager, packages) => {
                return Ok(Some(self.run(manager.argv(packages), None, Some(*manager))));
            }
            Kind::Run(argv, dialect) => {
                let user = self.user.clone().filter(|_| *dialect == Dialect::Docker);
                return Ok(Some(self.run(argv.clone(), user, None)));
            }
            Kind::Copy(words) => return Ok(Some(Action::Copy(self.copy(words, place)?))),
            Kind::Workdir(path, dialect) => {
                let path = self.absolute(&self.path(path)?)?;
                self.workdir = Some(path.clone());
                let owner = match dialect {
                    Dialect::Toml => Owner::Usual,
                    Dialect::Docker => self.user.clone().map_or(Owner::Root, Owner::Named),
                };
                let make = || Action::Copy(Copy::folder(&path, owner, place));
                return Ok((path != "/").then(make));
            }
            Kind::Env(pairs) => {
                let mut new = Variables::default();
                for (name, value) in pairs {
                    new.set(&self.expand(name)?, &self.expand(value)?)?;
                }
                for (name, value) in &new.list {
                    self.kept.set(name, value)?;
                    self.visible.set(name, value)?;
                }
            }
            Kind::Arg(pairs) => {
                for (name, value) in pairs {
                    self.visible.set(name, &self.expand(value)?)?;
                }
            }
            Kind::User(user) => self.user = Some(self.account(user)?),
        }
        Ok(None)
    }

    fn run(&self, argv: Vec<String>, user: Option<String>, manager: Option<Manager>) -> Action {
        let settings = Settings {
            env: self.visible.list.clone(),
            user,
            workdir: self.workdir.clone(),
        };
        Action::Run {
            argv,
            settings,
            manager,
        }
    }

    fn copy(&self, words: &CopyWords, place: &Place) -> Result<Copy, String> {
        let target = self.path(&words.target)?;
        // Without a working folder, sandboxes start in a home that is not known yet.
        if words.dialect == Dialect::Toml && self.workdir.is_none() && !target.starts_with('/') {
            return Err(format!(
                "the target {target:?} must start with /, unless you set workdir"
            ));
        }
        let sources = words.sources.iter().map(|source| self.path(source));
        let mode = |word| copy::parse_mode(&self.expand(word)?);
        Ok(Copy {
            sources: sources.collect::<Result<_, _>>()?,
            into_folder: matches!(target.rsplit('/').next(), Some("" | "." | "..")),
            target: self.absolute(&target)?,
            owner: match (&words.chown, words.dialect) {
                (Some(owner), _) => Owner::Named(self.account(owner)?),
                (None, Dialect::Toml) => Owner::Usual,
                (None, Dialect::Docker) => Owner::Root,
            },
            mode: words.chmod.as_ref().map(mode).transpose()?,
            dialect: words.dialect,
            place: place.clone(),
        })
    }

    fn expand(&self, word: &Word) -> Result<String, String> {
        word.expand(&self.visible)
    }

    fn account(&self, word: &Word) -> Result<String, String> {
        let user = self.expand(word)?;
        check_user(&user).map(|()| user)
    }

    fn path(&self, word: &Word) -> Result<String, String> {
        let path = self.expand(word)?;
        check_path(&path).map(|()| path)
    }

    /// Takes a path in the image from the working folder, and removes `.` and `..`.
    fn absolute(&self, path: &str) -> Result<String, String> {
        let start = self.workdir.as_deref().filter(|_| !path.starts_with('/'));
        let mut parts = Vec::new();
        for part in start.unwrap_or_default().split('/').chain(path.split('/')) {
            match part {
                "" | "." => {}
                ".." => drop(parts.pop()),
                _ => parts.push(part),
            }
        }
        let path = format!("/{}", parts.join("/"));
        match path.len() < 4096 {
            true => Ok(path),
            false => Err("a path is longer than the limit of 4,095 bytes".into()),
        }
    }
}

/// Gives the final user the files that have no other owner. A later command may be what makes a
/// newly named account, so then a last step hands them over.
fn give_files_to(user: &str, is_newly_named: bool, steps: &mut Vec<Step>) {
    let is_known = |part: &str| part == "root" || part.parse::<u32>().is_ok();
    let may_be_missing = is_newly_named && !user.split(':').all(is_known);
    let mut account_comes_later = false;
    let mut waiting = Vec::new();
    for step in steps.iter_mut().rev() {
        match &mut step.action {
            Action::Run { .. } => account_comes_later = may_be_missing,
            Action::Copy(copy) if copy.owner != Owner::Usual => {}
            Action::Copy(copy) if account_comes_later => {
                copy.owner = Owner::Awaited(user.into());
                waiting.push(copy.target.clone());
            }
            Action::Copy(copy) => copy.owner = Owner::Named(user.into()),
        }
    }
    if !waiting.is_empty() {
        let mut argv = shell_argv(include_str!("hand-over.sh"));
        argv.extend(["hand-over", &copy::STAND_IN.to_string(), user].map(str::to_owned));
        argv.extend(waiting);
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
