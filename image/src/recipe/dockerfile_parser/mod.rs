//! Reads the instructions of a Dockerfile.

mod files;
pub(super) mod lines;
mod run;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::lines::Line;
use super::dialect::Dialect;
use super::instruction::{Instruction, Kind};
use super::location::{Location, one_line};
use super::shell::CommandLine;
use super::text;
use super::variables::{Variables, Word};
use crate::error::Error;

const INSTRUCTIONS: [&str; 18] = [
    "ADD",
    "ARG",
    "CMD",
    "COPY",
    "ENTRYPOINT",
    "ENV",
    "EXPOSE",
    "FROM",
    "HEALTHCHECK",
    "LABEL",
    "MAINTAINER",
    "ONBUILD",
    "RUN",
    "SHELL",
    "STOPSIGNAL",
    "USER",
    "VOLUME",
    "WORKDIR",
];

/// Reads the instructions within a stage.
#[derive(Clone, Debug)]
pub(super) struct Parser {
    pub escape: char,
    pub build_args: Arc<BTreeMap<String, String>>,
    /// The arguments from before the first `FROM`.
    pub globals: Arc<Variables>,
}

impl Parser {
    /// Reads the `ONBUILD` instructions of a stage's source.
    pub(super) fn triggers(&self, texts: &[String]) -> Result<Vec<Instruction>, Error> {
        let location = Location {
            name: "the source's ONBUILD".into(),
            line: None,
        };
        let mut instructions = Vec::new();
        for text in texts {
            for mut line in lines::split(text, &location.name)?.0 {
                line.location = location.clone();
                check_trigger(&line.keyword).map_err(|problem| location.error(problem))?;
                instructions.extend(self.instruction(&line, &mut BTreeSet::new())?);
            }
        }
        Ok(instructions)
    }

    /// Adds the names of any build arguments to `declared`.
    pub(super) fn instruction(
        &self,
        line: &Line,
        declared: &mut BTreeSet<String>,
    ) -> Result<Option<Instruction>, Error> {
        let kind = self
            .kind(line, declared)
            .map_err(|problem| line.location.error(problem))?;
        Ok(kind.map(|kind| Instruction {
            location: line.location.clone(),
            text: format!("{} {}", line.keyword, line.arguments),
            kind,
        }))
    }

    fn kind(&self, line: &Line, declared: &mut BTreeSet<String>) -> Result<Option<Kind>, String> {
        let keyword = line.keyword.as_str();
        let arguments = line.arguments.as_str();
        check_keyword(keyword)?;
        Ok(Some(match keyword {
            "EXPOSE" | "HEALTHCHECK" | "LABEL" | "MAINTAINER" | "STOPSIGNAL" => return Ok(None),
            "CMD" => Kind::Cmd(command_line(arguments)?),
            "ENTRYPOINT" => Kind::Entrypoint(command_line(arguments)?),
            _ if arguments.is_empty() => return Err(format!("{keyword} needs an argument")),
            "ADD" | "COPY" => self.copy(line)?,
            "ARG" => Kind::Arg(self.arguments(arguments, declared)?),
            "ENV" => self.env(arguments)?,
            "ONBUILD" => {
                check_trigger(&lines::first_word(arguments).0.to_ascii_uppercase())?;
                Kind::OnBuild(line.with_heredocs(arguments))
            }
            "RUN" => self.run(line)?,
            "SHELL" => match lines::json_list(arguments)? {
                Some(argv) if !argv.is_empty() => Kind::Shell(argv),
                _ => return Err(r#"SHELL takes a JSON list, such as ["bash", "-c"]"#.into()),
            },
            "USER" => Kind::User(self.word(arguments)?),
            "VOLUME" => Kind::Volume(self.paths(arguments)?),
            _ => Kind::Workdir(self.word(arguments)?, Dialect::Docker),
        }))
    }

    pub(super) fn word(&self, text: &str) -> Result<Word, String> {
        Word::docker(text, self.escape)
    }

    /// A JSON list, or else words with spaces between them.
    fn paths(&self, text: &str) -> Result<Vec<Word>, String> {
        match lines::json_list(text)? {
            Some(paths) => paths.iter().map(|path| self.word(path)).collect(),
            None => lines::words(text, self.escape)
                .into_iter()
                .map(|path| self.word(path))
                .collect(),
        }
    }

    /// The arguments of an `ARG` that have a value.
    pub(super) fn arguments(
        &self,
        text: &str,
        declared: &mut BTreeSet<String>,
    ) -> Result<Vec<(String, Word)>, String> {
        let mut pairs = Vec::new();
        for word in lines::words(text, self.escape) {
            let (name, default) = match word.split_once('=') {
                Some((name, default)) => (name, Some(self.word(default)?)),
                None => (word, None),
            };
            Variables::default().set(name, "")?;
            declared.insert(name.to_owned());
            let given = self.build_args.get(name).cloned().map(Word::Literal);
            let global = self.globals.values.get(name).cloned().map(Word::Literal);
            pairs.extend(
                given
                    .or(default)
                    .or(global)
                    .map(|value| (name.to_owned(), value)),
            );
        }
        Ok(pairs)
    }

    fn env(&self, arguments: &str) -> Result<Kind, String> {
        let words = lines::words(arguments, self.escape);
        let pair = |(name, value)| Ok((self.word(name)?, self.word(value)?));
        if words.first().is_some_and(|first| !first.contains('=')) {
            return match lines::first_word(arguments) {
                (name, "") => Err(format!("ENV {name} has no value; write NAME=VALUE")),
                (name, value) if value == "=" || value.starts_with("= ") => Err(format!(
                    "ENV {name} has spaces around its =; write NAME=VALUE"
                )),
                name_and_value => Ok(Kind::Env(vec![pair(name_and_value)?])),
            };
        }
        words
            .into_iter()
            .map(|word| match word.split_once('=') {
                Some(name_and_value) => pair(name_and_value),
                None => Err(format!(
                    "{word:?} is not NAME=VALUE; put a value that has spaces in quotes"
                )),
            })
            .collect::<Result<_, String>>()
            .map(Kind::Env)
    }
}

pub(super) fn check_keyword(keyword: &str) -> Result<(), String> {
    if INSTRUCTIONS.contains(&keyword) {
        return Ok(());
    }
    let hint = text::suggest(keyword, &INSTRUCTIONS);
    Err(format!(
        "unknown instruction {:?}; {hint}",
        one_line(keyword, 40)
    ))
}

fn check_trigger(keyword: &str) -> Result<(), String> {
    if ["FROM", "MAINTAINER", "ONBUILD"].contains(&keyword) {
        return Err(format!("{keyword} can't follow ONBUILD"));
    }
    check_keyword(keyword)
}

fn command_line(text: &str) -> Result<CommandLine, String> {
    Ok(match lines::json_list(text)? {
        Some(words) => CommandLine::Words(words),
        None if text.is_empty() => CommandLine::Words(Vec::new()),
        None => CommandLine::Script(text.into()),
    })
}
