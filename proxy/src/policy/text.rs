//! Reads small text files, however an editor saved them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::PolicyError;

const MAX_FILE: usize = 4 << 20;

pub(super) fn read_text(path: &Path) -> Result<String, PolicyError> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?
            .take(MAX_FILE as u64 + 1)
            .read_to_end(&mut bytes)?;
        if bytes.len() > MAX_FILE {
            return Err(io::Error::other("it is larger than 4 MiB"));
        }
        decode(&bytes).map_err(io::Error::other)
    };
    read().map_err(|cause| PolicyError::Read {
        path: path.to_owned(),
        cause,
    })
}

fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>();
        text.ok()
            .filter(|_| rest.is_empty())
            .ok_or("its UTF-16 is damaged; save it as UTF-8".into())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => {
            str::from_utf8(rest).map(str::to_owned).map_err(|error| {
                format!(
                    "line {} is not UTF-8; save it as UTF-8",
                    line_at(rest, error.valid_up_to())
                )
            })
        }
    }
}

pub(super) fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text
        .iter()
        .take(offset)
        .filter(|&&byte| byte == b'\n')
        .count()
}
