//! Escapes untrusted text for error messages and logs.

/// Escapes a guest's text into one line that can't control a terminal or forge a log entry.
pub fn printable(text: &str) -> String {
    let is_separator_or_bidi =
        |character| matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || is_separator_or_bidi(character) {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// As [`printable`], line by line.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_letters_kept() {
        assert_eq!(
            printable("é\x1b[2J\n\u{9b}\u{202e}"),
            r"é\u{1b}[2J\n\u{9b}\u{202e}"
        );
    }

    #[test]
    fn lines_survive_and_escaping_twice_changes_nothing() {
        let once = printable_lines("a\r\nb\rc\x07\n");
        assert_eq!(once, "a\nb\\rc\\u{7}");
        assert_eq!(printable_lines(&once), once);
    }
}
