//! Results and errors of cells.

use std::collections::BTreeMap;

const MAX_FIELDS: usize = 64;

/// A value in each of the forms that it offers, by media type.
///
/// Untrusted code made it, so treat HTML, SVG and JavaScript as hostile.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Rich(BTreeMap<String, Vec<u8>>);

impl Rich {
    /// One form, such as `text/html` or `image/png`. Images are plain bytes, not base64.
    pub fn get(&self, media_type: &str) -> Option<&[u8]> {
        self.0.get(media_type).map(Vec::as_slice)
    }

    /// The form `text/plain`, which is the value as its language prints it.
    pub fn text(&self) -> Option<&str> {
        str::from_utf8(self.get("text/plain")?).ok()
    }

    /// Every form, with its media type.
    pub fn forms(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.iter().map(|(name, bytes)| (&**name, &**bytes))
    }

    /// Roughly the memory that it takes.
    pub(super) fn size(&self) -> usize {
        let fields = self
            .forms()
            .map(|(name, bytes)| name.len() + bytes.len() + 128);
        fields.sum::<usize>() + 512
    }

    /// Reads the fields of a bundle. Any past the 64th are dropped.
    pub(super) fn parse(mut bytes: &[u8]) -> Option<Self> {
        let mut fields = BTreeMap::new();
        while !bytes.is_empty() && fields.len() < MAX_FIELDS {
            let header = bytes.split_off(..=bytes.iter().position(|&byte| byte == b'\n')?)?;
            let (length, name) = str::from_utf8(header).ok()?.trim_end().split_once(' ')?;
            fields.insert(name.into(), bytes.split_off(..length.parse().ok()?)?.into());
        }
        Some(Self(fields))
    }
}

/// What a cell raised. In bash, a last status other than 0 is an error named `ExitStatus`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct CellError {
    /// Its type, such as `ZeroDivisionError`.
    pub name: String,
    /// Its message.
    pub value: String,
    /// The report that the language would print.
    pub traceback: String,
}
