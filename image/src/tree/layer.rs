//! Adding a layer's members to the index.

use std::fs::File;
use std::sync::Arc;

use tar::EntryType;

use super::archive::{Member, Reader};
use super::index::{Child, Content, Folder, Leaf, Metadata, Name, Node, components};
use super::{Extent, Tree};
use crate::problem::{Problem, quoted};

/// Each layer holds a file open.
const MAX_LAYERS: u32 = 512;
const MAX_NAME: usize = 255;
const MAX_PATH: usize = 4095;
const MAX_DEPTH: usize = 128;
/// The time that `sqfstar` takes for a folder grows with the square of this.
const MAX_CHILDREN: usize = 100_000;
/// What squashfs can hold.
const MAX_IDS: usize = 65_535;
const MAX_XATTR_VALUE: usize = 64 << 10;
const MAX_TEXT: u64 = 256 << 20;
/// About what an extended attribute takes in memory beside its name and value.
const XATTR_OVERHEAD: usize = 96;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

/// What names that begin with `.wh.` mean.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Whiteouts {
    Remove,
    AreFiles,
}

impl Tree {
    pub(super) fn add_layer(&mut self, tar: File, whiteouts: Whiteouts) -> Result<(), Problem> {
        if self.layer == MAX_LAYERS {
            return Err(format!("it is past the limit of {MAX_LAYERS} layers"));
        }
        self.layer += 1;
        let size = tar.metadata().map_err(|error| error.to_string())?.len();
        let file = Arc::new(tar);
        let mut input = Extent {
            file: file.clone(),
            offset: 0,
            size,
        };
        let mut reader = Reader::new(&mut input);
        while let Some(mut member) = reader.next_member()? {
            self.budget.spend(1, member.size)?;
            let path = std::mem::take(&mut member.path);
            self.add_member(&path, member, &file, whiteouts)
                .map_err(|problem| format!("{}: {problem}", quoted(path)))?;
        }
        reader.check_closed()
    }

    fn add_member(
        &mut self,
        path: &[u8],
        member: Member,
        file: &Arc<File>,
        whiteouts: Whiteouts,
    ) -> Result<(), Problem> {
        let names = clean(path)?;
        if whiteouts == Whiteouts::Remove && names.iter().any(|name| name.starts_with(WHITEOUT)) {
            return self.white_out(path);
        }
        let (major, minor) = member.device;
        let content = match member.kind {
            // The disk's root is always root's, with mode 755.
            EntryType::Directory if names.is_empty() => return Ok(()),
            EntryType::Directory => {
                let mut folder = Folder::new(self.layer);
                folder.metadata = self.metadata(member)?;
                return self.put(path, Node::Folder(folder.into()));
            }
            EntryType::Link => {
                // Packing remembers one whole path for each file that has several.
                self.hold_text(self.resolved_length(path)? + self.resolved_length(&member.link)?)?;
                return self.put(path, self.link_target(&member.link)?);
            }
            EntryType::Regular => Content::Stored(Extent {
                file: file.clone(),
                offset: member.offset,
                size: member.size,
            }),
            EntryType::Symlink if member.link.is_empty() => return Err("it has no target".into()),
            EntryType::Symlink => {
                check_text(&member.link)?;
                self.hold_text(member.link.len())?;
                Content::Symlink(member.link[..].into())
            }
            EntryType::Char => Content::CharacterDevice(major, minor),
            EntryType::Block => Content::BlockDevice(major, minor),
            EntryType::Fifo => Content::Fifo,
            kind => return Err(format!("its type {} is unknown", quoted([kind.as_byte()]))),
        };
        let metadata = self.metadata(member)?;
        self.put(path, Node::Leaf(Arc::new(Leaf { metadata, content })))
    }

    /// A whiteout hides only what earlier layers hold, wherever it stands in its own.
    fn white_out(&mut self, path: &[u8]) -> Result<(), Problem> {
        let (parents, name) = self.locate(path)?;
        match (self.root.folder_mut(&parents), name.strip_prefix(WHITEOUT)) {
            (Some(folder), _) if name == OPAQUE => folder.keep_only(self.layer),
            (Some(folder), Some(hidden)) => folder.white_out(hidden, self.layer),
            _ => {}
        }
        Ok(())
    }

    fn link_target(&self, target: &[u8]) -> Result<Node, Problem> {
        let (parents, name) = self.locate(target)?;
        let node = self.root.folder(&parents).and_then(|it| it.get(name));
        (node.and_then(Node::leaf).cloned().map(Node::Leaf))
            .ok_or_else(|| format!("it is a hard link to {}, which is no file", quoted(target)))
    }

