//! Wildcards, for paths and for the values of variables.

use std::ops::RangeInclusive;

pub(super) struct Pattern(Vec<Token>);

enum Token {
    /// `?`, `[a-z]` or `[^a-z]`. None of them matches a slash.
    Class {
        negated: bool,
        ranges: Vec<RangeInclusive<char>>,
    },
    Literal(char),
    /// `?` in a pattern for text.
    AnyCharacter,
    /// `*`: anything within one name.
    AnyInName,
    /// `**/`: any number of whole folders.
    AnyFolders,
    /// `**` at the end, or `*` in a pattern for text.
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

    /// A pattern in which a slash is an ordinary character, and only `*` and `?` are special.
    pub fn for_text(text: impl Iterator<Item = char>) -> Self {
        let token = |c| match c {
            '*' => Token::AnySuffix,
            '?' => Token::AnyCharacter,
            _ => Token::Literal(c),
        };
        Self(text.map(token).collect())
    }

    /// Whether it matches the path, or a folder above it.
    pub fn matches_path_or_parent(&self, path: &str) -> bool {
        let path: Vec<char> = path.chars().collect();
        let ends_a_name = |&length: &usize| path.get(length).is_none_or(|&c| c == '/');
        self.prefix_lengths(&path).iter().any(ends_a_name)
    }

    /// The lengths of the prefixes of `path` that it matches, shortest first. It never backtracks.
    pub fn prefix_lengths(&self, path: &[char]) -> Vec<usize> {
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
                    Token::AnyCharacter => reached[at],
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
                return Vec::new();
            }
            reached = next;
        }
        (0..=path.len()).filter(|&at| reached[at]).collect()
    }
}

fn next_unescaped(input: &mut impl Iterator<Item = char>) -> Option<char> {
    match input.next()? {
        '\\' => input.next(),
        c => Some(c),
    }
}
