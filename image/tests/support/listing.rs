//! All that a tree holds, read by other programs than ours.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::UNIX_EPOCH;

use rustix::fs::{lgetxattr, llistxattr, major, minor};
use tar::EntryType;

use super::images::{TAG, umoci};
use super::run;

/// By path, with no leading slash and with bytes escaped as by `escape_ascii`.
pub type Listing = BTreeMap<String, Item>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Item {
    /// `folder`, `fifo`, `file TEXT`, `link TARGET`, `char MAJOR:MINOR` or `block MAJOR:MINOR`.
    pub content: String,
    pub mode: u32,
    pub owner: (u64, u64),
    pub mtime: u64,
    pub xattrs: BTreeMap<String, Vec<u8>>,
    /// All its paths, if it has several.
    pub names: Vec<String>,
}

/// Unpacks a layout's image into `folder/bundle/rootfs`, with owners only if this process is root.
pub fn umoci_unpack(layout: &Path, folder: &Path) -> PathBuf {
    let image = format!("{}:{TAG}", layout.display());
    let bundle = folder.join("bundle");
    let rootless = format!("--rootless={}", !is_root());
    umoci(&[
        "unpack",
        &rootless,
        "--image",
        &image,
        bundle.to_str().unwrap(),
    ]);
    bundle.join("rootfs")
}

/// Compares with a listing of [`umoci_unpack`]'s folder, in all that umoci could set.
pub fn assert_as_unpacked(ours: &Listing, unpacked: &Listing) {
    let comparable = |listing: &Listing| {
        let mut listing = listing.clone();
        for item in listing.values_mut().filter(|_| !is_root()) {
            item.owner = (0, 0);
            item.xattrs
                .retain(|name, _| name.starts_with("user.") && name != "user.rootlesscontainers");
        }
        listing
    };
    let ours = comparable(ours);
    let mut unpacked = comparable(unpacked);
    // umoci leaves the present time on some folders in which it has removed something.
    let recently = UNIX_EPOCH.elapsed().unwrap().as_secs() - 3600;
    for (path, item) in &mut unpacked {
        if item.content == "folder" && item.mtime > recently {
            item.mtime = ours.get(path).map_or(0, |ours| ours.mtime);
        }
    }
    assert_same(&ours, &unpacked);
}

#[track_caller]
pub fn assert_same(left: &Listing, right: &Listing) {
    for path in left.keys().chain(right.keys()) {
        assert_eq!(left.get(path), right.get(path), "{path}");
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn of_folder(root: &Path) -> Listing {
    let mut listing = Listing::new();
    let mut inodes = HashMap::<u64, Vec<String>>::new();
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder)
            .unwrap()
            .map(|child| child.unwrap().path())
        {
            let name = escape(path.strip_prefix(root).unwrap().as_os_str().as_bytes());
            let stat = path.symlink_metadata().unwrap();
            let device = format!("{}:{}", major(stat.rdev()), minor(stat.rdev()));
            let content = match stat.file_type() {
                kind if kind.is_dir() => "folder".into(),
                kind if kind.is_fifo() => "fifo".into(),
                kind if kind.is_char_device() => format!("char {device}"),
                kind if kind.is_block_device() => format!("block {device}"),
                kind if kind.is_file() => describe(&fs::read(&path).unwrap()),
                _ => format!(
                    "link {}",
                    escape(fs::read_link(&path).unwrap().as_os_str().as_bytes())
                ),
            };
            let item = Item {
                content,
                mode: stat.mode() & 0o7777,
                owner: (stat.uid().into(), stat.gid().into()),
                mtime: stat.mtime() as u64,
                xattrs: xattrs(&path),
                names: Vec::new(),
            };
            inodes.entry(stat.ino()).or_default().push(name.clone());
            listing.insert(name, item);
            if stat.is_dir() {
                folders.push(path);
            }
        }
    }
    with_names(listing, inodes.into_values())
}

fn xattrs(path: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut names = vec![0u8; 4096];
    let mut value = vec![0u8; 4096];
    let length = llistxattr(path, &mut names[..]).unwrap();
    let names = names[..length].split(|&byte| byte == 0);
    let read = |name: &[u8]| {
        let length = lgetxattr(path, OsStr::from_bytes(name), &mut value[..]).unwrap();
        (escape(name), value[..length].to_vec())
    };
    names
        .filter(|name| !name.is_empty() && name != b"security.selinux")
        .map(read)
        .collect()
}

