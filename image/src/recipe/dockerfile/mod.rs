//! A Dockerfile of one stage, as a recipe.

mod lines;

use std::collections::{BTreeMap, BTreeSet};

use self::lines::Line;
use super::contents::Recipe;
use super::dialect::Dialect;
use super::instruction::{CopyArguments, Instruction, Kind};
use super::location::{one_line, recipe_error};
use super::shell::shell_argv;
use super::text;
use super::variables::{Variables, Word};
use crate::error::Error;

const SUPPORTED: [&str; 7] = ["FROM", "RUN", "COPY", "ENV", "WORKDIR", "USER", "ARG"];
const PLATFORM: &str = "linux/amd64";
const MULTI_STAGE_HINT: &str = "build that stage as a template of its own, or join the stages";

pub(super) fn parse(
    text: &str,
    file_name: &str,
    build_args: &BTreeMap<String, String>,
) -> Result<Recipe, Error> {
    let (lines, escape) = lines::split(text, file_name)?;
    let mut parser = Parser {
        recipe: Recipe::default(),
        escape,
        build_args,
        declared: BTreeSet::new(),
        globals: platform_arguments().map_err(|problem| recipe_error(file_name, problem))?,
    };
    for line in lines {
        if let Some(kind) = parser
            .parse_line(&line)
            .map_err(|problem| line.location.error(problem))?
        {
            parser.recipe.instructions.push(Instruction {
                location: line.location,
                text: format!("{} {}", line.keyword, line.arguments),
                kind,
            });
        }
    }
    let mut recipe = parser.recipe;
    if recipe.from.is_none() {
        return Err(recipe_error(file_name, "it has no FROM"));
    }
    let unused = build_args
        .keys()
        .filter(|&name| !parser.declared.contains(name));
    let note = |name| format!("the build argument {name} is unused; no ARG declares it");
    recipe.notes.extend(unused.map(note));
    Ok(recipe)
}

fn platform_arguments() -> Result<Variables, String> {
    let mut variables = Variables::default();
    for prefix in ["BUILD", "TARGET"] {
        for (name, value) in [
            ("PLATFORM", PLATFORM),
            ("OS", "linux"),
            ("ARCH", "amd64"),
            ("VARIANT", ""),
        ] {
            variables.set(&format!("{prefix}{name}"), value)?;
        }
    }
    Ok(variables)
}

struct Parser<'a> {
    recipe: Recipe,
    escape: char,
    build_args: &'a BTreeMap<String, String>,
    declared: BTreeSet<String>,
    /// The arguments from before FROM.
    globals: Variables,
}

