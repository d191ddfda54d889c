//! Splits a Dockerfile into stages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::contents::Recipe;
use super::dockerfile_parser::lines::{self, Line};
use super::dockerfile_parser::{Parser, check_keyword};
use super::location::recipe_error;
use super::stage::Stage;
use super::variables::Variables;
use crate::error::Error;

const PLATFORM: &str = "linux/amd64";
const MAX_STAGES: usize = 100;

pub(super) fn parse(
    text: &str,
    file_name: &str,
    build_args: &BTreeMap<String, String>,
) -> Result<Recipe, Error> {
    let (lines, escape) = lines::split(text, file_name)?;
    let globals = platform_arguments().map_err(|problem| recipe_error(file_name, problem))?;
    let mut parser = Parser {
        escape,
        build_args: build_args.clone().into(),
        globals: globals.into(),
    };
    let mut stages: Vec<Stage> = Vec::new();
    let mut declared = BTreeSet::new();
    for line in &lines {
        let at_line = |problem: String| line.location.error(problem);
        if line.keyword == "FROM" {
            if stages.len() == MAX_STAGES {
                return Err(at_line(format!(
                    "a Dockerfile may have at most {MAX_STAGES} stages"
                )));
            }
            stages.push(parser.stage(line).map_err(at_line)?);
        } else if let Some(stage) = stages.last_mut() {
            stage
                .instructions
                .extend(parser.instruction(line, &mut declared)?);
        } else {
            parser.set_globals(line, &mut declared).map_err(at_line)?;
        }
    }
    let unused = build_args.keys().filter(|&name| !declared.contains(name));
    let note = |name| format!("the build argument {name} is unused; no ARG declares it");
    Ok(Recipe {
        stage: stages
            .pop()
            .ok_or_else(|| recipe_error(file_name, "it has no FROM"))?,
        earlier_stages: stages,
        notes: unused.map(note).collect(),
        ..Recipe::default()
    })
}

impl Parser {
    /// Reads a line before the first `FROM`.
    fn set_globals(&mut self, line: &Line, declared: &mut BTreeSet<String>) -> Result<(), String> {
        check_keyword(&line.keyword)?;
        if line.keyword != "ARG" {
            return Err(format!("{} comes before FROM; only ARG may", line.keyword));
        }
        for (name, value) in self.arguments(&line.arguments, declared)? {
            let value = value.expand(&self.globals)?;
            Arc::make_mut(&mut self.globals).set(&name, &value)?;
        }
        Ok(())
    }

    fn stage(&self, line: &Line) -> Result<Stage, String> {
        let expand = |text| self.word(text)?.expand(&self.globals);
        let (flags, rest) = lines::split_flags(&line.arguments, self.escape);
        let mut problem = None;
        for (flag, value) in flags {
            if flag != "--platform" {
                return Err(format!("FROM {flag} is not supported; remove it"));
            }
            let platform = expand(value)?;
            if !is_our_platform(&platform) {
                problem = Some(format!(
                    "FROM --platform={platform} is not supported; sandboxes are {PLATFORM}"
                ));
            }
        }
        let (image, name) = match lines::words(rest, self.escape)[..] {
            [image] => (image, None),
            [image, word, name] if word.eq_ignore_ascii_case("as") => (image, Some(name)),
            _ => return Err("FROM takes an image, and optionally AS and a name".into()),
        };
        let from = expand(image)?;
        if from.is_empty() {
            problem = Some(format!(
                "FROM {image} names no image; give the build argument a value"
            ));
        }
        Ok(Stage {
            from: Some(from),
            instructions: Vec::new(),
            name: name.map(str::to_ascii_lowercase),
            location: Some(line.location.clone()),
            problem,
            parser: Some(self.clone()),
        })
    }
}

/// `[linux/]ARCHITECTURE[/LEVEL]`, only `linux`, or nothing.
fn is_our_platform(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let mut parts = text.split('/').filter(|part| !part.is_empty()).peekable();
    parts.next_if_eq(&"linux");
    parts
        .next()
        .is_none_or(|architecture| ["amd64", "x86_64", "x86-64"].contains(&architecture))
        && parts.all(|level| ["v1", "v2", "v3", "v4"].contains(&level))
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
