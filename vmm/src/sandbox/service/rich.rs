//! Results and errors of cells, put together from the pieces of a bundle.

use std::collections::BTreeMap;

use spacelet_protocol::service::Bundle;

use super::cell::CellEvent;

const MOST_BYTES: u64 = 32 << 20;
const MOST_FIELDS: usize = 64;

/// A value in each of the forms that it offers, by media type.
///
/// Untrusted code made it, so treat HTML, SVG and JavaScript as you would a stranger's.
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

    fn parse(mut bytes: &[u8]) -> Option<Self> {
        let mut fields = BTreeMap::new();
        while !bytes.is_empty() && fields.len() < MOST_FIELDS {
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

/// The bundle that is arriving: its kind, its length and its bytes so far.
#[derive(Debug, Default)]
pub(super) struct Assembly(Option<(Bundle, u64, Vec<u8>)>);

impl Assembly {
    pub(super) fn begin(&mut self, bundle: Bundle, length: u64) -> Option<CellEvent> {
        self.0 = (length <= MOST_BYTES).then_some((bundle, length, Vec::new()));
        match self.0 {
            Some(_) => self.add(&[]),
            None => Some(CellEvent::Missed),
        }
    }

    /// Pieces whose start was missed are dropped.
    pub(super) fn add(&mut self, piece: &[u8]) -> Option<CellEvent> {
        self.0.as_mut()?.2.extend(piece);
        let (bundle, _, bytes) =
            (self.0).take_if(|(_, length, bytes)| bytes.len() as u64 >= *length)?;
        let Some(rich) = Rich::parse(&bytes) else {
            return Some(CellEvent::Missed);
        };
        let text = |name| String::from_utf8_lossy(rich.get(name).unwrap_or_default()).into_owned();
        Some(match bundle {
            Bundle::Display => CellEvent::Display(rich),
            Bundle::Value => CellEvent::Value(rich),
            Bundle::Error => CellEvent::Error(CellError {
                name: text("name"),
                value: text("value"),
                traceback: text("traceback"),
            }),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assemble(bytes: &[u8], split: usize) -> Option<CellEvent> {
        let (mut assembly, (one, other)) = (Assembly::default(), bytes.split_at(split));
        (assembly.begin(Bundle::Value, bytes.len() as u64))
            .or_else(|| assembly.add(one))
            .or_else(|| assembly.add(other))
    }

    #[test]
    fn a_bundle_survives_any_split() {
        let bytes = b"3 text/plain\na\nb2 image/png\n\xff\x000 x\n";
        for split in 0..bytes.len() {
            let Some(CellEvent::Value(rich)) = assemble(bytes, split) else {
                panic!("nothing came of the split at {split}");
            };
            let forms = [
                ("image/png", &b"\xff\0"[..]),
                ("text/plain", b"a\nb"),
                ("x", b""),
            ];
            assert!(rich.forms().eq(forms));
        }
    }

    #[test]
    fn what_is_malformed_or_too_large_is_missed() {
        for bytes in [
            &b"text"[..],
            b"9 a\nshort",
            b"-1 a\n",
            b"1 \xff\nx",
            b"1\nx",
        ] {
            assert_eq!(assemble(bytes, 1), Some(CellEvent::Missed));
        }
        let mut assembly = Assembly::default();
        assert_eq!(
            assembly.begin(Bundle::Value, MOST_BYTES + 1),
            Some(CellEvent::Missed)
        );
        assert_eq!(assembly.add(b"0 x\n"), None);
    }
}
