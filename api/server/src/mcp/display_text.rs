//! Chooses the form of a cell's result that a model can best read.

use std::borrow::Cow;

/// In order of preference, for a value whose plain text says nothing.
const READABLE_TYPES: [&str; 4] = [
    "text/markdown",
    "text/latex",
    "application/json",
    "application/vnd.plotly.v1+json",
];
const HTML: &str = "text/html";

pub fn display_text<'a>(forms: impl Iterator<Item = (&'a str, &'a [u8])>) -> Cow<'a, str> {
    let texts = Vec::from_iter(
        forms.filter_map(|(media_type, bytes)| Some((media_type, str::from_utf8(bytes).ok()?))),
    );
    let find = |wanted| {
        let (_, text) = texts.iter().find(|(media_type, _)| *media_type == wanted)?;
        Some(*text)
    };
    let plain = find("text/plain");
    if let Some(text) = plain.filter(|text| !is_placeholder(text)) {
        return without_colours(text);
    }
    let html = find(HTML).map(|html| {
        if html.trim_start().starts_with("<script") {
            "[a script for a browser]"
        } else {
            html
        }
    });
    let any = texts.first().map(|(_, text)| *text);
    let readable = READABLE_TYPES.into_iter().find_map(find);
    let text = readable.or(html).or(plain).or(any);
    text.unwrap_or("[binary data]").into()
}

/// Whether `text` is like `<IPython.core.display.HTML object>`.
fn is_placeholder(text: &str) -> bool {
    text.starts_with('<') && text.ends_with('>') && !text.contains('\n')
}

/// Removes a terminal's sequences for colours and styles, as rich puts in its plain text.
fn without_colours(text: &str) -> Cow<'_, str> {
    let mut pieces = text.split("\x1b[");
    let mut result = Cow::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let rest = piece.trim_start_matches(|letter| matches!(letter, '0'..='9' | ';'));
        match rest.strip_prefix('m') {
            Some(after) => result.to_mut().push_str(after),
            None => result.to_mut().extend(["\x1b[", piece]),
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(forms: &[(&'static str, &'static str)]) -> String {
        display_text(forms.iter().map(|(name, text)| (*name, text.as_bytes()))).into()
    }

    #[test]
    fn plain_text_comes_first_unless_it_is_a_placeholder() {
        let html = (HTML, "<b>x</b>");
        let placeholder = ("text/plain", "<HTML object>");
        assert_eq!(text(&[html, ("text/plain", "x")]), "x");
        assert_eq!(text(&[html, placeholder]), "<b>x</b>");
        assert_eq!(text(&[html, ("text/markdown", "*x*"), placeholder]), "*x*");
        assert_eq!(text(&[("x/y", "z"), placeholder]), "<HTML object>");
        assert_eq!(text(&[("text/csv", "a,b")]), "a,b");
        assert_eq!(text(&[(HTML, " <script>")]), "[a script for a browser]");
        assert_eq!(text(&[]), "[binary data]");
    }

    #[test]
    fn only_colours_are_removed() {
        assert_eq!(without_colours("\x1b[1;31mmé\x1b[0m \x1b[2K"), "mé \x1b[2K");
    }
}
