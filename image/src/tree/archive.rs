//! Reading the headers of an untrusted tar.
//!
//! The `tar` crate's own iterator reads extended headers of any size into memory, and cannot tell a
//! whole archive from one that was cut between two members.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;

use tar::{EntryType, Header};

use crate::problem::{Problem, quoted};

pub(crate) const BLOCK: u64 = 512;
const MAX_EXTENSION: u64 = 1 << 20;
const MAX_EXTENSIONS_IN_A_ROW: usize = 8;
const CUT_SHORT: &str = "the tar archive is cut short";

pub(super) const XATTR_PREFIX: &[u8] = b"SCHILY.xattr.";

const MODE: Range<usize> = 100..108;
const UID: Range<usize> = 108..116;
const GID: Range<usize> = 116..124;
const SIZE: Range<usize> = 124..136;
const MTIME: Range<usize> = 136..148;
const CHECKSUM: Range<usize> = 148..156;
const MAJOR: Range<usize> = 329..337;
const MINOR: Range<usize> = 337..345;

type Records = BTreeMap<Vec<u8>, Vec<u8>>;

/// The bytes of a tar.
pub(crate) trait Input: Read {
    /// Passes over `count` bytes, or fewer at the end, and tells how many.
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

pub(crate) struct Reader<'a> {
    input: &'a mut dyn Input,
    position: u64,
    /// The bytes of the last member, which are passed over only once the caller has accepted it.
    unread: u64,
    is_closed: bool,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(input: &'a mut dyn Input) -> Self {
        Self {
            input,
            position: 0,
            unread: 0,
            is_closed: false,
        }
    }

    /// Fails unless the members were followed by the mark that ends an archive.
    pub(crate) fn check_closed(&self) -> Result<(), Problem> {
        self.is_closed.then_some(()).ok_or(CUT_SHORT.into())
    }

    pub(crate) fn next_member(&mut self) -> Result<Option<Member>, Problem> {
        let mut records = Records::new();
        for extensions in 0..=MAX_EXTENSIONS_IN_A_ROW {
            let Some(header) = self.header()? else {
                return (extensions == 0).then_some(None).ok_or(CUT_SHORT.into());
            };
            match header.entry_type() {
                EntryType::GNULongName => {
                    records.insert(b"path".into(), until_nul(self.extension(&header)?));
                }
                EntryType::GNULongLink => {
                    records.insert(b"linkpath".into(), until_nul(self.extension(&header)?));
                }
                EntryType::XHeader => parse_records(&self.extension(&header)?, &mut records)
                    .ok_or("the tar archive has a malformed PAX header")?,
                // Docker and umoci ignore it too.
                EntryType::XGlobalHeader => drop(self.extension(&header)?),
                _ => {
                    let member = member(&header, records, self.position)?;
                    self.unread = member.size;
                    return Ok(Some(member));
                }
            }
        }
        Err("the tar archive has too many extended headers in a row".into())
    }

    fn header(&mut self) -> Result<Option<Header>, Problem> {
        let unread = std::mem::take(&mut self.unread);
        if self.skip(unread)? < unread {
            return Err(CUT_SHORT.into());
        }
        self.skip(self.position.next_multiple_of(BLOCK) - self.position)?;
        let is_first = self.position == 0;
        let block = self.read(BLOCK)?;
        if block.iter().all(|&byte| byte == 0) {
            self.is_closed = block.len() as u64 == BLOCK;
            return Ok(None);
        }
        match (is_header(&block), is_first) {
            (true, _) => Ok(Some(Header::from_byte_slice(&block).clone())),
            (false, true) => Err("it is not a tar archive".into()),
            _ if (block.len() as u64) < BLOCK => Err(CUT_SHORT.into()),
            _ => Err("the tar archive has a damaged header".into()),
        }
    }

    fn extension(&mut self, header: &Header) -> Result<Vec<u8>, Problem> {
        let size = number(&header.as_bytes()[SIZE])
            .filter(|size| *size <= MAX_EXTENSION)
            .ok_or("the tar archive has an extended header past the limit of 1 MiB")?;
        let bytes = self.read(size)?;
        let is_whole = bytes.len() as u64 == size;
        is_whole.then_some(bytes).ok_or(CUT_SHORT.into())
    }

    fn read(&mut self, count: u64) -> Result<Vec<u8>, Problem> {
        let mut bytes = Vec::with_capacity(count as usize);
        let mut input = (&mut self.input).take(count);
        self.position += input.read_to_end(&mut bytes).map_err(unreadable)? as u64;
        Ok(bytes)
    }

