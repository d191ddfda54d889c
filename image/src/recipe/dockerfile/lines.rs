//! Splits a Dockerfile into instructions, and their arguments into words.

use crate::error::Error;
use crate::recipe::location::Location;

/// An instruction, with its continuation lines joined.
pub(super) struct Line {
    pub location: Location,
    /// In upper case.
    pub keyword: String,
    pub arguments: String,
    pub heredocs: Vec<Heredoc>,
}

pub(super) struct Heredoc {
    /// Its lines, without the tabs that `<<-` removes.
    pub body: String,
    /// The word that ends it.
    pub delimiter: String,
}

/// Returns the escape character too.
pub(super) fn split(text: &str, file_name: &str) -> Result<(Vec<Line>, char), Error> {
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
        if matches!(line.keyword.as_str(), "RUN" | "COPY")
            && !matches!(json_list(arguments), Ok(Some(_)))
        {
            for (end, strip_tabs) in heredoc_delimiters(arguments) {
                let mut rest = input.by_ref().map(|(line, _)| line);
                let heredoc = read_heredoc(&mut rest, &end, strip_tabs).ok_or_else(|| {
                    line.location.error(format!(
                        "no line ends the heredoc <<{end}; it needs {end} alone, without spaces"
                    ))
                })?;
                line.heredocs.push(heredoc);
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
fn heredoc_delimiters(arguments: &str) -> Vec<(String, bool)> {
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
            ends.push((end.replace(['"', '\'', '\\'], ""), rest.starts_with('-')));
        }
    }
    ends
}

fn read_heredoc<'a>(
    lines: &mut impl Iterator<Item = &'a str>,
    end: &str,
    strip_tabs: bool,
) -> Option<Heredoc> {
    let mut body = String::new();
    loop {
        let line = lines
            .next()?
            .trim_start_matches(|c| strip_tabs && c == '\t');
        if line == end {
            return Some(Heredoc {
                body,
                delimiter: end.to_owned(),
            });
        }
        body.extend([line, "\n"]);
    }
}

pub(super) fn first_word(text: &str) -> (&str, &str) {
    let text = text.trim();
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// Splits at spaces that are neither quoted nor escaped. The words keep their quotes.
pub(super) fn words(text: &str, escape: char) -> Vec<&str> {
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
pub(super) fn json_list(text: &str) -> Result<Option<Vec<String>>, String> {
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
