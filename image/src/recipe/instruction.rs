//! One line of a recipe, whichever format it came from.

use super::dialect::Dialect;
use super::location::{Location, one_line};
use super::packages::{self, Manager};
use super::shell::CommandLine;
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
    Run(RunArguments),
    Copy(Box<CopyArguments>),
    /// All values are expanded before any is set.
    Env(Vec<(Word, Word)>),
    /// The build arguments that have a value.
    Arg(Vec<(String, Word)>),
    User(Word),
    AddAccount(String),
    Workdir(Word, Dialect),
    Volume(Vec<Word>),
    Shell(Vec<String>),
    Entrypoint(CommandLine),
    Cmd(CommandLine),
    /// The text of an instruction.
    OnBuild(String),
}

#[derive(Clone, Debug)]
pub(super) struct RunArguments {
    pub command: CommandLine,
    /// The value of each `--mount`.
    pub mounts: Vec<Word>,
    pub is_offline: bool,
    /// Replaces the current user for this command alone.
    pub user: Option<String>,
    pub dialect: Dialect,
}

#[derive(Clone, Debug)]
pub(super) struct CopyArguments {
    pub sources: Vec<Word>,
    /// The name and the text of each here-document.
    pub texts: Vec<(String, Word)>,
    pub target: Word,
    pub from: Option<Word>,
    pub chown: Option<Word>,
    pub chmod: Option<Word>,
    pub excludes: Vec<Word>,
    pub keeps_parents: bool,
    /// Whether this is an `ADD`, which takes URLs and unpacks archives.
    pub is_add: bool,
    pub unpacks: Option<bool>,
    pub checksum: Option<Word>,
    pub dialect: Dialect,
}

impl CopyArguments {
    pub fn new(sources: Vec<Word>, target: Word, dialect: Dialect) -> Self {
        Self {
            sources,
            texts: Vec::new(),
            target,
            from: None,
            chown: None,
            chmod: None,
            excludes: Vec::new(),
            keeps_parents: false,
            is_add: false,
            unpacks: None,
            checksum: None,
            dialect,
        }
    }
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
            Ok(Kind::Run(RunArguments {
                command: CommandLine::Script(shell.clone()),
                mounts: Vec::new(),
                is_offline: false,
                user: None,
                dialect: Dialect::Toml,
            }))
        };
        Self::new("run", &shell, checked)
    }

    /// Copies a file, or a folder's contents, from the build's context.
    pub fn copy(source: String, target: String) -> Result<Self, Error> {
        let text = format!("{source} to {target}");
        let checked = check_path(&source).and(check_path(&target)).map(|()| {
            let sources = vec![Word::Literal(source)];
            Kind::Copy(CopyArguments::new(sources, Word::Literal(target), Dialect::Toml).into())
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

    /// Adds an account with a home and the right to use `sudo`, unless the image has it.
    pub fn add_account(name: String) -> Result<Self, Error> {
        let is_allowed =
            |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
        let is_name = name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
            && name.len() <= 32
            && name.chars().all(is_allowed);
        let kind = is_name.then(|| Kind::AddAccount(name.clone()));
        let checked = kind.ok_or_else(|| format!("{name:?} is not a name for an account"));
        Self::new("add the account", &name, checked)
    }

    /// Sets the program and the first arguments that run the commands of the current user.
    pub fn shell(argv: Vec<String>) -> Result<Self, Error> {
        let is_valid = !argv.is_empty() && argv.iter().all(|word| !word.contains('\0'));
        let checked = is_valid.then_some(Kind::Shell(argv));
        Self::new(
            "shell",
            "",
            checked.ok_or("it needs a program, and may hold no NUL".into()),
        )
    }

    /// Has a command run as, or files belong to, the user that is set at this point.
    #[must_use]
    pub fn by_current_user(mut self) -> Self {
        match &mut self.kind {
            Kind::Run(RunArguments { dialect, .. }) | Kind::Workdir(_, dialect) => {
                *dialect = Dialect::CurrentUser;
            }
            Kind::Copy(arguments) => arguments.dialect = Dialect::CurrentUser,
            _ => {}
        }
        self
    }

    /// Has a copy take its files from the tar archive at `path`, and not from the context.
    #[must_use]
    pub fn with_archive(mut self, path: &str) -> Self {
        if let Kind::Copy(arguments) = &mut self.kind {
            arguments.from = Some(Word::Literal(format!("root-archive:{path}")));
        }
        self
    }

    /// As [`by_current_user`](Self::by_current_user), for `USER` or `USER:GROUP` if one is given.
    #[must_use]
    pub fn by_user(mut self, user: Option<String>) -> Self {
        match &mut self.kind {
            Kind::Run(arguments) => arguments.user = user,
            Kind::Copy(arguments) => arguments.chown = user.map(Word::Literal),
            _ => {}
        }
        self.by_current_user()
    }

    /// Gives a copy's files this mode, which is written as for `chmod`.
    #[must_use]
    pub fn with_mode(mut self, mode: String) -> Self {
        if let Kind::Copy(arguments) = &mut self.kind {
            arguments.chmod = Some(Word::Literal(mode));
        }
        self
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