    /// Replaces what is at `path`, except that a folder over a folder changes only the metadata.
    pub(super) fn put(&mut self, path: &[u8], node: Node) -> Result<(), Problem> {
        let (parents, name) = self.locate(path)?;
        let names = || parents.iter().map(|name| &name[..]).chain([name]);
        if names().any(|name| name.len() > MAX_NAME) {
            return Err(format!("a name is past the limit of {MAX_NAME} bytes"));
        }
        if names().map(|name| name.len() + 1).sum::<usize>() > MAX_PATH {
            return Err(format!("the path is past the limit of {MAX_PATH} bytes"));
        }
        if parents.len() >= MAX_DEPTH {
            return Err(format!("it is past the limit of {MAX_DEPTH} levels"));
        }

        let (layer, mut folder, mut text) = (self.layer, &mut self.root, name.len());
        for parent in parents {
            check_room(folder, &parent)?;
            if !folder.children.contains_key(&parent) {
                self.budget.spend(1, 0)?;
                text += parent.len();
            }
            let child = folder.children.entry(parent).or_insert_with(|| Child {
                node: Node::Folder(Folder::new(layer).into()),
                layer,
            });
            child.layer = layer;
            folder = (child.node.folder_mut()).ok_or("one of its parents is not a folder")?;
        }
        check_room(folder, name)?;
        let node = match (folder.children.remove(name).map(|old| old.node), node) {
            (Some(Node::Folder(mut old)), Node::Folder(new)) => {
                old.metadata = new.metadata;
                Node::Folder(old)
            }
            (_, node) => node,
        };
        folder.children.insert(name.into(), Child { node, layer });
        self.hold_text(text)
    }

    /// The resolved parents of a member's path, and its last name, which is not followed.
    fn locate<'a>(&self, path: &'a [u8]) -> Result<(Vec<Name>, &'a [u8]), Problem> {
        let mut names = clean(path)?;
        let name = names.pop().ok_or("the root must be a folder")?;
        Ok((self.root.resolve(&names.join(&b'/'))?, name))
    }

    fn resolved_length(&self, path: &[u8]) -> Result<usize, Problem> {
        let (parents, name) = self.locate(path)?;
        Ok(parents.iter().map(|it| it.len() + 1).sum::<usize>() + name.len())
    }

    fn metadata(&mut self, mut member: Member) -> Result<Metadata, Problem> {
        self.ids.extend([member.uid, member.gid]);
        if self.ids.len() > MAX_IDS {
            return Err(format!(
                "it is past the limit of {MAX_IDS} users and groups"
            ));
        }
        member.xattrs.retain(|(name, _)| is_kept(name));
        for (name, value) in &member.xattrs {
            if name.len() > MAX_NAME || name.contains(&0) || value.len() > MAX_XATTR_VALUE {
                return Err(format!("Linux cannot hold its attribute {}", quoted(name)));
            }
            self.hold_text(name.len() + value.len() + XATTR_OVERHEAD)?;
        }
        Ok(Metadata {
            mode: member.mode,
            uid: member.uid,
            gid: member.gid,
            mtime: member.mtime,
            xattrs: member.xattrs.into(),
        })
    }

    fn hold_text(&mut self, bytes: usize) -> Result<(), Problem> {
        self.text += bytes as u64;
        if self.text > MAX_TEXT {
            return Err("names, link targets and attributes are past the limit of 256 MiB".into());
        }
        Ok(())
    }
}

/// Squashfs holds these three kinds. Overlayfs would obey its own, and a label is another host's.
fn is_kept(xattr: &[u8]) -> bool {
    let is_in = |kind: &str| xattr.len() > kind.len() && xattr.starts_with(kind.as_bytes());
    ["user.", "security.", "trusted."].into_iter().any(is_in)
        && !xattr.starts_with(b"trusted.overlay.")
        && xattr != b"security.selinux"
}

fn check_room(folder: &Folder, name: &[u8]) -> Result<(), Problem> {
    if folder.children.len() >= MAX_CHILDREN && folder.get(name).is_none() {
        return Err(format!(
            "a folder is past the limit of {MAX_CHILDREN} names"
        ));
    }
    Ok(())
}

fn check_text(path: &[u8]) -> Result<(), Problem> {
    if path.len() > MAX_PATH {
        return Err(format!("a path is past the limit of {MAX_PATH} bytes"));
    }
    if path.contains(&0) {
        return Err("a path holds a NUL byte".into());
    }
    Ok(())
}

/// The names in a member's path. `..` takes back a name, and stops at the root.
fn clean(path: &[u8]) -> Result<Vec<&[u8]>, Problem> {
    check_text(path)?;
    let mut names = Vec::new();
    for name in components(path) {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    Ok(names)
}
