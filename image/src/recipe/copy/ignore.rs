//! The rules of a `.dockerignore` file or of `--exclude`.

use std::path::Path;

use crate::error::Error;
use crate::recipe::location::Location;
use crate::recipe::pattern::Pattern;
use crate::recipe::text;

/// The last rule that matches a path decides.
#[derive(Default)]
pub(super) struct DockerIgnore(Vec<Rule>);

struct Rule {
    pattern: Pattern,
    /// The text before the first wildcard.
    literal_prefix: String,
    is_exception: bool,
}

impl DockerIgnore {
    pub fn load(path: &Path) -> Result<Self, Error> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut ignore = Self::default();
        for (line, number) in text::decode(&text::read(path)?, &name)?.lines().zip(1..) {
            if !line.starts_with('#') {
                ignore
                    .add(line)
                    .map_err(|problem| Location::line(&name, number).error(problem))?;
            }
        }
        Ok(ignore)
    }

    pub fn add(&mut self, rule: &str) -> Result<(), String> {
        let exception = rule.trim().strip_prefix('!');
        let mut parts = Vec::new();
        for part in exception.unwrap_or(rule).trim().split('/') {
            match part {
                "" | "." => {}
                ".." if parts.last().is_some_and(|&last| last != "..") => drop(parts.pop()),
                _ => parts.push(part),
            }
        }
        if parts.is_empty() {
            return Ok(());
        }
        let text = parts.join("/");
        let literal_prefix = text.split(['*', '?', '[', '\\']).next().unwrap_or_default();
        self.0.push(Rule {
            pattern: Pattern::new(&text)?,
            literal_prefix: literal_prefix.to_owned(),
            is_exception: exception.is_some(),
        });
        Ok(())
    }

    pub fn excludes(&self, path: &Path) -> bool {
        let path = path.to_string_lossy();
        let applies = |rule: &&Rule| {
            path.starts_with(&rule.literal_prefix) && rule.pattern.matches_path_or_parent(&path)
        };
        !path.is_empty()
            && self
                .0
                .iter()
                .rfind(applies)
                .is_some_and(|rule| !rule.is_exception)
    }

    /// Whether an excluded folder must be searched for exceptions.
    pub fn may_have_exceptions_in(&self, folder: &Path) -> bool {
        let folder = format!("{}/", folder.to_string_lossy());
        let overlaps = |literal_prefix: &str| {
            literal_prefix.starts_with(&folder) || folder.starts_with(literal_prefix)
        };
        self.0
            .iter()
            .any(|rule| rule.is_exception && overlaps(&rule.literal_prefix))
    }
}
