//! Typed access to a TOML table, with a line for every fault.

use std::ops::Range;

use ::toml::Spanned;
use ::toml::de::{DeTable, DeValue};

use super::{ABOVE_TABLES, VALUES};
use crate::Error;
use crate::recipe::{Instruction, Place, text};

pub(super) fn string(key: &str, value: &DeValue) -> Result<String, String> {
    match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Table(_) => Err(format!(
            "{key} must be a string; put a name that has a dot in quotes"
        )),
        other => Err(format!(
            "{key} must be a string, but its type is {}",
            other.type_str()
        )),
    }
}

pub(super) struct File<'a> {
    pub name: &'a str,
    pub text: &'a str,
    /// From the second line on.
    pub line_starts: Vec<usize>,
}

impl File<'_> {
    pub fn place(&self, span: Range<usize>) -> Place {
        Place::line(
            self.name,
            1 + self
                .line_starts
                .partition_point(|&start| start <= span.start),
        )
    }

    pub fn item(&self, text: &str, span: Range<usize>) -> Item {
        Item {
            text: text.to_owned(),
            place: self.place(span),
        }
    }
}

/// A key or a string, and where it stands.
pub(super) struct Item {
    pub text: String,
    pub place: Place,
}

impl Item {
    /// Calls a constructor, and gives its result or its fault this place.
    pub fn make(
        &self,
        new: impl FnOnce(String) -> Result<Instruction, Error>,
    ) -> Result<Instruction, Error> {
        let place = self.place.clone();
        match new(self.text.clone()) {
            Ok(instruction) => Ok(Instruction {
                place,
                ..instruction
            }),
            Err(Error::Recipe { problem, .. }) => Err(place.fault(problem)),
            Err(other) => Err(other),
        }
    }
}

/// A table. One that is absent reads as empty.
pub(super) struct Table<'a> {
    pub file: &'a File<'a>,
    pub entries: Option<&'a DeTable<'a>>,
}

impl<'a> Table<'a> {
    pub fn get(&self, key: &str) -> Option<&'a Spanned<DeValue<'a>>> {
        self.entries?.get(key)
    }

    pub fn in_order(&self) -> Vec<(Item, &'a Spanned<DeValue<'a>>)> {
        let mut entries: Vec<_> = self.entries.into_iter().flatten().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let entries = entries.into_iter();
        entries
            .map(|(key, value)| (self.file.item(key.get_ref(), key.span()), value))
            .collect()
    }

    pub fn only(&self, known: &[&str]) -> Result<(), Error> {
        let mut keys = self.in_order().into_iter().map(|(key, _)| key);
        let Some(key) = keys.find(|key| !known.contains(&key.text.as_str())) else {
            return Ok(());
        };
        let cure = match VALUES.contains(&key.text.as_str()) {
            true => ABOVE_TABLES.to_owned(),
            false => text::suggest(&key.text, known),
        };
        Err(key
            .place
            .fault(format!("unknown key {:?}; {cure}", key.text)))
    }

    pub fn table(&self, key: &str) -> Result<Self, Error> {
        let table = |value: &'a Spanned<DeValue<'a>>| {
            let problem = || {
                self.file
                    .place(value.span())
                    .fault(format!("{key} must be a table, written [{key}]"))
            };
            value.get_ref().as_table().ok_or_else(problem)
        };
        Ok(Self {
            file: self.file,
            entries: self.get(key).map(table).transpose()?,
        })
    }

    fn item(&self, key: &str, value: &Spanned<DeValue>) -> Result<Item, Error> {
        let place = self.file.place(value.span());
        match string(key, value.get_ref()) {
            Ok(text) if text.trim().is_empty() => {
                Err(place.fault(format!("{key} has an empty string")))
            }
            Ok(text) => Ok(Item { text, place }),
            Err(problem) => Err(place.fault(problem)),
        }
    }

    pub fn string(&self, key: &str) -> Result<Option<Item>, Error> {
        self.get(key).map(|value| self.item(key, value)).transpose()
    }

    /// A list of strings, or one string.
    pub fn list(&self, key: &str) -> Result<Vec<Item>, Error> {
        match self.get(key).and_then(|value| value.get_ref().as_array()) {
            Some(values) => values.iter().map(|value| self.item(key, value)).collect(),
            None => Ok(self.string(key)?.into_iter().collect()),
        }
    }

    pub fn checked(
        &self,
        key: &str,
        check: impl Fn(&str) -> Result<(), String>,
    ) -> Result<Vec<String>, Error> {
        let text = |item: Item| match check(&item.text) {
            Ok(()) => Ok(item.text),
            Err(problem) => Err(item.place.fault(problem)),
        };
        self.list(key)?.into_iter().map(text).collect()
    }
}
