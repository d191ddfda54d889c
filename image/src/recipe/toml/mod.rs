//! The TOML recipe.

mod messages;
mod schema;

use std::ops::Range;

use ::toml::{Deserializer, Spanned, Value};

use self::messages::BELONGS_ABOVE_TABLES;
use self::schema::{
    IndexTable, List, Pairs, RecipeFile, ServiceTable, TOP_LEVEL_KEYS, Table, Text,
};
use super::contents::{Indexes, Recipe, Service};
use super::instruction::Instruction;
use super::location::Location;
use super::packages::{check_node_module, check_python_module};
use super::sources::Url;
use super::stage::Stage;
use crate::error::Error;

pub(super) fn parse(text: &str, file_name: &str) -> Result<Recipe, Error> {
    let document = Document {
        file_name,
        text,
        line_ends: text.match_indices('\n').map(|(offset, _)| offset).collect(),
    };
    let file = document.deserialize()?;
    let preload = &file.preload.0;
    Ok(Recipe {
        stage: Stage {
            from: file
                .from
                .as_ref()
                .map(|from| document.non_empty("from", from))
                .transpose()?,
            location: file
                .from
                .as_ref()
                .map(|from| document.location(&from.span())),
            instructions: document.instructions(&file)?,
            ..Stage::default()
        },
        earlier_stages: Vec::new(),
        allow: document.strings("allow", &file.allow, |_| Ok(()))?,
        indexes: document.indexes(&file.index.0)?,
        service: file
            .service
            .map(|table| document.service(&table))
            .transpose()?,
        python_imports: document.strings("python", &preload.python, check_python_module)?,
        node_imports: document.strings("node", &preload.node, check_node_module)?,
        notes: Vec::new(),
    })
}

/// A recipe's text. Its methods check the values that came from it, and name a line in each error.
struct Document<'a> {
    file_name: &'a str,
    text: &'a str,
    line_ends: Vec<usize>,
}

