//! Writing tars, valid or not.

use tar::{EntryType, Header};

pub const MTIME: u64 = 1_700_000_000;

/// One member of a tar. It belongs to root unless told otherwise.
#[derive(Clone)]
pub struct Member {
    pub header: Header,
    path: Vec<u8>,
    link: Vec<u8>,
    bytes: Vec<u8>,
    records: Vec<u8>,
}

pub fn member(
    kind: EntryType,
    path: impl AsRef<[u8]>,
    link: impl AsRef<[u8]>,
    bytes: impl AsRef<[u8]>,
) -> Member {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(bytes.as_ref().len() as u64);
    let member = Member {
        header,
        path: path.as_ref().into(),
        link: link.as_ref().into(),
        bytes: bytes.as_ref().into(),
        records: Vec::new(),
    };
    member.mode(0o644).owner(0, 0).mtime(MTIME)
}

pub fn file(path: impl AsRef<[u8]>, bytes: impl AsRef<[u8]>) -> Member {
    member(EntryType::Regular, path, "", bytes)
}

pub fn folder(path: impl AsRef<[u8]>) -> Member {
    member(EntryType::Directory, path, "", "").mode(0o755)
}

pub fn symlink(path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Member {
    member(EntryType::Symlink, path, target, "").mode(0o777)
}

pub fn hard_link(path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Member {
    member(EntryType::Link, path, target, "")
}

pub fn device(kind: EntryType, path: &str, major: u32, minor: u32) -> Member {
    let mut device = member(kind, path, "", "");
    device.header.set_device_major(major).unwrap();
    device.header.set_device_minor(minor).unwrap();
    device
}

impl Member {
    pub fn mode(mut self, mode: u32) -> Self {
        self.header.set_mode(mode);
        self
    }

    pub fn owner(mut self, uid: u64, gid: u64) -> Self {
        self.header.set_uid(uid);
        self.header.set_gid(gid);
        self
    }

    pub fn mtime(mut self, mtime: u64) -> Self {
        self.header.set_mtime(mtime);
        self
    }

    /// The size that the header claims.
    pub fn size(mut self, size: u64) -> Self {
        self.header.set_size(size);
        self
    }

    pub fn xattr(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.pax(&format!("SCHILY.xattr.{name}"), value)
    }

    pub fn pax(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        let rest = [b" ", key.as_bytes(), b"=", value.as_ref(), b"\n"].concat();
        let length = (rest.len()..).find(|length| length.to_string().len() + rest.len() == *length);
        self.records
            .extend(length.unwrap().to_string().bytes().chain(rest));
        self
    }

    /// Its blocks. Names that don't fit the header are written in GNU's way.
    pub fn blocks(&self) -> Vec<u8> {
        let mut blocks = Vec::new();
        let mut header = self.header.clone();
        let fields = header.as_old_mut();
        for (kind, text, field) in [
            (EntryType::GNULongName, &self.path, &mut fields.name),
            (EntryType::GNULongLink, &self.link, &mut fields.linkname),
        ] {
            let short = text.len().min(field.len());
            field[..short].copy_from_slice(&text[..short]);
            if short < text.len() {
                blocks.extend(member(kind, "long", "", [text, &b"\0"[..]].concat()).blocks());
            }
        }
        if !self.records.is_empty() {
            blocks.extend(member(EntryType::XHeader, "pax", "", &self.records).blocks());
        }
        header.set_cksum();
        blocks.extend_from_slice(header.as_bytes());
        blocks.extend_from_slice(&self.bytes);
        blocks.resize(blocks.len().next_multiple_of(512), 0);
        blocks
    }
}

/// A whole tar.
pub fn tar(members: &[Member]) -> Vec<u8> {
    let mut blocks: Vec<_> = members.iter().map(Member::blocks).collect();
    blocks.push(vec![0; 1024]);
    blocks.concat()
}
