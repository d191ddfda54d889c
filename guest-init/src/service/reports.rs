//! Parses the reports that a context's script writes. [`interpreter`](super::interpreter) has the
//! format.

use spacelet_protocol::service::BundleKind;

const MAX_HEADER_BYTES: usize = 64;

#[derive(Debug, PartialEq)]
pub enum Report {
    Began,
    Bundle(BundleKind, u64),
    BundleData(Vec<u8>),
    Done,
}

#[derive(Default)]
pub struct ReportParser {
    header: Vec<u8>,
    /// Of the present report: its cell's number, and how many of its bytes are to come.
    number: u64,
    left: u64,
}

impl ReportParser {
    pub fn is_in_bundle(&self) -> bool {
        self.left > 0
    }

    /// Returns the reports on the cell numbered `latest`, or `None` if the stream is malformed.
    pub fn parse(&mut self, mut bytes: &[u8], latest: u64) -> Option<Vec<Report>> {
        let mut reports = Vec::new();
        while let [first, rest @ ..] = bytes {
            let report = if self.is_in_bundle() {
                let piece = bytes.split_off(..self.left.min(bytes.len() as u64) as usize)?;
                self.left -= piece.len() as u64;
                Report::BundleData(piece.into())
            } else if *first == b'\n' {
                bytes = rest;
                self.parse_header()?
            } else if self.header.len() < MAX_HEADER_BYTES {
                bytes = rest;
                self.header.push(*first);
                continue;
            } else {
                return None;
            };
            if self.number == latest {
                reports.push(report);
            }
        }
        Some(reports)
    }

    fn parse_header(&mut self) -> Option<Report> {
        let header = String::from_utf8(std::mem::take(&mut self.header)).ok()?;
        let [kind, number, length] = Vec::from_iter(header.split(' '))[..] else {
            return None;
        };
        self.number = number.parse().ok()?;
        self.left = length.parse().ok()?;
        match (kind, self.left) {
            ("began", 0) => Some(Report::Began),
            ("done", 0) => Some(Report::Done),
            ("display", length) => Some(Report::Bundle(BundleKind::Display, length)),
            ("value", length) => Some(Report::Bundle(BundleKind::Value, length)),
            ("error", length) => Some(Report::Bundle(BundleKind::Error, length)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_survive_any_split_and_those_of_earlier_cells_are_dropped() {
        let stream = b"error 1 2\n\n\ndone 1 0\nbegan 2 0\nvalue 2 1\n\ndone 2 0\n";
        for split in 0..stream.len() {
            let mut parser = ReportParser::default();
            let halves = <[_; 2]>::from(stream.split_at(split));
            let reports = halves.map(|half| parser.parse(half, 2).unwrap());
            assert!(reports.into_iter().flatten().eq([
                Report::Began,
                Report::Bundle(BundleKind::Value, 1),
                Report::BundleData(b"\n".into()),
                Report::Done,
            ]));
        }
    }

    #[test]
    fn malformed_reports_are_refused() {
        for stream in ["hello\n", "done 1 1\n", "value 1 -1\n", &"x".repeat(100)] {
            assert_eq!(ReportParser::default().parse(stream.as_bytes(), 1), None);
        }
    }
}
