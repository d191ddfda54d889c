//! Reading the headers of an untrusted tar.
//!
//! The `tar` crate's own iterator reads extended headers of any size into memory, and cannot tell a
//! whole archive from one that was cut between two members.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;

use tar::{EntryType, Header};

use crate::problem::{Problem, quoted, read_problem};

pub(crate) const BLOCK: u64 = 512;
const MAX_EXTENSION_BYTES: u64 = 1 << 20;
const MAX_EXTENSIONS_IN_A_ROW: usize = 8;
const CUT_SHORT: &str = "the tar archive is cut short";

pub(super) const XATTR_PREFIX: &[u8] = b"SCHILY.xattr.";
/// Set to `y` on a folder that hides what the lower layers of an overlayfs have in it.
pub(super) const OPAQUE_XATTR: &[u8] = b"trusted.overlay.opaque";

// The fields that `OldHeader` lacks, or whose place is needed.
const CHECKSUM: Range<usize> = 148..156;
const MAJOR: Range<usize> = 329..337;
const MINOR: Range<usize> = 337..345;

type PaxRecords = BTreeMap<Vec<u8>, Vec<u8>>;

/// The bytes of a tar.
pub(crate) trait Input: Read {
    /// Skips `count` bytes, or fewer at the end, and returns how many.
    fn skip(&mut self, count: u64) -> io::Result<u64>;
}

/// A header, with the extended headers before it taken into account.
pub(crate) struct Member {
    pub(super) kind: EntryType,
    pub(super) path: Vec<u8>,
    pub(super) link: Vec<u8>,
    pub(super) mode: u16,
    pub(super) uid: u32,
    pub(super) gid: u32,
    pub(super) mtime: u32,
    pub(super) device: (u32, u32),
    pub(super) xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// Where its bytes begin in the tar.
    pub(crate) offset: u64,
    pub(crate) size: u64,
}

pub(crate) struct TarHeaderReader<'a> {
    input: &'a mut dyn Input,
    position: u64,
    /// The size of the last member, which is skipped only once the caller has accepted its header.
    unread: u64,
    has_end_marker: bool,
}

impl<'a> TarHeaderReader<'a> {
    pub(crate) fn new(input: &'a mut dyn Input) -> Self {
        Self {
            input,
            position: 0,
            unread: 0,
            has_end_marker: false,
        }
    }

    /// Fails unless the members were followed by the block of zeros that ends an archive.
    pub(crate) fn check_end_marker(&self) -> Result<(), Problem> {
        if self.has_end_marker {
            Ok(())
        } else {
            Err(CUT_SHORT.into())
        }
    }

    pub(crate) fn next_member(&mut self) -> Result<Option<Member>, Problem> {
        let mut records = PaxRecords::new();
        for extensions in 0..=MAX_EXTENSIONS_IN_A_ROW {
            let Some(header) = self.read_header()? else {
                return if extensions == 0 {
                    Ok(None)
                } else {
                    Err(CUT_SHORT.into())
                };
            };
            match header.entry_type() {
                EntryType::GNULongName => {
                    records.insert(b"path".into(), until_nul(&self.read_extension(&header)?));
                }
                EntryType::GNULongLink => {
                    records.insert(
                        b"linkpath".into(),
                        until_nul(&self.read_extension(&header)?),
                    );
                }
                EntryType::XHeader => {
                    parse_pax_records(&self.read_extension(&header)?, &mut records)
                        .ok_or("the tar archive has a malformed PAX header")?
                }
                // Docker and umoci ignore it too.
                EntryType::XGlobalHeader => drop(self.read_extension(&header)?),
                _ => {
                    let member = parse_member(&header, records, self.position)?;
                    self.unread = member.size;
                    return Ok(Some(member));
                }
            }
        }
        Err("the tar archive has too many extended headers in a row".into())
    }

    fn read_header(&mut self) -> Result<Option<Header>, Problem> {
        let unread = std::mem::take(&mut self.unread);
        if self.skip(unread)? < unread {
            return Err(CUT_SHORT.into());
        }
        self.skip(self.position.next_multiple_of(BLOCK) - self.position)?;
        let is_first = self.position == 0;
        let block = self.read(BLOCK)?;
        if block.iter().all(|&byte| byte == 0) {
            self.has_end_marker = block.len() as u64 == BLOCK;
            return Ok(None);
        }
        if is_header(&block) {
            Ok(Some(Header::from_byte_slice(&block).clone()))
        } else if is_first {
            Err("it is not a tar archive".into())
        } else if (block.len() as u64) < BLOCK {
            Err(CUT_SHORT.into())
        } else {
            Err("the tar archive has a damaged header".into())
        }
    }

    fn read_extension(&mut self, header: &Header) -> Result<Vec<u8>, Problem> {
        let size = parse_number(&header.as_old().size)
            .filter(|size| *size <= MAX_EXTENSION_BYTES)
            .ok_or("the tar archive has an extended header past the limit of 1 MiB")?;
        let bytes = self.read(size)?;
        if bytes.len() as u64 != size {
            return Err(CUT_SHORT.into());
        }
        Ok(bytes)
    }