impl Document<'_> {
    fn deserialize(&self) -> Result<RecipeFile, Error> {
        let deserializer = Deserializer::parse(self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let line = self
                .text
                .lines()
                .nth(self.line_index(&span))
                .unwrap_or_default();
            self.error(span, messages::syntax_error(error.message(), line))
        })?;
        serde_path_to_error::deserialize(deserializer).map_err(|error| {
            let problem = messages::schema_error(error.inner().message(), error.path());
            self.error(error.inner().span().unwrap_or_default(), problem)
        })
    }

    /// The instructions in the order in which they apply, whatever their order in the file.
    fn instructions(&self, file: &RecipeFile) -> Result<Vec<Instruction>, Error> {
        let mut all = Vec::new();
        for (name, value) in in_file_order(&file.env) {
            all.push(self.env(name, value)?);
        }
        if let Some(path) = &file.workdir {
            all.push(self.instruction("workdir", path, Instruction::workdir)?);
        }
        all.extend(self.packages("apt", &file.apt, Instruction::apt)?);
        all.extend(self.packages("pip", &file.pip, Instruction::pip)?);
        all.extend(self.packages("npm", &file.npm, Instruction::npm)?);
        for (source, target) in in_file_order(&file.files) {
            all.push(self.copy(source, target)?);
        }
        for command in &file.run.0 {
            all.push(self.instruction("run", command, Instruction::run)?);
        }
        if let Some(user) = &file.user {
            let name = match user.get_ref() {
                Value::Integer(_) => self.text[user.span()].to_owned(),
                _ => self.string("user", user)?,
            };
            all.push(self.instruction(
                "user",
                &Spanned::new(user.span(), name),
                Instruction::user,
            )?);
        }
        Ok(all)
    }

    fn env(&self, name: &Text, value: &Spanned<Value>) -> Result<Instruction, Error> {
        if TOP_LEVEL_KEYS.contains(&name.get_ref().as_str()) {
            return Err(self.error(
                name.span(),
                format!("{name} stands under [env]; {BELONGS_ABOVE_TABLES}"),
            ));
        }
        let value = match value.get_ref() {
            // As it is written, so that 1.10 stays 1.10.
            Value::Integer(_) | Value::Float(_) | Value::Boolean(_) => {
                self.text[value.span()].to_owned()
            }
            _ => self.string(name.get_ref(), value)?,
        };
        self.locate(name.span(), Instruction::env(name.to_string(), value))
    }

    fn copy(&self, source: &Text, target: &Spanned<Value>) -> Result<Instruction, Error> {
        let target = self.string(source.get_ref(), target)?;
        if TOP_LEVEL_KEYS.contains(&source.get_ref().as_str()) && !target.starts_with(['/', '.']) {
            let problem = format!(
                "{source} stands under [files]; {BELONGS_ABOVE_TABLES}, unless it is a file: then give its full target"
            );
            return Err(self.error(source.span(), problem));
        }
        self.locate(source.span(), Instruction::copy(source.to_string(), target))
    }

    /// One instruction for all of `names`, unless there are none.
    fn packages(
        &self,
        key: &str,
        List(names): &List,
        install: fn(Vec<String>) -> Result<Instruction, Error>,
    ) -> Result<Option<Instruction>, Error> {
        // Each name is first checked alone, so that an error has that name's line.
        for name in names {
            self.instruction(key, name, |name| install(vec![name]))?;
        }
        let all = names.iter().map(Text::to_string).collect();
        names
            .first()
            .map(|first| self.locate(first.span(), install(all)))
            .transpose()
    }

    fn indexes(&self, table: &IndexTable) -> Result<Indexes, Error> {
        if let Some(second) = table.npm.0.get(1) {
            return Err(self.error(second.span(), "npm takes one registry"));
        }
        let check_url = |url: &str| Url::parse(url).map(drop);
        Ok(Indexes {
            apt: self.strings("apt", &table.apt, check_url)?,
            pip: self.strings("pip", &table.pip, check_url)?,
            npm: self.strings("npm", &table.npm, check_url)?.pop(),
        })
    }

    fn service(&self, table: &Spanned<Table<ServiceTable>>) -> Result<Service, Error> {
        let Table(service) = table.get_ref();
        let Some(command) = &service.command else {
            return Err(self.error(table.span(), "[service] needs a command"));
        };
        self.instruction("command", command, Instruction::run)?;
        if let Some(ready) = &service.ready {
            self.instruction("ready", ready, Instruction::run)?;
        }
        Ok(Service {
            command: command.to_string(),
            port: service
                .port
                .as_ref()
                .map(|port| self.port(port))
                .transpose()?,
            ready: service.ready.as_ref().map(Text::to_string),
        })
    }

    fn port(&self, value: &Spanned<Value>) -> Result<u16, Error> {
        let port = match value.get_ref() {
            &Value::Integer(number) => number.try_into().ok(),
            other => other.as_str().and_then(|text| text.parse().ok()),
        };
        port.filter(|&port| port != 0)
            .ok_or_else(|| self.error(value.span(), "port must be a number from 1 to 65535"))
    }

    fn strings(
        &self,
        key: &str,
        List(texts): &List,
        check: impl Fn(&str) -> Result<(), String>,
    ) -> Result<Vec<String>, Error> {
        texts
            .iter()
            .map(|text| {
                let string = self.non_empty(key, text)?;
                check(&string).map_err(|problem| self.error(text.span(), problem))?;
                Ok(string)
            })
            .collect()
    }

    fn string(&self, key: &str, value: &Spanned<Value>) -> Result<String, Error> {
        match value.get_ref() {
            Value::String(text) => Ok(text.clone()),
            other => Err(self.error(value.span(), messages::not_a_string(key, other.type_str()))),
        }
    }

    fn non_empty(&self, key: &str, text: &Text) -> Result<String, Error> {
        if text.get_ref().trim().is_empty() {
            return Err(self.error(text.span(), format!("{key} has an empty string")));
        }
        Ok(text.to_string())
    }

    /// Calls an instruction's constructor with the value of `key`.
    fn instruction(
        &self,
        key: &str,
        text: &Text,
        new: impl FnOnce(String) -> Result<Instruction, Error>,
    ) -> Result<Instruction, Error> {
        self.locate(text.span(), new(self.non_empty(key, text)?))
    }

    /// Gives a new instruction, or its constructor's error, the line of `span`.
    fn locate(
        &self,
        span: Range<usize>,
        new: Result<Instruction, Error>,
    ) -> Result<Instruction, Error> {
        match new {
            Ok(instruction) => Ok(Instruction {
                location: self.location(&span),
                ..instruction
            }),
            Err(Error::Recipe { problem, .. }) => Err(self.error(span, problem)),
            Err(other) => Err(other),
        }
    }

    fn error(&self, span: Range<usize>, problem: impl AsRef<str>) -> Error {
        self.location(&span).error(problem)
    }

    fn location(&self, span: &Range<usize>) -> Location {
        Location::line(self.file_name, self.line_index(span) + 1)
    }

    fn line_index(&self, span: &Range<usize>) -> usize {
        self.line_ends.partition_point(|&end| end < span.start)
    }
}

fn in_file_order(Table(pairs): &Pairs) -> Vec<(&Text, &Spanned<Value>)> {
    let mut pairs = Vec::from_iter(pairs);
    pairs.sort_by_key(|(key, _)| key.span().start);
    pairs
}
