//! Reads a batch's runs: one JSON object on each line that isn't blank.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use spacelet_server::v1::RunFields;
use spacelet_server::{Code, Result};

const MAX_LINE_BYTES: u64 = 64 << 20;

/// Yields the lines with their numbers. A line over the limit is cut one byte past it.
pub fn lines(input: impl Read) -> impl Iterator<Item = io::Result<(usize, Vec<u8>)>> {
    let decoded = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(input);
    let mut reader = BufReader::new(decoded);
    let mut read_line = move |number| {
        let mut line = Vec::new();
        let length = (&mut reader)
            .take(MAX_LINE_BYTES + 1)
            .read_until(b'\n', &mut line)?;
        if line.pop_if(|byte| *byte == b'\n').is_none() && length as u64 > MAX_LINE_BYTES {
            reader.skip_until(b'\n')?;
        }
        Ok((length > 0).then_some((number, line)))
    };
    (1..)
        .map_while(move |number| read_line(number).transpose())
        .filter(|line| !matches!(line, Ok((_, text)) if text.trim_ascii().is_empty()))
}

pub fn parse(number: usize, line: &[u8]) -> Result<RunFields> {
    let invalid = |problem: &str| Code::Invalid.because(format!("line {number} {problem}"));
    if line.len() as u64 > MAX_LINE_BYTES {
        return Err(invalid(&format!(
            "is longer than {} MiB",
            MAX_LINE_BYTES >> 20
        )));
    }
    let fields: RunFields = serde_json::from_slice(line).map_err(|error| {
        let cause = error.to_string().replace("at line 1 column", "at column");
        invalid(&format!("is not one whole JSON object: {cause}"))
    })?;
    // On the emulated host, the outer process allows only what the flags do.
    if fields.contains_key("policy") {
        return Err(invalid(
            "has a `policy`, which only --allow and --deny can set",
        ));
    }
    Ok(fields)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Vec<Result<RunFields, String>> {
        lines(bytes)
            .map(|line| {
                let (number, line) = line.unwrap();
                parse(number, &line).map_err(|problem| problem.detail)
            })
            .collect()
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = "{\"code\": \"é\"}\n{\"stdin\": \"2\"}\n";
        let expected = read(clean.as_bytes());
        assert!(expected.len() == 2 && expected.iter().all(Result::is_ok));
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        let spaced = clean.replace('\n', " \n\t\n");
        for bytes in [
            windows.as_bytes(),
            &utf16,
            spaced.as_bytes(),
            clean.trim_end().as_bytes(),
        ] {
            assert_eq!(read(bytes), expected);
        }
    }

    #[test]
    fn a_bad_line_is_named_and_the_next_is_read() {
        let results = read(b"\n[1]\n{\"code\": \"\xe9\"}\n{\"policy\": {}}\n{}");
        let starts = ["line 2 is not", "line 3 is not", "line 4 has a `policy`"];
        for (result, start) in results.iter().zip(starts) {
            assert!(
                result.as_ref().unwrap_err().starts_with(start),
                "{result:?}"
            );
        }
        assert_eq!(results[3..], [Ok(RunFields::new())]);
    }
}
