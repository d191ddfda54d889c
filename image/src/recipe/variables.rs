//! Variables, and the quotes and substitutions that use them.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

/// The kernel passes no longer string to a program.
const MAX_WORD: usize = 128 << 10;
const MAX_TOTAL: usize = 1 << 20;
const MAX_NESTING: usize = 32;
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// An environment that keeps its order.
#[derive(Clone, Debug, Default)]
pub(super) struct Variables {
    pub list: Vec<(String, String)>,
    positions: HashMap<String, usize>,
    bytes: usize,
}

impl Variables {
    pub fn get(&self, name: &str) -> Option<&str> {
        let value = self.positions.get(name).map(|&at| self.list[at].1.as_str());
        value.or((name == "PATH").then_some(DEFAULT_PATH))
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        if name.is_empty() || name.contains(|c: char| c == '=' || c.is_control()) {
            return Err(format!("{name:?} is not a variable's name"));
        }
        if value.contains('\0') {
            return Err(format!("the value of {name} holds a NUL character"));
        }
        let at = *self.positions.entry(name.to_owned()).or_insert_with(|| {
            self.bytes += name.len();
            self.list.push((name.to_owned(), String::new()));
            self.list.len() - 1
        });
        self.bytes = self.bytes + value.len() - self.list[at].1.len();
        self.list[at].1 = value.to_owned();
        if name.len() + value.len() + 2 > MAX_WORD || self.bytes > MAX_TOTAL {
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
}

impl Word {
    pub fn expand(&self, variables: &Variables) -> Result<String, String> {
        match self {
            Self::Literal(text) => Ok(text.clone()),
            Self::Plain(text) => expand_plain(text, variables),
            Self::Docker { text, escape } => expand_docker(text, *escape, Some(variables)),
        }
    }

    /// A Dockerfile's word, with its syntax checked before any image is fetched.
    pub fn docker(text: &str, escape: char) -> Result<Self, String> {
        expand_docker(text, escape, None)?;
        let text = text.to_owned();
        Ok(Self::Docker { text, escape })
    }
}

fn in_name(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn bounded(text: &str) -> Result<(), String> {
    match text.len() > MAX_WORD {
        true => Err("a value is longer than the limit of 128 KiB".into()),
        false => Ok(()),
    }
}

fn expand_plain(text: &str, variables: &Variables) -> Result<String, String> {
    let mut parts = text.split('$');
    let mut result = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let braced = part.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let bare = || part.split_at(part.find(|c| !in_name(c)).unwrap_or(part.len()));
        let (name, rest) = braced.unwrap_or_else(bare);
        match variables.get(name) {
            Some(value) => result.extend([value, rest]),
            None => result.extend(["$", part]),
        }
        bounded(&result)?;
    }
    Ok(result)
}

fn expand_docker(
    text: &str,
    escape: char,
    variables: Option<&Variables>,
) -> Result<String, String> {
    let mut expander = Expander {
        input: text.chars().peekable(),
        escape,
        variables,
        nesting: 0,
    };
    expander.until(None)
}

struct Expander<'a> {
    input: Peekable<Chars<'a>>,
    escape: char,
    /// Without them, only the syntax is checked.
    variables: Option<&'a Variables>,
    nesting: usize,
}

impl<'a> Expander<'a> {
    /// Expands up to a closing quote or brace, or else to the end.
    fn until(&mut self, end: Option<char>) -> Result<String, String> {
        let (mut result, escape) = (String::new(), self.escape);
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
                ('"' | '\'', _) => result += &self.until(Some(c))?,
                _ if c == escape => result.extend(self.input.next()),
                _ => result.push(c),
            }
            bounded(&result)?;
        }
    }

    fn name(&mut self) -> String {
        if let Some(special) = self.input.next_if(|&c| "@*#?-$!".contains(c)) {
            return special.into();
        }
        let is_number = self.input.peek().is_some_and(char::is_ascii_digit);
        let belongs = |&c: &char| in_name(c) && (!is_number || c.is_ascii_digit());
        std::iter::from_fn(|| self.input.next_if(belongs)).collect()
    }

    /// Expands what follows a `$`.
    fn substitution(&mut self) -> Result<String, String> {
        let braced = self.input.next_if_eq(&'{').is_some();
        let name = self.name();
        if name.is_empty() {
            return match braced {
                true => Err("a variable's name must follow ${".into()),
                false => Ok("$".into()),
            };
        }
        let value: Option<&'a str> = self.variables.map_or(Some("x"), |all| all.get(&name));
        if !braced || self.input.next_if_eq(&'}').is_some() {
            return Ok(value.unwrap_or_default().to_owned());
        }
        let empty_is_unset = self.input.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(empty_is_unset && value.is_empty()));
        let operator = self.input.next().ok_or("a closing } is missing")?;
        if !"-+?".contains(operator) {
            return Err(format!(
                "the substitution ${{{name}{}{operator}...}} is not supported; use :-, :+ or :?, or do it in a RUN",
                if empty_is_unset { ":" } else { "" }
            ));
        }
        self.nesting += 1;
        if self.nesting > MAX_NESTING {
            return Err(format!(
                "substitutions are nested more than {MAX_NESTING} deep"
            ));
        }
        let word = self.until(Some('}'))?;
        self.nesting -= 1;
        match (operator, value) {
            ('+', Some(_)) | ('-', None) => Ok(word),
            ('?', None) if word.is_empty() => Err(format!("{name} needs a value")),
            ('?', None) => Err(format!("{name} needs a value: {word}")),
            (_, value) => Ok(value.unwrap_or_default().to_owned()),
        }
    }
}
