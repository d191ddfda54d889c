//! The tool that replaces exact text in a file. All other bytes stay as they are.

use std::borrow::Cow;
use std::iter;

use memchr::memchr_iter;
use memchr::memmem::{self, Finder};
use serde::Deserialize;
use tokio::task::spawn_blocking;

use super::tool_output::ToolOutput;
use super::workspace::Workspace;
use crate::{Code, Problem, Result};

const MAX_FILE_BYTES: usize = 16 << 20;
const MAX_LINES_NAMED: usize = 10;
const BYTE_ORDER_MARK: &str = "\u{feff}";
const UTF16_MARKS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    path: String,
    old_text: String,
    new_text: String,
    #[serde(default)]
    replace_all: bool,
}

struct Edited {
    contents: Vec<u8>,
    /// Says what was replaced.
    summary: String,
}

pub async fn edit(sandbox: &Workspace, edit: Edit, output: &mut ToolOutput) -> Result<()> {
    let path = sandbox.folder.join(&edit.path);
    // Clients send a model's calls at the same time, and no edit may undo another.
    let _guard = sandbox.entry.edit_lock.lock().await;
    let mut reader = sandbox.files().open(&path).await?;
    let mut contents = Vec::new();
    while let Some(chunk) = reader.chunk().await? {
        contents.extend(chunk);
        if reader.info().size.max(contents.len() as u64) > MAX_FILE_BYTES as u64 {
            return Err(too_large());
        }
    }
    let edited = spawn_blocking(move || edit.apply(&contents)).await??;
    let info = sandbox.files().write(&path, edited.contents).await?;
    output.note(format!("Edited {:?}: {}.", info.path, edited.summary));
    Ok(())
}

impl Edit {
    fn apply(&self, contents: &[u8]) -> Result<Edited> {
        let (old, new) = self.texts_for(contents)?;
        let finder = Finder::new(old.as_bytes());
        // Matches that overlap are ambiguous too.
        let step = if self.replace_all { old.len() } else { 1 };
        let next = |start: &usize| {
            let from = start + step;
            Some(from + finder.find(&contents[from..])?)
        };
        let matches = iter::successors(finder.find(contents), next);
        let first_matches = Vec::from_iter(matches.clone().take(MAX_LINES_NAMED + 1));
        let lines = name_lines(contents, &first_matches);
        match first_matches.len() {
            0 => {
                return Err(invalid(
                    "old_text is not in the file, which is unchanged; it must match exactly, with its spaces and tabs",
                ));
            }
            2.. if !self.replace_all => {
                return Err(invalid(&format!(
                    "old_text is in the file several times, at {lines}, so nothing was changed; include more of the text around it, or set replace_all"
                )));
            }
            _ => {}
        }
        let mut edited = Vec::with_capacity(contents.len());
        let mut copied = 0;
        let mut count = 0;
        for start in matches {
            edited.extend(&contents[copied..start]);
            edited.extend(new.as_bytes());
            copied = start + old.len();
            count += 1;
            if edited.len() > 2 * MAX_FILE_BYTES {
                return Err(too_large());
            }
        }
        edited.extend(&contents[copied..]);
        let plural = if count == 1 { "" } else { "s" };
        Ok(Edited {
            contents: edited,
            summary: format!("{count} replacement{plural}, at {lines}"),
        })
    }

    /// The old and the new text, with the file's own line endings and without its byte order mark.
    fn texts_for(&self, contents: &[u8]) -> Result<(Cow<'_, str>, Cow<'_, str>)> {
        let mut old = self.old_text.as_str();
        let mut new = self.new_text.as_str();
        if contents.starts_with(BYTE_ORDER_MARK.as_bytes())
            && let Some(rest) = old.strip_prefix(BYTE_ORDER_MARK)
        {
            old = rest;
            new = new.strip_prefix(BYTE_ORDER_MARK).unwrap_or(new);
        }
        if old.is_empty() {
            return Err(invalid("old_text is empty; write_file makes a new file"));
        }
        if old == new {
            return Err(invalid("old_text and new_text are the same"));
        }
        if UTF16_MARKS.iter().any(|mark| contents.starts_with(mark)) {
            return Err(invalid("the file is in UTF-16; convert it with iconv"));
        }
        if !(old.is_ascii() && new.is_ascii()) && str::from_utf8(contents).is_err() {
            return Err(invalid(
                "the file is not in UTF-8, so old_text and new_text must be ASCII",
            ));
        }
        if needs_crlf(contents, old) {
            return Ok((with_crlf(old).into(), with_crlf(new).into()));
        }
        Ok((old.into(), new.into()))
    }
}

