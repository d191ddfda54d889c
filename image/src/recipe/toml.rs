//! The TOML recipe.

use std::ops::Range;

use ::toml::Spanned;
use ::toml::de::{DeTable, DeValue};

use super::sources::Url;
use super::{Indexes, Instruction, Place, Recipe, Service, packages, text};
use crate::Error;

const VALUES: [&str; 8] = [
    "from", "apt", "pip", "npm", "run", "user", "workdir", "allow",
];
const TABLES: [&str; 5] = ["env", "files", "index", "preload", "service"];
const ABOVE_TABLES: &str = "it belongs above the first [table]";

pub(super) fn parse(text: &str, file_name: &str) -> Result<Recipe, Error> {
    let line_starts = text.match_indices('\n').map(|(at, _)| at + 1).collect();
    let file = File {
        name: file_name,
        text,
        line_starts,
    };
    let root = DeTable::parse(text).map_err(|error| {
        file.place(error.span().unwrap_or_default())
            .fault(error.message())
    })?;
    let top = Table {
        file: &file,
        entries: Some(root.get_ref()),
    };
    top.only(&[&VALUES[..], &TABLES].concat())?;

    let mut recipe = Recipe {
        from: top.string("from")?.map(|from| from.text),
        instructions: instructions(&top)?,
        allow: top.checked("allow", |_| Ok(()))?,
        indexes: indexes(&top.table("index")?)?,
        service: service(&top)?,
        ..Recipe::default()
    };
    let preload = top.table("preload")?;
    preload.only(&["python", "node"])?;
    recipe.python_imports = preload.checked("python", packages::check_python_module)?;
    recipe.node_imports = preload.checked("node", packages::check_node_module)?;
    Ok(recipe)
}

/// In the order in which they apply, whatever the file's.
fn instructions(top: &Table) -> Result<Vec<Instruction>, Error> {
    let mut all = Vec::new();
    for (name, value) in top.table("env")?.in_order() {
        if VALUES.contains(&name.text.as_str()) {
            return Err(name
                .place
                .fault(format!("{} stands under [env]; {ABOVE_TABLES}", name.text)));
        }
        let value = match value.get_ref() {
            DeValue::Integer(_) | DeValue::Float(_) | DeValue::Boolean(_) => {
                top.file.text[value.span()].to_owned()
            }
            other => string(&name.text, other).map_err(|problem| name.place.fault(problem))?,
        };
        all.push(name.make(|name| Instruction::env(name, value))?);
    }
    if let Some(path) = top.string("workdir")? {
        all.push(path.make(Instruction::workdir)?);
    }
    let managers: [(_, fn(_) -> _); 3] = [
        ("apt", Instruction::apt),
        ("pip", Instruction::pip),
        ("npm", Instruction::npm),
    ];
    for (key, install) in managers {
        let names = top.list(key)?;
        for name in &names {
            name.make(|name| install(vec![name]))?;
        }
        if let Some(first) = names.first() {
            all.push(
                first.make(|_| install(names.iter().map(|name| name.text.clone()).collect()))?,
            );
        }
    }
    for (source, target) in top.table("files")?.in_order() {
        let target = string(&source.text, target.get_ref())
            .map_err(|problem| source.place.fault(problem))?;
        if VALUES.contains(&source.text.as_str()) && !target.starts_with(['/', '.']) {
            let problem = format!(
                "{} stands under [files]; {ABOVE_TABLES}, unless it is a file: then give its full target",
                source.text
            );
            return Err(source.place.fault(problem));
        }
        all.push(source.make(|source| Instruction::copy(source, target))?);
    }
    for command in top.list("run")? {
        all.push(command.make(Instruction::run)?);
    }
    match top.get("user").map(|user| (user.get_ref(), user.span())) {
        Some((DeValue::Integer(_), span)) => all.push(
            top.file
                .item(&top.file.text[span.clone()], span)
                .make(Instruction::user)?,
        ),
        _ => all.extend(
            top.string("user")?
                .map(|user| user.make(Instruction::user))
                .transpose()?,
        ),
    }
    Ok(all)
}

fn indexes(table: &Table) -> Result<Indexes, Error> {
    table.only(&["apt", "pip", "npm"])?;
    let urls = |key| table.checked(key, |url| Url::parse(url).map(drop));
    if let Some(second) = table.list("npm")?.get(1) {
        return Err(second.place.fault("npm takes one registry"));
    }
    Ok(Indexes {
        apt: urls("apt")?,
        pip: urls("pip")?,
        npm: urls("npm")?.pop(),
    })
}

fn service(top: &Table) -> Result<Option<Service>, Error> {
    let Some(whole) = top.get("service") else {
        return Ok(None);
    };
    let table = top.table("service")?;
    table.only(&["command", "port", "ready"])?;
    let shell = |key| match table.string(key)? {
        Some(command) => command.make(Instruction::run).map(|_| Some(command.text)),
        None => Ok(None),
    };
    let port = |value: &Spanned<DeValue>| {
        let number = match value.get_ref() {
            DeValue::Integer(number) => u16::from_str_radix(number.as_str(), number.radix()).ok(),
            other => other.as_str().and_then(|text| text.parse().ok()),
        };
        let problem = || {
            top.file
                .place(value.span())
                .fault("port must be a number from 1 to 65535")
        };
        number.filter(|&port| port != 0).ok_or_else(problem)
    };
    let no_command = || {
        top.file
            .place(whole.span())
            .fault("[service] needs a command")
    };
    Ok(Some(Service {
        command: shell("command")?.ok_or_else(no_command)?,
        port: table.get("port").map(port).transpose()?,
        ready: shell("ready")?,
    }))
}

fn string(key: &str, value: &DeValue) -> Result<String, String> {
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

struct File<'a> {
    name: &'a str,
    text: &'a str,
    /// From the second line on.
    line_starts: Vec<usize>,
}

impl File<'_> {
    fn place(&self, span: Range<usize>) -> Place {
        Place::line(
            self.name,
            1 + self
                .line_starts
                .partition_point(|&start| start <= span.start),
        )
    }

    fn item(&self, text: &str, span: Range<usize>) -> Item {
        Item {
            text: text.to_owned(),
            place: self.place(span),
        }
    }
}

/// A key or a string, and where it stands.
struct Item {
    text: String,
    place: Place,
}

impl Item {
    /// Calls a constructor, and gives its result or its fault this place.
    fn make(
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
struct Table<'a> {
    file: &'a File<'a>,
    entries: Option<&'a DeTable<'a>>,
}

impl<'a> Table<'a> {
    fn get(&self, key: &str) -> Option<&'a Spanned<DeValue<'a>>> {
        self.entries?.get(key)
    }

    fn in_order(&self) -> Vec<(Item, &'a Spanned<DeValue<'a>>)> {
        let mut entries: Vec<_> = self.entries.into_iter().flatten().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let entries = entries.into_iter();
        entries
            .map(|(key, value)| (self.file.item(key.get_ref(), key.span()), value))
            .collect()
    }

    fn only(&self, known: &[&str]) -> Result<(), Error> {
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

    fn table(&self, key: &str) -> Result<Self, Error> {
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

    fn string(&self, key: &str) -> Result<Option<Item>, Error> {
        self.get(key).map(|value| self.item(key, value)).transpose()
    }

    /// A list of strings, or one string.
    fn list(&self, key: &str) -> Result<Vec<Item>, Error> {
        match self.get(key).and_then(|value| value.get_ref().as_array()) {
            Some(values) => values.iter().map(|value| self.item(key, value)).collect(),
            None => Ok(self.string(key)?.into_iter().collect()),
        }
    }

    fn checked(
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