pub fn of_disk(squashfs: &Path) -> Listing {
    of_tar(&run(Command::new("sqfs2tar")
        .arg("--no-skip")
        .arg(squashfs)))
}

/// For GNU's format, with PAX headers only for extended attributes.
pub fn of_tar(tar: &[u8]) -> Listing {
    let mut listing = Listing::new();
    let mut links = HashMap::<String, Vec<String>>::new();
    let mut long_name = None;
    let mut long_link = None;
    let mut xattrs = BTreeMap::new();
    // The crate's own reading of PAX headers fails at a value with a newline.
    for entry in tar::Archive::new(tar).entries().unwrap().raw(true) {
        let mut entry = entry.unwrap();
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        let header = entry.header();
        let text = || Some(escape(bytes.strip_suffix(b"\0").unwrap_or(&bytes)));
        match header.entry_type() {
            EntryType::GNULongName => long_name = text(),
            EntryType::GNULongLink => long_link = text(),
            EntryType::XHeader => xattrs = pax_xattrs(&bytes),
            kind => {
                let name = long_name
                    .take()
                    .unwrap_or_else(|| escape(&header.path_bytes()));
                let name = name
                    .trim_start_matches("./")
                    .trim_end_matches('/')
                    .to_owned();
                let link = long_link
                    .take()
                    .or_else(|| Some(escape(&header.link_name_bytes()?)));
                let device = || {
                    let numbers = [header.device_major(), header.device_minor()];
                    numbers
                        .map(|number| number.unwrap().unwrap().to_string())
                        .join(":")
                };
                let item = Item {
                    content: match kind {
                        EntryType::Directory => "folder".into(),
                        EntryType::Fifo => "fifo".into(),
                        EntryType::Char => format!("char {}", device()),
                        EntryType::Block => format!("block {}", device()),
                        EntryType::Symlink => format!("link {}", link.as_ref().unwrap()),
                        _ => describe(&bytes),
                    },
                    mode: header.mode().unwrap() & 0o7777,
                    owner: (header.uid().unwrap(), header.gid().unwrap()),
                    mtime: header.mtime().unwrap(),
                    xattrs: std::mem::take(&mut xattrs),
                    names: Vec::new(),
                };
                if let Some(link) = link.filter(|_| kind == EntryType::Link) {
                    let first = link.trim_start_matches("./").to_owned();
                    links.entry(first.clone()).or_insert(vec![first]).push(name);
                } else if !name.is_empty() {
                    listing.insert(name, item);
                }
            }
        }
    }
    with_names(listing, links.into_values())
}

fn pax_xattrs(mut records: &[u8]) -> BTreeMap<String, Vec<u8>> {
    let mut xattrs = BTreeMap::new();
    while let Some(space) = records.iter().position(|&byte| byte == b' ') {
        let length: usize = escape(&records[..space]).parse().unwrap();
        let mut parts = records[space + 1..length - 1].splitn(2, |&byte| byte == b'=');
        if let Some(name) = parts.next().unwrap().strip_prefix(b"SCHILY.xattr.") {
            xattrs.insert(escape(name), parts.next().unwrap().into());
        }
        records = &records[length..];
    }
    xattrs
}

/// The first of each group of hard links is in the listing already.
fn with_names(mut listing: Listing, groups: impl Iterator<Item = Vec<String>>) -> Listing {
    for mut names in groups.filter(|names| names.len() > 1) {
        let item = listing[&names[0]].clone();
        names.sort();
        let item = Item { names, ..item };
        listing.extend(item.names.iter().map(|name| (name.clone(), item.clone())));
    }
    listing
}

fn describe(bytes: &[u8]) -> String {
    if bytes.len() <= 100 {
        return format!("file {}", escape(bytes));
    }
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    format!("file of {} bytes, {:x}", bytes.len(), hasher.finish())
}

fn escape(bytes: &[u8]) -> String {
    bytes.escape_ascii().to_string()
}