    fn skip(&mut self, count: u64) -> Result<u64, Problem> {
        let skipped = self.input.skip(count).map_err(unreadable)?;
        self.position += skipped;
        Ok(skipped)
    }
}

pub(crate) fn unreadable(error: io::Error) -> Problem {
    match error.kind() {
        ErrorKind::UnexpectedEof => "it is cut short".into(),
        _ => error.to_string(),
    }
}

/// Whether `block` is a header with the right checksum.
pub(crate) fn is_header(block: &[u8]) -> bool {
    let summed = |(at, &byte): (usize, &u8)| if CHECKSUM.contains(&at) { b' ' } else { byte };
    let sum = block.iter().enumerate().map(summed).map(u64::from).sum();
    block.len() as u64 == BLOCK && number(&block[CHECKSUM]) == Some(sum)
}

fn member(header: &Header, mut records: Records, offset: u64) -> Result<Member, Problem> {
    let mut text = |key: &[u8]| records.remove(key).filter(|text| !text.is_empty());
    let path = (text(b"GNU.sparse.name").or_else(|| text(b"path")))
        .unwrap_or_else(|| header.path_bytes().into());
    let link = text(b"linkpath").or_else(|| Some(header.link_name_bytes()?.into()));
    let kind = match header.entry_type() {
        _ if records.keys().any(|key| key.starts_with(b"GNU.sparse.")) => EntryType::GNUSparse,
        EntryType::Regular if path.ends_with(b"/") => EntryType::Directory,
        EntryType::Continuous => EntryType::Regular,
        kind => kind,
    };
    if kind == EntryType::GNUSparse {
        let advice = "make the archive without --sparse";
        return Err(format!("{} is a sparse file; {advice}", quoted(&path)));
    }

    let field = |key: &str, place: Range<usize>, max: u64| {
        let value = match records.get(key.as_bytes()) {
            Some(text) if key == "mtime" && text.starts_with(b"-") => Some(0),
            Some(text) => text.split(|&byte| byte == b'.').next().and_then(decimal),
            None if key == "mtime" && header.as_bytes()[place.start] == 0xff => Some(0),
            None => number(&header.as_bytes()[place]),
        };
        (value.filter(|value| *value <= max))
            .ok_or_else(|| format!("{} has an invalid {key}", quoted(&path)))
    };
    let max_id = u64::from(u32::MAX) - 1;
    Ok(Member {
        kind,
        link: link.unwrap_or_default(),
        mode: (field("mode", MODE, u64::MAX)? & 0o7777) as u16,
        uid: field("uid", UID, max_id)? as u32,
        gid: field("gid", GID, max_id)? as u32,
        mtime: field("mtime", MTIME, u64::MAX)?.min(u32::MAX.into()) as u32,
        device: match kind {
            EntryType::Char | EntryType::Block => (
                field("major number", MAJOR, 0xfff)? as u32,
                field("minor number", MINOR, 0xf_ffff)? as u32,
            ),
            _ => (0, 0),
        },
        size: match kind {
            EntryType::Regular => field("size", SIZE, u64::MAX)?,
            _ => 0,
        },
        xattrs: (records.into_iter())
            .filter_map(|(key, value)| Some((key.strip_prefix(XATTR_PREFIX)?.into(), value)))
            .collect(),
        offset,
        path,
    })
}

/// Each record is `LENGTH KEY=VALUE\n`, and a value may hold any byte.
fn parse_records(mut bytes: &[u8], records: &mut Records) -> Option<()> {
    while !bytes.is_empty() {
        let space = bytes.iter().position(|&byte| byte == b' ')?;
        let (record, rest) = bytes.split_at_checked(decimal(&bytes[..space])?.try_into().ok()?)?;
        let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = record.iter().position(|&byte| byte == b'=')?;
        records.insert(record[..equals].into(), record[equals + 1..].into());
        bytes = rest;
    }
    Some(())
}

fn decimal(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// A header's number: octal, empty, or binary with the top bit set.
fn number(field: &[u8]) -> Option<u64> {
    if let [0x80, bytes @ ..] = field {
        let shift_in = |value: u64, &byte| Some(value.checked_mul(256)? | u64::from(byte));
        return bytes.iter().try_fold(0, shift_in);
    }
    match str::from_utf8(field).ok()?.trim_matches([' ', '\0']) {
        "" => Some(0),
        digits => u64::from_str_radix(digits, 8).ok(),
    }
}

fn until_nul(mut text: Vec<u8>) -> Vec<u8> {
    text.truncate(
        text.iter()
            .position(|&byte| byte == 0)
            .unwrap_or(text.len()),
    );
    text
}