impl Parser<'_> {
    fn parse_line(&mut self, line: &Line) -> Result<Option<Kind>, String> {
        let keyword = line.keyword.as_str();
        let arguments = line.arguments.as_str();
        let unsupported = |hint: &str| Err(format!("{keyword} is not supported; {hint}"));
        let mut ignore = |why: &str| {
            let number = line.location.line.unwrap_or_default();
            self.recipe
                .notes
                .push(format!("line {number}: {keyword} is ignored; {why}"));
            Ok(None)
        };
        match keyword {
            "LABEL" | "MAINTAINER" | "EXPOSE" => Ok(None),
            "CMD" => ignore("name a service to start one"),
            "HEALTHCHECK" => ignore("give the service a port or a ready command"),
            "STOPSIGNAL" => ignore("a sandbox is stopped as a whole"),
            "ADD" => unsupported("use COPY, and RUN to download or unpack"),
            "ENTRYPOINT" => unsupported("remove it, and name a service to start one"),
            "SHELL" => {
                unsupported(r#"name the shell in each step, as in RUN ["bash", "-c", "..."]"#)
            }
            "ONBUILD" => unsupported("put the instruction in the recipe that builds on this one"),
            "VOLUME" => unsupported("remove it, since each sandbox has a writable disk of its own"),
            _ if !SUPPORTED.contains(&keyword) => {
                let hint = text::suggest(keyword, &SUPPORTED);
                Err(format!(
                    "unknown instruction {:?}; {hint}",
                    one_line(keyword, 40)
                ))
            }
            _ if arguments.is_empty() => Err(format!("{keyword} needs an argument")),
            "FROM" => self.set_base(arguments).map(|()| None),
            "ARG" => self.arg(arguments),
            _ if self.recipe.from.is_none() => {
                Err(format!("{keyword} comes before FROM; only ARG may"))
            }
            "RUN" => self.run(line).map(Some),
            "COPY" => self.copy(line).map(Some),
            "ENV" => self.env(arguments).map(Some),
            "USER" => Ok(Some(Kind::User(self.word(arguments)?))),
            _ => Ok(Some(Kind::Workdir(self.word(arguments)?, Dialect::Docker))),
        }
    }

    fn word(&self, text: &str) -> Result<Word, String> {
        Word::docker(text, self.escape)
    }

    fn set_base(&mut self, arguments: &str) -> Result<(), String> {
        if self.recipe.from.is_some() {
            return Err(format!(
                "a second FROM is not supported; {MULTI_STAGE_HINT}"
            ));
        }
        let expand = |text| self.word(text)?.expand(&self.globals);
        let (flags, rest) = split_flags(arguments);
        for (flag, value) in flags {
            if flag != "--platform" {
                return Err(format!("FROM {flag} is not supported; remove it"));
            }
            let platform = expand(value)?;
            if platform != PLATFORM {
                return Err(format!(
                    "FROM --platform={platform} is not supported; sandboxes are {PLATFORM}"
                ));
            }
        }
        let image = match rest.split_whitespace().collect::<Vec<_>>()[..] {
            [image] => image,
            [image, word, _] if word.eq_ignore_ascii_case("as") => image,
            _ => return Err("FROM takes an image, and optionally AS and a name".into()),
        };
        let from = expand(image)?;
        if from.is_empty() {
            return Err(format!(
                "FROM {image} names no image; give the build argument a value"
            ));
        }
        self.recipe.from = Some(from);
        Ok(())
    }

    fn arg(&mut self, arguments: &str) -> Result<Option<Kind>, String> {
        let mut pairs = Vec::new();
        for word in lines::words(arguments, self.escape) {
            let (name, default) = match word.split_once('=') {
                Some((name, default)) => (name, Some(self.word(default)?)),
                None => (word, None),
            };
            Variables::default().set(name, "")?;
            self.declared.insert(name.to_owned());
            let given = self.build_args.get(name).cloned().map(Word::Literal);
            let global = self.globals.values.get(name).cloned().map(Word::Literal);
            match given.or(default).or(global) {
                Some(value) if self.recipe.from.is_some() => pairs.push((name.to_owned(), value)),
                Some(value) => self.globals.set(name, &value.expand(&self.globals)?)?,
                None => {}
            }
        }
        if pairs.is_empty() {
            return Ok(None);
        }
        Ok(Some(Kind::Arg(pairs)))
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

    fn run(&self, line: &Line) -> Result<Kind, String> {
        let (flags, command) = split_flags(&line.arguments);
        if let Some((flag, _)) = flags.first() {
            let hint = match *flag {
                "--mount" => "remove a cache mount, and COPY what the step reads",
                "--network" => {
                    "remove it, since the build's allow rules decide what a step reaches"
                }
                _ => "remove it",
            };
            return Err(format!("RUN {flag} is not supported; {hint}"));
        }
        let is_only_heredoc = command.starts_with("<<")
            && !command
                .trim_start_matches(['<', '-', ' '])
                .contains(char::is_whitespace);
        let argv = match (lines::json_list(command)?, &line.heredocs[..]) {
            (Some(argv), _) if argv.is_empty() => return Err("RUN needs a command".into()),
            (Some(argv), _) => argv,
            (None, [script]) if is_only_heredoc => heredoc_argv(&script.body),
            (None, heredocs) => {
                let mut script = command.to_owned();
                for heredoc in heredocs {
                    script.extend(["\n", &heredoc.body, &heredoc.delimiter]);
                }
                shell_argv(&script)
            }
        };
        Ok(Kind::Run(argv, Dialect::Docker))
    }

    fn copy(&self, line: &Line) -> Result<Kind, String> {
        if !line.heredocs.is_empty() {
            return Err("COPY from a heredoc is not supported; use RUN cat <<EOF >FILE".into());
        }
        let (flags, rest) = split_flags(&line.arguments);
        let mut chown = None;
        let mut chmod = None;
        for (flag, value) in flags {
            match flag {
                "--chown" | "--chmod" if value.is_empty() => {
                    return Err(format!("COPY {flag} needs a value, after ="));
                }
                "--chown" => chown = Some(self.word(value)?),
                "--chmod" => chmod = Some(self.word(value)?),
                // It only changes how Docker caches.
                "--link" => {}
                "--from" => {
                    return Err(format!("COPY --from is not supported; {MULTI_STAGE_HINT}"));
                }
                _ => {
                    return Err(format!(
                        "COPY {flag} is not supported; use --chown, --chmod or --link"
                    ));
                }
            }
        }
        let paths = lines::json_list(rest)?;
        let paths = match &paths {
            Some(paths) => paths.iter().map(String::as_str).collect(),
            None => lines::words(rest, self.escape),
        };
        let mut sources = paths
            .into_iter()
            .map(|path| self.word(path))
            .collect::<Result<Vec<_>, _>>()?;
        let target = sources.pop().filter(|_| !sources.is_empty());
        Ok(Kind::Copy(Box::new(CopyArguments {
            target: target.ok_or("COPY needs a source and a target")?,
            sources,
            chown,
            chmod,
            dialect: Dialect::Docker,
        })))
    }
}

/// Runs a heredoc as a script. One that starts with `#!` is first written to a file.
fn heredoc_argv(script: &str) -> Vec<String> {
    if !script.starts_with("#!") {
        return shell_argv(script);
    }
    let mut argv = shell_argv(
        r#"set -e; file=$(mktemp); trap 'rm -f "$file"' EXIT; printf %s "$1" >"$file"; chmod +x "$file"; "$file""#,
    );
    argv.extend(["heredoc", script].map(str::to_owned));
    argv
}

/// The leading `--name=value` words, and the rest.
fn split_flags(mut arguments: &str) -> (Vec<(&str, &str)>, &str) {
    let mut flags = Vec::new();
    while arguments.starts_with("--") {
        let (flag, rest) = lines::first_word(arguments);
        flags.push(flag.split_once('=').unwrap_or((flag, "")));
        arguments = rest;
    }
    (flags, arguments)
}
