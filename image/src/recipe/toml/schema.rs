//! The shape of a TOML recipe, for serde. Values keep their spans, so that errors can name a line.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use toml::{Spanned, Value};

/// The keys of [`RecipeFile`] that are not tables, and so must come before the first table.
pub(super) const TOP_LEVEL_KEYS: [&str; 8] = [
    "from", "apt", "pip", "npm", "run", "user", "workdir", "allow",
];

pub(super) type Text = Spanned<String>;
/// A table whose keys the user chooses.
pub(super) type Pairs = Table<BTreeMap<Text, Spanned<Value>>>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RecipeFile {
    pub from: Option<Text>,
    pub apt: List,
    pub pip: List,
    pub npm: List,
    pub run: List,
    /// A string or a number.
    pub user: Option<Spanned<Value>>,
    pub workdir: Option<Text>,
    pub allow: List,
    pub env: Pairs,
    pub files: Pairs,
    pub index: Table<IndexTable>,
    pub preload: Table<PreloadTable>,
    pub service: Option<Spanned<Table<ServiceTable>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct IndexTable {
    pub apt: List,
    pub pip: List,
    pub npm: List,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PreloadTable {
    pub python: List,
    pub node: List,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ServiceTable {
    pub command: Option<Text>,
    /// A number, or a string that holds one.
    pub port: Option<Spanned<Value>>,
    pub ready: Option<Text>,
}

/// A list of strings, or one string.
#[derive(Default, Deserialize)]
#[serde(from = "Spanned<OneOrMany>")]
pub(super) struct List(pub Vec<Text>);

/// An untagged enum would lose the spans.
enum OneOrMany {
    One(String),
    Many(Vec<Text>),
}

impl From<Spanned<OneOrMany>> for List {
    fn from(value: Spanned<OneOrMany>) -> Self {
        let span = value.span();
        match value.into_inner() {
            OneOrMany::One(text) => Self(vec![Spanned::new(span, text)]),
            OneOrMany::Many(texts) => Self(texts),
        }
    }
}

impl<'de> Deserialize<'de> for OneOrMany {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(OneOrManyVisitor)
    }
}

struct OneOrManyVisitor;

impl<'de> Visitor<'de> for OneOrManyVisitor {
    type Value = OneOrMany;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<OneOrMany, E> {
        Ok(OneOrMany::One(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<OneOrMany, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items)).map(OneOrMany::Many)
    }
}

/// A `T` that is written as a table. Serde would also fill a struct from an array, and so take
/// `preload = ["numpy", "pandas"]` for one Python module and one Node module.
#[derive(Default)]
pub(super) struct Table<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Table<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(TableVisitor(PhantomData))
    }
}

struct TableVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for TableVisitor<T> {
    type Value = Table<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a table")
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Table<T>, A::Error> {
        T::deserialize(MapAccessDeserializer::new(entries)).map(Table)
    }
}