/// Models write `\n` whatever a file has. Text with a `\r` of its own is taken literally.
fn needs_crlf(contents: &[u8], old: &str) -> bool {
    if old.contains('\r') || memmem::find(contents, b"\r\n").is_none() {
        return false;
    }
    let Some(start) = memmem::find(contents, old.as_bytes()) else {
        return true;
    };
    // A file may mix both endings, so the line of the match decides.
    let line_end = memchr_iter(b'\n', &contents[start..]).next();
    let line_end = line_end.map(|offset| start + offset);
    line_end
        .or_else(|| memchr_iter(b'\n', contents).next_back())
        .is_some_and(|end| contents[..end].ends_with(b"\r"))
}

fn with_crlf(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\n', "\r\n")
}

/// Such as `line 3` or `lines 3, 8, ...`.
fn name_lines(contents: &[u8], offsets: &[usize]) -> String {
    let line = |offset: &usize| (memchr_iter(b'\n', &contents[..*offset]).count() + 1).to_string();
    let mut numbers = Vec::from_iter(offsets.iter().take(MAX_LINES_NAMED).map(line));
    numbers.dedup();
    if offsets.len() > MAX_LINES_NAMED {
        numbers.push("...".into());
    }
    let plural = if numbers.len() == 1 { "" } else { "s" };
    format!("line{plural} {}", numbers.join(", "))
}

fn invalid(cause: &str) -> Problem {
    Code::Invalid.because(cause)
}

fn too_large() -> Problem {
    let limit = MAX_FILE_BYTES >> 20;
    Code::TooLarge.because(format!(
        "this tool edits files of up to {limit} MiB; use a command instead"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn apply(contents: &[u8], old: &str, new: &str, replace_all: bool) -> Result<Edited> {
        let edit = Edit {
            path: String::new(),
            old_text: old.into(),
            new_text: new.into(),
            replace_all,
        };
        edit.apply(contents)
    }

    #[track_caller]
    fn assert_edit(contents: &[u8], old: &str, new: &str, expected: &[u8]) {
        let edited = apply(contents, old, new, false).unwrap().contents;
        assert_eq!(
            edited.escape_ascii().to_string(),
            expected.escape_ascii().to_string()
        );
    }

    #[track_caller]
    fn refusal(contents: &[u8], old: &str, new: &str) -> String {
        apply(contents, old, new, false).err().unwrap().detail
    }

    #[test]
    fn the_text_takes_the_line_endings_of_its_place() {
        assert_edit(b"a\nb", "a", "$1\\n\n", b"$1\\n\n\nb");
        assert_edit(b"a\r\nb\r\n", "a\nb", "x\ny", b"x\r\ny\r\n");
        assert_edit(b"a\r\nb", "b", "x\ny", b"a\r\nx\r\ny");
        assert_edit(b"a\r\nb\r\n", "\nb", "", b"a\r\n");
        assert_edit(b"a\r\nb\nc\n", "b", "x\ny", b"a\r\nx\ny\nc\n");
        assert_edit(b"a\r\nb\nc\n", "a", "x\ny", b"x\r\ny\r\nb\nc\n");
        assert_edit(b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n");
    }

    #[test]
    fn a_byte_order_mark_and_other_encodings_are_kept() {
        for old in ["a", "\u{feff}a"] {
            assert_edit("\u{feff}ab".as_bytes(), old, "é", "\u{feff}éb".as_bytes());
        }
        assert_edit(b"caf\xe9 = 1", "1", "2", b"caf\xe9 = 2");
        assert!(refusal(b"caf\xe9 = 1", "1", "é").contains("not in UTF-8"));
        assert!(refusal(b"\xff\xfea\0", "a", "bc").contains("UTF-16"));
    }

    #[test]
    fn the_match_must_be_the_only_one_unless_all_are_wanted() {
        assert!(refusal(b"a", "b", "c").contains("not in the file"));
        assert!(refusal(b"a", "", "c").contains("empty"));
        assert!(refusal(b"a\n\na", "a", "b").contains("at lines 1, 3,"));
        assert!(refusal(b"aaa", "aa", "b").contains("several times"));
        let edited = apply(b"aaa\naa", "aa", "aab", true).unwrap();
        assert_eq!(edited.contents, b"aaba\naab");
        assert_eq!(edited.summary, "2 replacements, at lines 1, 2");
    }
}
