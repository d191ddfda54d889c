//! Turns a policy's TOML into structs with serde. Each error names its key and line, and none
//! quotes a value, which might be a secret.
//!
//! A policy may spell one thing in several ways: keys in any case, a single value for a list of
//! one, and host names without quotes. Those are normalized before serde sees the document.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeArray, DeTable, DeValue, Deserializer};

use super::text::line_at;
use crate::PolicyError;
use crate::error::shorten;

type Result<T> = std::result::Result<T, PolicyError>;
type Value<'a> = Spanned<DeValue<'a>>;

/// The keys that take a list.
const LIST_KEYS: [&str; 7] = [
    "allow", "deny", "roots", "inspect", "secret", "methods", "paths",
];
/// The top-level keys that take a table of settings, or a list of such tables.
const TABLE_KEYS: [&str; 4] = ["inspect", "secret", "upstream", "limits"];

/// A policy's text, kept to say where an error is.
pub(super) struct Document<'a> {
    text: &'a str,
    /// For the offset at which each key or value starts, that key as it was written.
    keys: BTreeMap<usize, String>,
}

impl<'a> Document<'a> {
    pub(super) fn parse<T: DeserializeOwned>(text: &'a str) -> Result<(Self, T)> {
        let mut document = Self {
            text: text.trim_start_matches('\u{feff}'),
            keys: BTreeMap::new(),
        };
        let mut root =
            DeTable::parse(document.text).map_err(|error| document.syntax_error(&error))?;
        document.normalize(root.get_mut(), true)?;
        let contents = T::deserialize(Deserializer::from(root)).map_err(|error| {
            document.error(error.span().unwrap_or_default(), &describe(error.message()))
        })?;
        Ok((document, contents))
    }

    /// Calls `action` with the value, and adds the value's line to its error.
    pub(super) fn with_line<T, U>(
        &self,
        value: &Spanned<T>,
        action: impl FnOnce(&T) -> Result<U>,
    ) -> Result<U> {
        action(value.get_ref())
            .map_err(|error| error.at_line(line_at(self.text, value.span().start)))
    }

    /// An error about the key or value at `span`. `cause` completes a sentence that starts with the
    /// key.
    pub(super) fn error(&self, span: Range<usize>, cause: &str) -> PolicyError {
        let key = self.keys.get(&span.start).map_or("policy", String::as_str);
        PolicyError::Format(format!("{key:?} {cause}")).at_line(line_at(self.text, span.start))
    }

    fn syntax_error(&self, error: &toml::de::Error) -> PolicyError {
        let line = line_at(self.text, error.span().unwrap_or_default().start);
        let mut message = format!("not valid TOML: {}", error.message().replace('\n', "; "));
        let is_lookalike = |c| matches!(c, '\u{a0}' | '\u{200b}' | '\u{2018}'..='\u{201f}');
        if self
            .text
            .lines()
            .nth(line - 1)
            .is_some_and(|text| text.contains(is_lookalike))
        {
            message.push_str("; retype its curly quotes or special spaces");
        }
        PolicyError::Format(message).at_line(line)
    }

    /// Puts the keys in lower case, wraps single values in lists, and flattens `[hosts]`.
    fn normalize(&mut self, table: &mut DeTable<'a>, is_root: bool) -> Result<()> {
        for (key, mut value) in mem::take(table) {
            self.remember_key(key.get_ref(), key.span(), &value);
            let name = key.get_ref().to_ascii_lowercase();
            if is_root && name == "hosts" {
                value = list(value.span(), self.flatten_hosts(value, "")?);
            } else if LIST_KEYS.contains(&name.as_str()) {
                value = into_list(value);
            }
            if is_root && TABLE_KEYS.contains(&name.as_str()) {
                match value.get_mut() {
                    DeValue::Array(tables) if LIST_KEYS.contains(&name.as_str()) => {
                        tables
                            .iter_mut()
                            .try_for_each(|table| self.normalize_table(table))?;
                    }
                    _ => self.normalize_table(&mut value)?,
                }
            }
            if table
                .insert(Spanned::new(key.span(), name.into()), value)
                .is_some()
            {
                return Err(self.error(key.span(), "is given twice"));
            }
        }
        Ok(())
    }

    /// Refuses what is not a table, since serde would also fill a struct from a list.
    fn normalize_table(&mut self, value: &mut Value<'a>) -> Result<()> {
        match value.get_mut() {
            DeValue::Table(table) => self.normalize(table, false),
            _ => Err(self.error(value.span(), "must be a table")),
        }
    }

    /// Lists the hosts as `[name, [address, ...]]` pairs. TOML reads an unquoted `db.test` as
    /// nested tables, so `parents` holds the labels of the tables around this one.
    fn flatten_hosts(&mut self, hosts: Value<'a>, parents: &str) -> Result<Vec<Value<'a>>> {
        let span = hosts.span();
        let DeValue::Table(table) = hosts.into_inner() else {
            return Err(self.error(span, "must be a table"));
        };
        let mut pairs = Vec::new();
        for (key, value) in table {
            self.remember_key(key.get_ref(), key.span(), &value);
            let name = format!("{parents}{}", key.get_ref());
            if ["allow", "deny", "roots"].contains(&name.to_ascii_lowercase().as_str()) {
                return Err(self.error(key.span(), "belongs above the first [table]"));
            }
            if value.get_ref().is_table() {
                pairs.extend(self.flatten_hosts(value, &format!("{name}."))?);
            } else {
                let name = Spanned::new(key.span(), DeValue::String(name.into()));
                pairs.push(list(key.span(), [name, into_list(value)]));
            }
        }
        Ok(pairs)
    }

    fn remember_key(&mut self, key: &str, key_span: Range<usize>, value: &Value) {
        let items = value.get_ref().as_array().into_iter().flatten();
        for span in items.map(Spanned::span).chain([key_span, value.span()]) {
            self.keys.insert(span.start, shorten(key));
        }
    }
}

fn list<'a>(span: Range<usize>, items: impl IntoIterator<Item = Value<'a>>) -> Value<'a> {
    Spanned::new(span, DeValue::Array(DeArray::from_iter(items)))
}

fn into_list(value: Value) -> Value {
    if value.get_ref().is_array() {
        return value;
    }
    list(value.span(), [value])
}

/// Rewords one of serde's messages. Those quote the value that they refuse, so only the name of a
/// missing field, or what follows the last "expected", is ever copied.
fn describe(message: &str) -> String {
    if let Some(field) = message.strip_prefix("missing field ") {
        return format!("needs a {}", field.trim_matches('`'));
    }
    match message.rsplit_once(", expected ") {
        Some((_, keys)) if message.starts_with("unknown field") => format!(
            "is unknown here; the keys are {}",
            keys.trim_start_matches("one of ")
                .replace(" or ", ", ")
                .replace('`', "")
        ),
        Some((_, "a string")) => "takes text in quotes".into(),
        Some((_, "a boolean")) => "must be true or false".into(),
        Some((_, "a nonzero u32")) => {
            "must be a whole number from 1 to 4294967295, without quotes".into()
        }
        _ => "has a value that it can't take".into(),
    }
}
