//! Splits a Dockerfile into instructions, and their arguments into words.

use crate::error::Error;
use crate::recipe::location::Location;

/// An instruction, with its continuation lines joined.
pub(in crate::recipe) struct Line {
    pub location: Location,
    /// In upper case.
    pub keyword: String,
    pub arguments: String,
    pub heredocs: Vec<Heredoc>,
}

pub(in crate::recipe) struct Heredoc {
    /// Its lines, without the tabs that `<<-` removes.
    pub body: String,
    /// The word that ends it.
    pub delimiter: String,
    /// Whether that word has quotes, which keep variables from being expanded.
    pub is_quoted: bool,
}

impl Line {
    /// `start`, and then the line's here-documents as they were written.
    pub fn with_heredocs(&self, start: &str) -> String {
        let mut text = start.to_owned();
        for heredoc in &self.heredocs {
            text.extend(["\n", &heredoc.body, &heredoc.delimiter]);
        }
        text
    }
}

/// Returns the escape character too.
pub(in crate::recipe) fn split(text: &str, file_name: &str) -> Result<(Vec<Line>, char), Error> {
    let escape = escape_character(text, file_name)?;
    let is_blank = |line: &str| line.trim_start().chars().next().is_none_or(|c| c == '#');
    let mut input = text.lines().zip(1..);
    let mut lines = Vec::new();
    while let Some((mut part, number)) = input.find(|(line, _)| !is_blank(line)) {
        let mut whole = String::new();
        while let Some(start) = strip_continuation(part, escape) {
            whole += start;
            part = input
                .find(|(line, _)| !is_blank(line))
                .map_or("", |(line, _)| line);
        }
        whole += part;
        let (keyword, arguments) = first_word(&whole);
        let mut line = Line {
            location: Location::line(file_name, number),
            keyword: keyword.to_ascii_uppercase(),
            arguments: arguments.to_owned(),
            heredocs: Vec::new(),
        };
        let (keyword, arguments) = match line.keyword.as_str() {
            "ONBUILD" => first_word(arguments),
            _ => (keyword, arguments),
        };
        if matches!(
            keyword.to_ascii_uppercase().as_str(),
            "RUN" | "COPY" | "ADD"
        ) && !matches!(json_list(arguments), Ok(Some(_)))
        {
            for (written, strip_tabs) in heredoc_delimiters(arguments) {
                let end = written.replace(['"', '\'', '\\'], "");
                let mut rest = input.by_ref().map(|(line, _)| line);
                let body = read_heredoc(&mut rest, &end, strip_tabs).ok_or_else(|| {
                    line.location.error(format!(
                        "no line ends the heredoc <<{end}; it needs {end} alone, without spaces"
                    ))
                })?;
                line.heredocs.push(Heredoc {
                    body,
                    is_quoted: end != written,
                    delimiter: end,
                });
            }
        }
        lines.push(line);
    }
    Ok((lines, escape))
}

/// The line without its last escape character, if the next line continues it.
fn strip_continuation(line: &str, escape: char) -> Option<&str> {
    let start = line
        .trim_end_matches([' ', '\t', '\r'])
        .strip_suffix(escape)?;
    (!start.ends_with(escape)).then_some(start)
}

/// Directives count only at the very top.
fn escape_character(text: &str, file_name: &str) -> Result<char, Error> {
    for (line, number) in text.lines().zip(1..) {
        let Some((name, value)) = line
            .trim_start()
            .strip_prefix('#')
            .and_then(|comment| comment.split_once('='))
        else {
            break;
        };
        match (name.trim().to_ascii_lowercase().as_str(), value.trim()) {
            ("escape", "\\") => break,
            ("escape", "`") => return Ok('`'),
            ("escape", _) => {
                return Err(
                    Location::line(file_name, number).error("the escape character must be \\ or `")
                );
            }
            ("syntax" | "check", _) => {}
            _ => break,
        }
    }
    Ok('\\')
}

/// The word that ends each heredoc of a command, and whether tabs are stripped.
fn heredoc_delimiters(arguments: &str) -> Vec<(&str, bool)> {
    let mut ends = Vec::new();
    let mut words = words(arguments, '\\').into_iter().peekable();
    let mut in_arithmetic = false;
    while let Some(word) = words.next() {
        in_arithmetic = (in_arithmetic || word.contains("((")) && !word.contains("))");
        let operator = word
            .trim_start_matches(|c: char| c.is_ascii_digit())
            .strip_prefix("<<");
        let Some(rest) = operator.filter(|_| !in_arithmetic) else {
            continue;
        };
        let end = match rest.strip_prefix('-').unwrap_or(rest) {
            "" => words.peek().copied().unwrap_or_default(),
            end => end,
        };
        if !end.is_empty() && !end.contains(['<', ')']) {
            ends.push((end, rest.starts_with('-')));
        }
    }
    ends
}

fn read_heredoc<'a>(
    lines: &mut impl Iterator<Item = &'a str>,
    end: &str,
    strip_tabs: bool,
) -> Option<String> {
    let mut body = String::new();
    loop {
        let line = lines
            .next()?
            .trim_start_matches(|c| strip_tabs && c == '\t');
        if line == end {
            return Some(body);
        }
        body.extend([line, "\n"]);
    }
}

pub(in crate::recipe) fn first_word(text: &str) -> (&str, &str) {
    let text = text.trim();
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// Splits at spaces that are neither quoted nor escaped. The words keep their quotes.
pub(in crate::recipe) fn words(text: &str, escape: char) -> Vec<&str> {
    let mut quote = None;
    let mut escaped = false;
    let separates = |c: char| {
        match quote {
            _ if escaped => escaped = false,
            _ if c == escape && quote != Some('\'') => escaped = true,
            Some(open) if c == open => quote = None,
            Some(_) => {}
            None if c == '"' || c == '\'' => quote = Some(c),
            None => return c.is_whitespace(),
        }
        false
    };
    text.split(separates)
        .filter(|word| !word.is_empty())
        .collect()
}

/// The strings of a JSON list. Whatever is not JSON is the shell form, such as `[ -e x ]`.
pub(in crate::recipe) fn json_list(text: &str) -> Result<Option<Vec<String>>, String> {
    let Ok(values) = serde_json::from_str::<Vec<serde_json::Value>>(text) else {
        return Ok(None);
    };
    let strings = values
        .iter()
        .map(|value| value.as_str().filter(|text| !text.contains('\0')));
    match strings.map(|text| text.map(str::to_owned)).collect() {
        Some(strings) => Ok(Some(strings)),
        None => Err("a JSON list must hold only strings, without NUL".into()),
    }
}

/// The leading `--name=value` words, and the rest.
pub(in crate::recipe) fn split_flags(
    mut arguments: &str,
    escape: char,
) -> (Vec<(&str, &str)>, &str) {
    let mut flags = Vec::new();
    for flag in words(arguments, escape)
        .into_iter()
        .take_while(|word| word.starts_with("--"))
    {
        flags.push(flag.split_once('=').unwrap_or((flag, "")));
        arguments = arguments.trim_start()[flag.len()..].trim_start();
    }
    (flags, arguments)
}
