//! Wildcards, and the `.dockerignore` file that is made of them.

use std::ops::RangeInclusive;
use std::path::Path;

use crate::error::Error;
use crate::recipe::location::Location;
use crate::recipe::text;

pub(super) struct Pattern(Vec<Token>);

enum Token {
    /// `?`, `[a-z]` or `[^a-z]`. None of them matches a slash.
    Class {
        negated: bool,
        ranges: Vec<RangeInclusive<char>>,
    },
    Literal(char),
    /// `*`: anything within one name.
    AnyInName,
    /// `**/`: any number of whole folders.
    AnyFolders,
    /// `**` at the end.
    AnySuffix,
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self, String> {
        let malformed = || format!("the pattern {text:?} has an unfinished [ or \\");
        let mut input = text.chars().peekable();
        let mut tokens = Vec::new();
        while let Some(c) = input.next() {
            tokens.push(match c {
                '*' if input.next_if_eq(&'*').is_some() => {
                    input.next_if_eq(&'/');
                    if input.peek().is_some() {
                        Token::AnyFolders
                    } else {
                        Token::AnySuffix
                    }
                }
                '*' => Token::AnyInName,
                '?' => Token::Class {
                    negated: true,
                    ranges: Vec::new(),
                },
                '[' => {
                    let negated = input.next_if_eq(&'^').is_some();
                    let mut ranges = Vec::new();
                    while ranges.is_empty() || input.next_if_eq(&']').is_none() {
                        let low = next_unescaped(&mut input).ok_or_else(malformed)?;
                        let high = match input.next_if_eq(&'-') {
                            Some(_) => next_unescaped(&mut input).ok_or_else(malformed)?,
                            None => low,
                        };
                        ranges.push(low..=high);
                    }
                    Token::Class { negated, ranges }
                }
                '\\' => Token::Literal(input.next().ok_or_else(malformed)?),
                _ => Token::Literal(c),
            });
        }
        Ok(Self(tokens))
    }

    /// Whether it matches the path, or a folder above it. It never backtracks.
    pub fn matches_path_or_parent(&self, path: &str) -> bool {
        let path: Vec<char> = path.chars().collect();
        // `reached[n]` is whether the tokens so far can match the path's first `n` characters.
        let mut reached = vec![false; path.len() + 1];
        reached[0] = true;
        for token in &self.0 {
            let mut next = vec![false; reached.len()];
            next[0] = reached[0]
                && matches!(
                    token,
                    Token::AnyInName | Token::AnyFolders | Token::AnySuffix
                );
            let mut reached_earlier = false;
            for (at, &c) in path.iter().enumerate() {
                reached_earlier |= reached[at];
                next[at + 1] = match token {
                    Token::Literal(wanted) => reached[at] && c == *wanted,
                    Token::Class { negated, ranges } => {
                        reached[at]
                            && c != '/'
                            && ranges.iter().any(|range| range.contains(&c)) != *negated
                    }
                    Token::AnyInName => reached[at + 1] || (next[at] && c != '/'),
                    Token::AnyFolders => reached[at + 1] || (reached_earlier && c == '/'),
                    Token::AnySuffix => reached[at + 1] || reached_earlier,
                };
            }
            if !next.contains(&true) {
                return false;
            }
            reached = next;
        }
        (0..=path.len()).any(|at| reached[at] && path.get(at).is_none_or(|&c| c == '/'))
    }
}

fn next_unescaped(input: &mut impl Iterator<Item = char>) -> Option<char> {
    match input.next()? {
        '\\' => input.next(),
        c => Some(c),
    }
}

/// The rules of a `.dockerignore`. The last rule that matches a path decides.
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
        let mut rules = Vec::new();
        for (line, number) in text::decode(&text::read(path)?, &name)?.lines().zip(1..) {
            let exception = line.trim().strip_prefix('!');
            let mut parts = Vec::new();
            for part in exception.unwrap_or(line).trim().split('/') {
                match part {
                    "" | "." => {}
                    ".." if parts.last().is_some_and(|&last| last != "..") => drop(parts.pop()),
                    _ => parts.push(part),
                }
            }
            if line.starts_with('#') || parts.is_empty() {
                continue;
            }
            let text = parts.join("/");
            rules.push(Rule {
                pattern: Pattern::new(&text)
                    .map_err(|problem| Location::line(&name, number).error(problem))?,
                literal_prefix: text
                    .split(['*', '?', '[', '\\'])
                    .next()
                    .unwrap_or_default()
                    .to_owned(),
                is_exception: exception.is_some(),
            });
        }
        Ok(Self(rules))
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
