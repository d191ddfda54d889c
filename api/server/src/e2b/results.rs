//! A cell's events as the lines of JSON that the code interpreter's clients read.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::UNIX_EPOCH;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;
use spacelet_vmm::Rich;

use crate::utf8::Utf8Splitter;

/// Media types, and the fields that hold them. Any other goes under `extra`.
const FIELDS: [(&str, &str); 12] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
    ("application/vnd.e2b.data+json", "data"),
    ("application/vnd.e2b.chart+json", "chart"),
];

#[derive(Serialize)]
#[serde(untagged)]
enum Form<'a> {
    Text(&'a str),
    Base64(String),
    /// As the guest wrote it, so that keys keep their order and numbers their digits.
    Json(&'a RawValue),
    Flag(bool),
    Extra(BTreeMap<&'a str, Form<'a>>),
}

pub fn result(rich: &Rich, is_main: bool) -> String {
    let mut fields = BTreeMap::new();
    let mut extra = BTreeMap::new();
    for (media_type, bytes) in rich.forms() {
        match FIELDS.iter().find(|(known, _)| *known == media_type) {
            Some(&(_, field)) => fields.insert(field, form(media_type, bytes)),
            None => extra.insert(media_type, form(media_type, bytes)),
        };
    }
    fields.insert("type", Form::Text("result"));
    fields.insert("is_main_result", Form::Flag(is_main));
    fields.insert("extra", Form::Extra(extra));
    line(&fields)
}

fn form<'a>(media_type: &str, bytes: &'a [u8]) -> Form<'a> {
    let is_binary = media_type == "application/pdf"
        || media_type.starts_with("image/") && !media_type.ends_with("+xml");
    match str::from_utf8(bytes) {
        Ok(text) if media_type == "text/plain" => Form::Text(unquoted(text)),
        Ok(text) if media_type.ends_with("json") => {
            serde_json::from_str(text).map_or(Form::Text(text), Form::Json)
        }
        Ok(text) if !is_binary => Form::Text(text),
        _ => Form::Base64(BASE64_STANDARD.encode(bytes)),
    }
}

/// E2B gives a string's value without its quotes.
fn unquoted(text: &str) -> &str {
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('\'').or_else(|| inside('"')).unwrap_or(text)
}

pub fn error(name: &str, value: &str, traceback: &str) -> String {
    line(&json!({"type": "error", "name": name, "value": value, "traceback": traceback}))
}

pub fn count(number: u64) -> String {
    line(&json!({"type": "number_of_executions", "execution_count": number}))
}

/// One output stream, whose characters can be split between chunks.
pub struct OutputLines {
    stream: &'static str,
    splitter: Utf8Splitter,
}

impl OutputLines {
    pub fn new(stream: &'static str) -> Self {
        Self {
            stream,
            splitter: Utf8Splitter::default(),
        }
    }

    /// The line for a chunk of output. Empty if the chunk completes no character.
    pub fn add(&mut self, bytes: &[u8]) -> String {
        output(self.stream, &self.splitter.push(bytes))
    }

    /// The line for the bytes that are held back. Empty if there are none.
    pub fn flush(&mut self) -> String {
        output(self.stream, &self.splitter.flush())
    }
}

fn output(stream: &str, bytes: &[u8]) -> String {
    if bytes.is_empty() {
        return String::new();
    }
    let nanos = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    line(&json!({"type": stream, "text": String::from_utf8_lossy(bytes), "timestamp": nanos}))
}

/// One line of JSON in ASCII, since one client decodes each packet separately and another
/// splits lines at U+2028.
fn line(message: &impl Serialize) -> String {
    let text = serde_json::to_string(message).unwrap_or_default();
    let mut line = String::with_capacity(text.len() + 1);
    for character in text.chars() {
        match character {
            '\n' | '\r' => line.push(' '),
            '\0'..='\x7f' => line.push(character),
            _ => character
                .encode_utf16(&mut [0; 2])
                .iter()
                .for_each(|unit| _ = write!(line, "\\u{unit:04x}")),
        }
    }
    line + "\n"
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn output_survives_any_split_in_lines_of_ascii() {
        let bytes = ["a\u{2028}é😀\n".as_bytes(), b"\xff\xe2"].concat();
        for split in 0..=bytes.len() {
            let mut stream = OutputLines::new("stdout");
            let (one, other) = bytes.split_at(split);
            let lines = [stream.add(one), stream.add(other), stream.flush()].concat();
            assert!(lines.is_ascii());
            let texts = lines.lines().map(|line| {
                let message: Value = serde_json::from_str(line).unwrap();
                message["text"].as_str().unwrap().to_owned()
            });
            assert_eq!(String::from_iter(texts), String::from_utf8_lossy(&bytes));
        }
    }

    #[test]
    fn json_from_the_guest_stays_one_line_and_one_value() {
        let shown = |bytes| line(&form("application/json", bytes));
        assert_eq!(shown(b"{\"b\":\n1,\"a\":2}"), "{\"b\": 1,\"a\":2}\n");
        assert_eq!(shown(b"1}\n{"), "\"1}\\n{\"\n");
    }
}