    fn read(&mut self, count: u64) -> Result<Vec<u8>, Problem> {
        let mut bytes = Vec::with_capacity(count as usize);
        let mut input = (&mut self.input).take(count);
        self.position += input.read_to_end(&mut bytes).map_err(read_problem)? as u64;
        Ok(bytes)
    }

    fn skip(&mut self, count: u64) -> Result<u64, Problem> {
        let skipped = self.input.skip(count).map_err(read_problem)?;
        self.position += skipped;
        Ok(skipped)
    }
}

/// Whether `block` is a header with the right checksum.
pub(crate) fn is_header(block: &[u8]) -> bool {
    let summed = |(at, &byte): (usize, &u8)| if CHECKSUM.contains(&at) { b' ' } else { byte };
    let sum = block.iter().enumerate().map(summed).map(u64::from).sum();
    block.len() as u64 == BLOCK && parse_number(&block[CHECKSUM]) == Some(sum)
}

fn parse_member(header: &Header, mut records: PaxRecords, offset: u64) -> Result<Member, Problem> {
    let mut text = |key: &[u8]| records.remove(key).filter(|text| !text.is_empty());
    let path = text(b"GNU.sparse.name")
        .or_else(|| text(b"path"))
        .unwrap_or_else(|| header.path_bytes().into());
    let link = text(b"linkpath").or_else(|| Some(header.link_name_bytes()?.into()));
    let kind = match header.entry_type() {
        _ if records.keys().any(|key| key.starts_with(b"GNU.sparse.")) => EntryType::GNUSparse,
        EntryType::Regular if path.ends_with(b"/") => EntryType::Directory,
        EntryType::Continuous => EntryType::Regular,
        kind => kind,
    };
    if kind == EntryType::GNUSparse {
        return Err(format!(
            "{} is a sparse file; make the archive without --sparse",
            quoted(&path)
        ));
    }

    let field = |key: &str, in_header: &[u8], max: u64| {
        let value = match records.get(key.as_bytes()) {
            Some(text) if key == "mtime" && text.starts_with(b"-") => Some(0),
            Some(text) => text
                .split(|&byte| byte == b'.')
                .next()
                .and_then(parse_decimal),
            None if key == "mtime" && in_header[0] == 0xff => Some(0),
            None => parse_number(in_header),
        };
        value
            .filter(|value| *value <= max)
            .ok_or_else(|| format!("{} has an invalid {key}", quoted(&path)))
    };
    let max_id = u64::from(u32::MAX) - 1;
    Ok(Member {
        kind,
        link: link.unwrap_or_default(),
        mode: (field("mode", &header.as_old().mode, u64::MAX)? & 0o7777) as u16,
        uid: field("uid", &header.as_old().uid, max_id)? as u32,
        gid: field("gid", &header.as_old().gid, max_id)? as u32,
        mtime: field("mtime", &header.as_old().mtime, u64::MAX)?.min(u32::MAX.into()) as u32,
        device: match kind {
            EntryType::Char | EntryType::Block => (
                field("major number", &header.as_bytes()[MAJOR], 0xfff)? as u32,
                field("minor number", &header.as_bytes()[MINOR], 0xf_ffff)? as u32,
            ),
            _ => (0, 0),
        },
        size: match kind {
            EntryType::Regular => field("size", &header.as_old().size, u64::MAX)?,
            _ => 0,
        },
        xattrs: records
            .into_iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(XATTR_PREFIX)?.into(), value)))
            .collect(),
        offset,
        path,
    })
}

/// Each record is `LENGTH KEY=VALUE\n`, and a value may hold any byte.
fn parse_pax_records(mut bytes: &[u8], records: &mut PaxRecords) -> Option<()> {
    while !bytes.is_empty() {
        let space = bytes.iter().position(|&byte| byte == b' ')?;
        let (record, rest) =
            bytes.split_at_checked(parse_decimal(&bytes[..space])?.try_into().ok()?)?;
        let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = record.iter().position(|&byte| byte == b'=')?;
        records.insert(record[..equals].into(), record[equals + 1..].into());
        bytes = rest;
    }
    Some(())
}

fn parse_decimal(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// A header's number: octal, empty, or binary with the top bit set.
fn parse_number(field: &[u8]) -> Option<u64> {
    if let [0x80, bytes @ ..] = field {
        let shift_in = |value: u64, &byte| Some(value.checked_mul(256)? | u64::from(byte));
        return bytes.iter().try_fold(0, shift_in);
    }
    match str::from_utf8(field).ok()?.trim_matches([' ', '\0']) {
        "" => Some(0),
        digits => u64::from_str_radix(digits, 8).ok(),
    }
}

fn until_nul(text: &[u8]) -> Vec<u8> {
    text.iter().copied().take_while(|&byte| byte != 0).collect()
}
