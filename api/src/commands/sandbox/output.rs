//! Prints a result, as text or as JSON.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use spacelet_server::report::JsonLine;

use super::client::PARSE_RESPONSE;
use crate::console::print;
use crate::failure::{Context, Failure, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    /// Prints `value`, or else `text`.
    pub fn print(self, value: impl Serialize, text: impl Display) -> Result<()> {
        match self {
            Self::Text => print(text),
            Self::Json => print(format_args!("{}\n", JsonLine(value))),
        }
    }

    /// Prints the server's description of what was made, or else only its id.
    pub fn print_created(self, description: &Value) -> Result<()> {
        self.print(description, id_line(description))
    }

    /// Prints the server's descriptions, or else a table with a `row` for each.
    pub fn print_table<T: DeserializeOwned, const N: usize>(
        self,
        items: Vec<Value>,
        titles: [&str; N],
        row: impl Fn(T) -> [String; N],
    ) -> Result<()> {
        if self == Self::Json {
            return self.print(items, "");
        }
        let items: Vec<T> = serde_json::from_value(items.into()).context(PARSE_RESPONSE)?;
        let mut rows = vec![titles.map(String::from)];
        rows.extend(items.into_iter().map(row));
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max();
        let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
        let line = |row: &[String; N]| {
            let cells = row.iter().zip(widths);
            let padded = String::from_iter(cells.map(|(cell, width)| format!("{cell:width$}  ")));
            format!("{}\n", padded.trim_end())
        };
        print(String::from_iter(rows.iter().map(line)))
    }
}

pub fn id_line(description: &Value) -> String {
    format!("{}\n", description["id"].as_str().unwrap_or_default())
}

/// A failure, with the fields that `spacelet run --json` has for one.
pub fn describe_failure(failure: &Failure) -> Value {
    json!({"status": "failed", "exit_code": failure.status, "error": failure.message})
}

pub fn print_json_failure(failure: &Failure) {
    _ = Format::Json.print(describe_failure(failure), "");
}
