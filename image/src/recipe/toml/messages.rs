//! Rewords the errors of the TOML parser and of serde for the author of a recipe.

use serde_path_to_error::{Path, Segment};

use super::schema::TOP_LEVEL_KEYS;
use crate::recipe::text::suggest;

pub(super) const BELONGS_ABOVE_TABLES: &str = "it belongs above the first [table]";

/// Points out a character that was probably pasted from a web page or a word processor.
pub(super) fn syntax_error(message: &str, line: &str) -> String {
    let is_pasted = |c: char| (c.is_whitespace() && !c.is_ascii()) || "“”‘’".contains(c);
    match line.chars().find(|&c| is_pasted(c)) {
        Some(c) => format!("{message}; the line has {c:?}, which is no plain space or quote"),
        None => message.to_owned(),
    }
}

/// Rewords serde's `message` about the value at `path`.
pub(super) fn schema_error(message: &str, path: &Path) -> String {
    if let Some(rest) = message.strip_prefix("unknown field `")
        && let Some((key, expected)) = rest.rsplit_once("`, expected ")
    {
        if TOP_LEVEL_KEYS.contains(&key) {
            return format!("unknown key {key:?}; {BELONGS_ABOVE_TABLES}");
        }
        let known: Vec<_> = expected.split('`').skip(1).step_by(2).collect();
        return format!("unknown key {key:?}; {}", suggest(key, &known));
    }
    let key = path
        .iter()
        .rev()
        .find_map(|segment| match segment {
            // `Spanned` adds keys of its own, which start with a dollar sign.
            Segment::Map { key } if !key.starts_with('$') => Some(key.as_str()),
            _ => None,
        })
        .unwrap_or_default();
    match message.strip_prefix("invalid type: ") {
        None => format!("{key}: {message}"),
        Some(rest) if rest.ends_with("a table") => {
            format!("{key} must be a table, written [{key}]")
        }
        Some(rest) => not_a_string(key, rest.split([' ', ',']).next().unwrap_or_default()),
    }
}

/// `found` is the value's type, as serde or the TOML parser calls it.
pub(super) fn not_a_string(key: &str, found: &str) -> String {
    let found = match found {
        "map" | "table" => {
            return format!("{key} must be a string; put a name that has a dot in quotes");
        }
        "sequence" => "array",
        "floating" => "float",
        other => other,
    };
    format!("{key} must be a string, but its type is {found}")
}
