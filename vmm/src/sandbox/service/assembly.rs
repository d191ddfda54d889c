//! Puts a cell's results and errors together from the pieces of a bundle.

use spacelet_protocol::service::Bundle;

use super::cell_event::CellEvent;
use super::rich::{CellError, Rich};

const MOST_BYTES: u64 = 32 << 20;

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
