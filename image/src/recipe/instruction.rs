//! One line of a recipe, whichever format it came from.

use super::dialect::Dialect;
use super::location::{Location, one_line};
use super::packages::{self, Manager};
use super::shell::shell_argv;
use super::variables::{Variables, Word};
use crate::error::Error;

/// One change that a recipe asks for.
///
/// An instruction from one of these constructors means what it does in a TOML recipe: commands run
/// as root, and files belong to the template's final user.
#[derive(Clone, Debug)]
pub struct Instruction {
    pub(super) location: Location,
    /// As the user would recognize it, such as `RUN make`.
    pub(super) text: String,
    pub(super) kind: Kind,
}

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Packages(Manager, Vec<String>),
    Run(Vec<String>, Dialect),
    Copy(Box<CopyArguments>),
    /// All values are expanded before any is set.
    Env(Vec<(Word, Word)>),
    /// The build arguments that have a value.
    Arg(Vec<(String, Word)>),
    User(Word),
    Workdir(Word, Dialect),
}

#[derive(Clone, Debug)]
pub(super) struct CopyArguments {
    pub sources: Vec<Word>,
    pub target: Word,
    pub chown: Option<Word>,
    pub chmod: Option<Word>,
    pub dialect: Dialect,
}

impl Instruction {
    /// Installs Debian packages. A string may name several, with spaces between.
    pub fn apt(packages: Vec<String>) -> Result<Self, Error> {
        let names = packages
            .iter()
            .flat_map(|names| names.split(' '))
            .filter(|name| !name.is_empty())
            .map(str::to_owned);
        Self::packages(Manager::Apt, names.collect())
    }

    /// Installs Python packages for the whole system.
    pub fn pip(packages: Vec<String>) -> Result<Self, Error> {
        Self::packages(Manager::Pip, packages)
    }

    /// Installs Node packages where code in any folder finds them.
    pub fn npm(packages: Vec<String>) -> Result<Self, Error> {
        Self::packages(Manager::Npm, packages)
    }

    /// Runs a shell command as root.
    pub fn run(shell: String) -> Result<Self, Error> {
        let checked = if shell.trim().is_empty() {
            Err("the command is empty".into())
        } else if shell.contains('\0') {
            Err("the command holds a NUL character".into())
        } else {
            Ok(Kind::Run(shell_argv(&shell), Dialect::Toml))
        };
        Self::new("run", &shell, checked)
    }

    /// Copies a file, or a folder's contents, from the build's context.
    pub fn copy(source: String, target: String) -> Result<Self, Error> {
        let text = format!("{source} to {target}");
        let checked = check_path(&source).and(check_path(&target)).map(|()| {
            Kind::Copy(Box::new(CopyArguments {
                sources: vec![Word::Literal(source)],
                target: Word::Literal(target),
                chown: None,
                chmod: None,
                dialect: Dialect::Toml,
            }))
        });
        Self::new("copy", &text, checked)
    }

    /// Sets a variable. In its value, `$NAME` and `${NAME}` stand for variables that are set already.
    pub fn env(name: String, value: String) -> Result<Self, Error> {
        let checked = Variables::default().set(&name, &value);
        let pair = (Word::Literal(name.clone()), Word::Plain(value));
        Self::new("env", &name, checked.map(|()| Kind::Env(vec![pair])))
    }

    /// Sets the template's user: `USER` or `USER:GROUP`, by name or number.
    pub fn user(user: String) -> Result<Self, Error> {
        let checked = check_user(&user).map(|()| Kind::User(Word::Literal(user.clone())));
        Self::new("user", &user, checked)
    }

    /// Sets the working folder, and makes it if it is missing.
    pub fn workdir(path: String) -> Result<Self, Error> {
        let kind = Kind::Workdir(Word::Literal(path.clone()), Dialect::Toml);
        Self::new("workdir", &path, check_path(&path).map(|()| kind))
    }

    fn packages(manager: Manager, packages: Vec<String>) -> Result<Self, Error> {
        let packages: Vec<_> = packages.iter().map(|name| name.trim().to_owned()).collect();
        let text = packages.join(" ");
        let checked = packages::check_names(&packages).map(|()| Kind::Packages(manager, packages));
        Self::new(manager.name(), &text, checked)
    }

    fn new(name: &str, arguments: &str, kind: Result<Kind, String>) -> Result<Self, Error> {
        let location = Location {
            name: name.to_owned(),
            line: None,
        };
        Ok(Self {
            kind: kind.map_err(|problem| location.error(problem))?,
            text: format!("{name} {arguments}"),
            location,
        })
    }

    pub(super) fn title(&self) -> String {
        let words: Vec<_> = self
            .text
            .split_whitespace()
            .take(60)
            .map(mask_credentials)
            .collect();
        let text = one_line(&words.join(" "), 60);
        match self.location.line {
            Some(line) => format!("{text} (line {line})"),
            None => text,
        }
    }
}

/// Titles end up in logs, and a URL may hold a password.
fn mask_credentials(word: &str) -> String {
    word.split_once("://")
        .and_then(|(scheme, rest)| {
            let at = rest.split('/').next()?.rfind('@')?;
            Some(format!("{scheme}://***{}", &rest[at..]))
        })
        .unwrap_or_else(|| word.into())
}

pub(super) fn check_path(path: &str) -> Result<(), String> {
    if path.is_empty() {
        Err("a path is empty".into())
    } else if path.contains(char::is_control) {
        Err(format!("the path {path:?} holds a control character"))
    } else if path == "~" || path.starts_with("~/") {
        Err(format!(
            "the ~ in {path:?} would not be expanded; write the folder's full name"
        ))
    } else {
        Ok(())
    }
}

pub(super) fn check_user(user: &str) -> Result<(), String> {
    let is_name = |part: &str| {
        let is_forbidden = |c: char| c.is_whitespace() || c.is_control() || c == '/';
        !part.is_empty() && !part.starts_with('-') && !part.contains(is_forbidden)
    };
    if user.split(':').count() > 2 || !user.split(':').all(is_name) {
        return Err(format!(
            "{user:?} is not USER or USER:GROUP, by name or number"
        ));
    }
    Ok(())
}
