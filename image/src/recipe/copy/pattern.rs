//! Wildcards, and the `.dockerignore` file that is made of them.

use std::ops::RangeInclusive;
use std::path::Path;

use super::super::{Place, text};
use crate::Error;

pub(super) struct Pattern(Vec<Token>);

enum Token {
    /// `?`, `[a-z]` or `[^a-z]`. None of them matches a slash.
    Class {
        negated: bool,
        ranges: Vec<RangeInclusive<char>>,
    },
    Exactly(char),
    /// `*`: anything within one name.
    Name,
    /// `**/`: any number of whole folders.
    Folders,
    /// `**` at the end.
    Rest,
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
                    input.peek().map_or(Token::Rest, |_| Token::Folders)
                }
                '*' => Token::Name,
                '?' => Token::Class {
                    negated: true,
                    ranges: Vec::new(),
                },
                '[' => {
                    let negated = input.next_if_eq(&'^').is_some();
                    let mut ranges = Vec::new();
                    while ranges.is_empty() || input.next_if_eq(&']').is_none() {
                        let low = unescaped(&mut input).ok_or_else(malformed)?;
                        let high = match input.next_if_eq(&'-') {
                            Some(_) => unescaped(&mut input).ok_or_else(malformed)?,
                            None => low,
                        };
                        ranges.push(low..=high);
                    }
                    Token::Class { negated, ranges }
                }
                '\\' => Token::Exactly(input.next().ok_or_else(malformed)?),
                _ => Token::Exactly(c),
            });
        }
        Ok(Self(tokens))
    }

    /// Whether it matches the path, or a folder above it. It never backtracks.
    pub fn covers(&self, path: &str) -> bool {
        let path: Vec<char> = path.chars().collect();
        // Whether the tokens so far can match the path's first so many characters.
        let mut reached = vec![false; path.len() + 1];
        reached[0] = true;
        for token in &self.0 {
            let mut next = vec![false; reached.len()];
            next[0] = reached[0] && matches!(token, Token::Name | Token::Folders | Token::Rest);
            let mut reached_earlier = false;
            for (at, &c) in path.iter().enumerate() {
                reached_earlier |= reached[at];
                next[at + 1] = match token {
                    Token::Exactly(wanted) => reached[at] && c == *wanted,
                    Token::Class { negated, ranges } => {
                        reached[at]
                            && c != '/'
                            && ranges.iter().any(|range| range.contains(&c)) != *negated
                    }
                    Token::Name => reached[at + 1] || (next[at] && c != '/'),
                    Token::Folders => reached[at + 1] || (reached_earlier && c == '/'),
                    Token::Rest => reached[at + 1] || reached_earlier,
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

fn unescaped(input: &mut impl Iterator<Item = char>) -> Option<char> {
    match input.next()? {
        '\\' => input.next(),
        c => Some(c),
    }
}

/// The rules of a `.dockerignore`. The last that covers a path decides.
#[derive(Default)]
pub(super) struct Ignore(Vec<Rule>);

struct Rule {
    pattern: Pattern,
    /// What stands before the first wildcard.
    start: String,
    is_exception: bool,
}

impl Ignore {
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
                    .map_err(|problem| Place::line(&name, number).fault(problem))?,
                start: text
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
        let covers = |rule: &&Rule| path.starts_with(&rule.start) && rule.pattern.covers(&path);
        !path.is_empty()
            && self
                .0
                .iter()
                .rfind(covers)
                .is_some_and(|rule| !rule.is_exception)
    }

    /// Whether an excluded folder must be searched for exceptions.
    pub fn may_keep_within(&self, folder: &Path) -> bool {
        let folder = format!("{}/", folder.to_string_lossy());
        let overlaps = |start: &str| start.starts_with(&folder) || folder.starts_with(start);
        self.0
            .iter()
            .any(|rule| rule.is_exception && overlaps(&rule.start))
    }
}
