//! Reassembles a cell's results and errors, which arrive as bundles split over journal entries.

use spacelet_protocol::service::BundleKind;

use super::cell_event::CellEvent;
use super::rich::{CellError, Rich};

const MAX_BYTES: u64 = 32 << 20;

/// Holds the bundle that is arriving, if there is one.
#[derive(Debug, Default)]
pub(super) struct BundleReader(Option<PartialBundle>);

#[derive(Debug)]
struct PartialBundle {
    kind: BundleKind,
    length: u64,
    bytes: Vec<u8>,
}

impl BundleReader {
    pub(super) fn begin(&mut self, kind: BundleKind, length: u64) -> Option<CellEvent> {
        if length > MAX_BYTES {
            self.0 = None;
            return Some(CellEvent::Missed);
        }
        self.0 = Some(PartialBundle {
            kind,
            length,
            bytes: Vec::new(),
        });
        self.add(&[])
    }

    /// Returns the event once the bundle is whole. Data whose start was missed is dropped.
    pub(super) fn add(&mut self, data: &[u8]) -> Option<CellEvent> {
        self.0.as_mut()?.bytes.extend(data);
        let PartialBundle { kind, bytes, .. } = self
            .0
            .take_if(|bundle| bundle.bytes.len() as u64 >= bundle.length)?;
        let Some(rich) = Rich::parse(&bytes) else {
            return Some(CellEvent::Missed);
        };
        let text = |name| String::from_utf8_lossy(rich.get(name).unwrap_or_default()).into_owned();
        Some(match kind {
            BundleKind::Display => CellEvent::Display(rich),
            BundleKind::Value => CellEvent::Value(rich),
            BundleKind::Error => CellEvent::Error(CellError {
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
        let mut bundles = BundleReader::default();
        let (one, other) = bytes.split_at(split);
        bundles
            .begin(BundleKind::Value, bytes.len() as u64)
            .or_else(|| bundles.add(one))
            .or_else(|| bundles.add(other))
    }

    #[test]
    fn a_bundle_survives_any_split() {
        let bytes = b"3 text/plain\na\nb2 image/png\n\xff\x000 x\n";
        for split in 0..bytes.len() {
            let Some(CellEvent::Value(rich)) = assemble(bytes, split) else {
                panic!("no value with a split at {split}");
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
        let mut bundles = BundleReader::default();
        assert_eq!(
            bundles.begin(BundleKind::Value, MAX_BYTES + 1),
            Some(CellEvent::Missed)
        );
        assert_eq!(bundles.add(b"0 x\n"), None);
    }
}
