//! Variables, and the quotes and substitutions that use them.

use std::iter::Peekable;
use std::str::Chars;

use indexmap::IndexMap;

use super::pattern::Pattern;

/// The longest string that the kernel passes to a program.
const MAX_VARIABLE_BYTES: usize = 128 << 10;
const MAX_TOTAL_BYTES: usize = 1 << 20;
const MAX_NESTING: usize = 32;
/// These two bound the time that `${NAME/PATTERN/TEXT}` takes.
const MAX_EDITED_CHARACTERS: usize = 1024;
const MAX_PATTERN_BYTES: usize = 256;
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// An environment that keeps its order.
#[derive(Clone, Debug, Default)]
pub(super) struct Variables {
    pub values: IndexMap<String, String>,
    /// Of all names and values.
    bytes: usize,
}

impl Variables {
    pub fn get(&self, name: &str) -> Option<&str> {
        match self.values.get(name) {
            None if name == "PATH" => Some(DEFAULT_PATH),
            value => value.map(String::as_str),
        }
    }

    pub fn to_vec(&self) -> Vec<(String, String)> {
        self.values.clone().into_iter().collect()
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        if name.is_empty() || name.contains(|c: char| c == '=' || c.is_control()) {
            return Err(format!("{name:?} is not a variable's name"));
        }
        if value.contains('\0') {
            return Err(format!("the value of {name} holds a NUL character"));
        }
        self.bytes += name.len() + value.len();
        if let Some(old) = self.values.insert(name.to_owned(), value.to_owned()) {
            self.bytes -= name.len() + old.len();
        }
        if name.len() + value.len() + 2 > MAX_VARIABLE_BYTES || self.bytes > MAX_TOTAL_BYTES {
            return Err(format!(
                "{name} is too long: the limits are 128 KiB for a variable, and 1 MiB for all"
            ));
        }
        Ok(())
    }
}

/// A value in a recipe, before its variables are known.
#[derive(Clone, Debug)]
pub(super) enum Word {
    /// Stays as it is.
    Literal(String),
    /// `$NAME` and `${NAME}` are replaced where that variable is set. All else stays.
    Plain(String),
    /// Follows a Dockerfile's rules for quotes and `$`.
    Docker { text: String, escape: char },
    /// As `Docker`, but quotes are ordinary characters.
    Heredoc(String),
}

impl Word {
    pub fn expand(&self, variables: &Variables) -> Result<String, String> {
        match self {
            Self::Literal(text) => Ok(text.clone()),
            Self::Plain(text) => expand_plain(text, variables),
            Self::Docker { text, escape } => expand_docker(text, *escape, Some(variables)),
            Self::Heredoc(text) => Expander::new(text, '\\', Some(variables)).expand_heredoc(),
        }
    }

    /// A Dockerfile's word, with its syntax checked before any image is fetched.
    pub fn docker(text: &str, escape: char) -> Result<Self, String> {
        expand_docker(text, escape, None)?;
        Ok(Self::Docker {
            text: text.to_owned(),
            escape,
        })
    }
}

fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn check_length(text: &str) -> Result<(), String> {
    if text.len() > MAX_VARIABLE_BYTES {
        return Err("a value is longer than the limit of 128 KiB".into());
    }
    Ok(())
}

fn expand_plain(text: &str, variables: &Variables) -> Result<String, String> {
    let mut parts = text.split('$');
    let mut result = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let braced = part.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let bare = || part.split_at(part.find(|c| !is_name_char(c)).unwrap_or(part.len()));
        let (name, rest) = braced.unwrap_or_else(bare);
        match variables.get(name) {
            Some(value) => result.extend([value, rest]),
            None => result.extend(["$", part]),
        }
        check_length(&result)?;
    }
    Ok(result)
}

fn expand_docker(
    text: &str,
    escape: char,
    variables: Option<&Variables>,
) -> Result<String, String> {
    Expander::new(text, escape, variables).expand_until(None)
}

struct Expander<'a> {
    input: Peekable<Chars<'a>>,
    escape: char,
    /// If `None`, only the syntax is checked.
    variables: Option<&'a Variables>,
    nesting: usize,
}

impl<'a> Expander<'a> {
    fn new(text: &'a str, escape: char, variables: Option<&'a Variables>) -> Self {
        Self {
            input: text.chars().peekable(),
            escape,
            variables,
            nesting: 0,
        }
    }

    fn expand_heredoc(&mut self) -> Result<String, String> {
        let mut result = String::new();
        while let Some(c) = self.input.next() {
            match c {
                '$' => result += &self.substitution()?,
                '\\' => result.push(
                    self.input
                        .next_if(|next| "$\\".contains(*next))
                        .unwrap_or(c),
                ),
                _ => result.push(c),
            }
            check_length(&result)?;
        }
        Ok(result)
    }

