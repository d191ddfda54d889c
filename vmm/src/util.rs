//! Small helpers that several modules share.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose data stays valid even if a holder panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Held by tests that fork, and by those that a fork's copy of their mappings would upset.
#[cfg(all(test, feature = "zygote"))]
pub(crate) static FORKING: Mutex<()> = Mutex::new(());

/// Makes a guest's text one line that can't act on a terminal or a log.
pub(crate) fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || reorders(character) {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// For a name that becomes a folder's.
#[cfg(feature = "sandbox")]
pub(crate) fn check_name(name: &str) -> crate::Result<()> {
    const LONGEST: usize = 128;
    if name.len() <= LONGEST
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && (name.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    {
        return Ok(());
    }
    Err(crate::Error::invalid(
        format!("the name {:?}", &name[..name.floor_char_boundary(LONGEST)]),
        format!(
            "must be 1 to {LONGEST} letters, digits, '-', '_' or '.', and start with a letter or digit"
        ),
    ))
}

/// As [`printable`], line by line.
pub(crate) fn printable_lines(text: &str) -> String {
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