    /// Expands up to a closing quote or brace, or else to the end.
    fn expand_until(&mut self, end: Option<char>) -> Result<String, String> {
        let mut result = String::new();
        let escape = self.escape;
        loop {
            let next = self.input.next();
            if next == end {
                return Ok(result);
            }
            let Some(c) = next else {
                return Err(format!("a closing {} is missing", end.unwrap_or_default()));
            };
            match (c, end) {
                (_, Some('\'')) => result.push(c),
                ('$', _) => result += &self.substitution()?,
                (_, Some('"')) if c == escape => {
                    let escaped = self.input.next_if(|next| ['"', '$', escape].contains(next));
                    result.push(escaped.unwrap_or(c));
                }
                (_, Some('"')) => result.push(c),
                ('"' | '\'', _) => result += &self.expand_until(Some(c))?,
                _ if c == escape => result.extend(self.input.next()),
                _ => result.push(c),
            }
            check_length(&result)?;
        }
    }

    fn read_name(&mut self) -> String {
        if let Some(special) = self.input.next_if(|&c| "@*#?-$!".contains(c)) {
            return special.into();
        }
        let is_number = self.input.peek().is_some_and(char::is_ascii_digit);
        let is_in_name = |&c: &char| is_name_char(c) && (!is_number || c.is_ascii_digit());
        std::iter::from_fn(|| self.input.next_if(is_in_name)).collect()
    }

    /// Expands what follows a `$`.
    fn substitution(&mut self) -> Result<String, String> {
        let braced = self.input.next_if_eq(&'{').is_some();
        let name = self.read_name();
        if name.is_empty() {
            return if braced {
                Err("a variable's name must follow ${".into())
            } else {
                Ok("$".into())
            };
        }
        // When only the syntax is checked, every variable counts as set.
        let value = self
            .variables
            .map_or(Some("x"), |variables| variables.get(&name));
        if !braced || self.input.next_if_eq(&'}').is_some() {
            return Ok(value.unwrap_or_default().to_owned());
        }
        let empty_is_unset = self.input.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(empty_is_unset && value.is_empty()));
        let operator = self.input.next().ok_or("a closing } is missing")?;
        if !empty_is_unset && "#%/".contains(operator) {
            return self.edit(value.unwrap_or_default(), operator);
        }
        if !"-+?".contains(operator) {
            return Err(format!(
                "the substitution ${{{name}{}{operator}...}} is not supported; do it in a RUN",
                if empty_is_unset { ":" } else { "" }
            ));
        }
        let word = self.nested('}')?;
        match (operator, value) {
            ('+', Some(_)) | ('-', None) => Ok(word),
            ('?', None) if word.is_empty() => Err(format!("{name} needs a value")),
            ('?', None) => Err(format!("{name} needs a value: {word}")),
            (_, value) => Ok(value.unwrap_or_default().to_owned()),
        }
    }

    fn nested(&mut self, end: char) -> Result<String, String> {
        self.nesting += 1;
        if self.nesting > MAX_NESTING {
            return Err(format!(
                "substitutions are nested more than {MAX_NESTING} deep"
            ));
        }
        let word = self.expand_until(Some(end))?;
        self.nesting -= 1;
        Ok(word)
    }

    /// Removes a pattern from the start (`#`) or the end (`%`) of a value, or replaces it (`/`).
    fn edit(&mut self, value: &str, operator: char) -> Result<String, String> {
        let is_doubled = self.input.next_if_eq(&operator).is_some();
        let text = self.nested(if operator == '/' { '/' } else { '}' })?;
        let replacement = if operator == '/' {
            self.nested('}')?
        } else {
            String::new()
        };
        let mut value = Vec::from_iter(value.chars());
        if value.len() > MAX_EDITED_CHARACTERS || text.len() > MAX_PATTERN_BYTES {
            return Err(format!(
                "a pattern may have {MAX_PATTERN_BYTES} characters, and the value that it changes {MAX_EDITED_CHARACTERS}"
            ));
        }
        if operator == '/' {
            return replace(
                &value,
                &Pattern::for_text(text.chars()),
                &replacement,
                is_doubled,
            );
        }
        let pattern = if operator == '%' {
            value.reverse();
            Pattern::for_text(text.chars().rev())
        } else {
            Pattern::for_text(text.chars())
        };
        let lengths = pattern.prefix_lengths(&value);
        let length = if is_doubled {
            lengths.last()
        } else {
            lengths.first()
        };
        value.drain(..length.copied().unwrap_or(0));
        if operator == '%' {
            value.reverse();
        }
        Ok(String::from_iter(value))
    }
}

/// Replaces the first match of `pattern`, or all. Each match is as long as it can be.
fn replace(
    mut value: &[char],
    pattern: &Pattern,
    replacement: &str,
    all: bool,
) -> Result<String, String> {
    let mut result = String::new();
    while let Some((&first, rest)) = value.split_first() {
        match pattern.prefix_lengths(value).last() {
            Some(&length @ 1..) => {
                result += replacement;
                value = &value[length..];
                check_length(&result)?;
                if !all {
                    break;
                }
            }
            _ => {
                result.push(first);
                value = rest;
            }
        }
    }
    result.extend(value);
    Ok(result)
}
