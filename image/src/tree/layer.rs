//! Adding layers and files to a tree.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use tar::EntryType;

use super::Tree;
use super::extent::Extent;
use super::index::{Child, Content, Folder, Leaf, Metadata, Name, Node};
use super::reader::{Member, OPAQUE_XATTR, TarHeaderReader};
use crate::error::Error;
use crate::paths::normalize;
use crate::problem::{Problem, image_error, quoted};

/// Each layer holds a file open.
const MAX_LAYERS: u32 = 512;
const MAX_NAME_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 4095;
const MAX_DEPTH: usize = 128;
/// The time that `sqfstar` takes for a folder grows with the square of this.
const MAX_CHILDREN: usize = 100_000;
/// The most user and group ids that squashfs can hold.
const MAX_IDS: usize = 65_535;
const MAX_XATTR_VALUE: usize = 64 << 10;
/// Of all names, link targets and extended attributes.
const MAX_TOTAL_NAME_BYTES: u64 = 256 << 20;
/// About what an extended attribute takes in memory beside its name and value.
const XATTR_OVERHEAD: usize = 96;

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_WHITEOUT: &[u8] = b".wh..wh..opq";

/// How a tar says what it removes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Whiteouts {
    /// By names that begin with `.wh.`.
    Oci,
    /// By the character device 0:0, and an attribute of opaque folders.
    Overlay,
    None,
}

impl Tree {
    /// Adds an uncompressed tar with OCI whiteouts over what is there. `what` names it in errors.
    ///
    /// The file must not change while the tree is in use.
    pub fn apply(&mut self, layer: File, what: &str) -> Result<(), Error> {
        self.apply_with(layer, Whiteouts::Oci, what)
    }

    /// As [`apply`](Self::apply), for a tar in which no name is special.
    pub fn apply_plain(&mut self, tar: File, what: &str) -> Result<(), Error> {
        self.apply_with(tar, Whiteouts::None, what)
    }

    pub(super) fn apply_with(
        &mut self,
        tar: File,
        whiteouts: Whiteouts,
        what: &str,
    ) -> Result<(), Error> {
        self.add_layer(tar, whiteouts)
            .map_err(|problem| image_error(what, problem))
    }

    /// Ends the base: all that is added from now on counts among the [changes](Self::pack_changes).
    pub fn end_base(&mut self) {
        self.last_base_layer = self.layer;
        self.layer += 1;
    }

    /// Makes a folder and its parents, or sets the mode and the owner of the folder that is there.
    pub fn make_folder(&mut self, path: &Path, mode: u16, owner: (u32, u32)) -> Result<(), Error> {
        let mut folder = Folder::new(self.layer);
        folder.metadata = Metadata::new(mode, owner);
        self.add_node(path, Node::Folder(folder.into()), 0)
    }

    /// Makes or replaces a file that belongs to root, with mode 644, and makes its parents.
    ///
    /// A symbolic link at `path` is itself replaced.
    pub fn write(&mut self, path: &Path, bytes: Vec<u8>) -> Result<(), Error> {
        let size = bytes.len() as u64;
        let leaf = Leaf {
            metadata: Metadata::new(0o644, (0, 0)),
            content: Content::Memory(bytes),
        };
        self.add_node(path, Node::Leaf(leaf.into()), size)
    }

    fn add_node(&mut self, path: &Path, node: Node, size: u64) -> Result<(), Error> {
        self.budget
            .charge(1, size)
            .and_then(|()| self.put(path.as_os_str().as_bytes(), node))
            .map_err(|problem| image_error(format!("the path {}", path.display()), problem))
    }

    fn add_layer(&mut self, tar: File, whiteouts: Whiteouts) -> Result<(), Problem> {
        if self.layer >= MAX_LAYERS {
            return Err(format!("it is past the limit of {MAX_LAYERS} layers"));
        }
        self.layer += 1;
        let mut input = Extent::whole(tar).map_err(|error| error.to_string())?;
        let file = input.file.clone();
        let mut reader = TarHeaderReader::new(&mut input);
        while let Some(mut member) = reader.next_member()? {
            self.budget.charge(1, member.size)?;
            let path = std::mem::take(&mut member.path);
            self.add_member(&path, member, &file, whiteouts)
                .map_err(|problem| format!("{}: {problem}", quoted(path)))?;
        }
        reader.check_end_marker()
    }

    fn add_member(
        &mut self,
        path: &[u8],
        member: Member,
        file: &Arc<File>,
        whiteouts: Whiteouts,
    ) -> Result<(), Problem> {
        check_path(path)?;
        let names = normalize(path);
        if whiteouts == Whiteouts::Oci && names.iter().any(|name| name.starts_with(WHITEOUT_PREFIX))
        {
            return self.apply_whiteout(path);
        }
        if whiteouts == Whiteouts::Overlay {
            let is_whiteout = member.kind == EntryType::Char && member.device == (0, 0);
            if is_whiteout || member.xattrs.iter().any(|(name, _)| name == OPAQUE_XATTR) {
                let (parents, name) = self.locate(path)?;
                if let Some(folder) = self.root.folder_for_whiteout(&parents, self.layer) {
                    folder.apply_whiteout(name, self.layer);
                }
            }
            if is_whiteout {
                return Ok(());
            }
        }

        let content = match member.kind {
            // The disk's root is always root's, with mode 755.
            EntryType::Directory if names.is_empty() => return Ok(()),
            EntryType::Directory => {
                let mut folder = Folder::new(self.layer);
                folder.metadata = self.metadata(member)?;
                return self.put(path, Node::Folder(folder.into()));
            }
            EntryType::Link => {
                // Packing keeps a whole path in memory for each file that has hard links.
                self.charge_name_bytes(
                    self.resolved_length(path)? + self.resolved_length(&member.link)?,
                )?;
                return self.put(path, self.link_target(&member.link)?);
            }
            EntryType::Regular => Content::Stored(Extent {
                file: file.clone(),
                offset: member.offset,
                size: member.size,
            }),
            EntryType::Symlink if member.link.is_empty() => return Err("it has no target".into()),
            EntryType::Symlink => {
                check_path(&member.link)?;
                self.charge_name_bytes(member.link.len())?;
                Content::Symlink(member.link[..].into())
            }
            EntryType::Char | EntryType::Block | EntryType::Fifo => {
                Content::Special(member.kind, member.device)
            }
            kind => return Err(format!("its type {} is unknown", quoted([kind.as_byte()]))),
        };
        let metadata = self.metadata(member)?;
        self.put(path, Node::Leaf(Arc::new(Leaf { metadata, content })))
    }

    /// A whiteout hides only what earlier layers hold, wherever it stands in its own layer.
    fn apply_whiteout(&mut self, path: &[u8]) -> Result<(), Problem> {
        let (parents, name) = self.locate(path)?;
        match (
            self.root.folder_for_whiteout(&parents, self.layer),
            name.strip_prefix(WHITEOUT_PREFIX),
        ) {
            (Some(folder), _) if name == OPAQUE_WHITEOUT => folder.remove_older_than(self.layer),
            (Some(folder), Some(hidden)) => folder.apply_whiteout(hidden, self.layer),
            _ => {}
        }
        Ok(())
    }

    fn link_target(&self, target: &[u8]) -> Result<Node, Problem> {
        let (parents, name) = self.locate(target)?;
        self.root
            .folder(&parents)
            .and_then(|folder| folder.get(name))
            .and_then(Node::leaf)
            .cloned()
            .map(Node::Leaf)
            .ok_or_else(|| format!("it is a hard link to {}, which is no file", quoted(target)))
    }

    /// Replaces what is at `path`, except that a folder over a folder changes only the metadata.
    fn put(&mut self, path: &[u8], node: Node) -> Result<(), Problem> {
        let (parents, name) = self.locate(path)?;
        let names = || parents.iter().map(|name| &name[..]).chain([name]);
        if names().any(|name| name.len() > MAX_NAME_BYTES) {
            return Err(format!(
                "a name is past the limit of {MAX_NAME_BYTES} bytes"
            ));
        }
        if names().map(|name| name.len() + 1).sum::<usize>() > MAX_PATH_BYTES {
            return Err(format!(
                "the path is past the limit of {MAX_PATH_BYTES} bytes"
            ));
        }
        if parents.len() >= MAX_DEPTH {
            return Err(format!("it is past the limit of {MAX_DEPTH} levels"));
        }

        let layer = self.layer;
        let mut folder = &mut self.root;
        let mut name_bytes = name.len();
        for parent in parents {
            check_child_limit(folder, &parent)?;
            if !folder.children.contains_key(&parent) {
                self.budget.charge(1, 0)?;
                name_bytes += parent.len();
            }
            let child = folder.children.entry(parent).or_insert_with(|| Child {
                node: Node::Folder(Folder::new(layer).into()),
                layer,
            });
            child.layer = layer;
            folder = child
                .node
                .folder_mut()
                .ok_or("one of its parents is not a folder")?;
        }
        check_child_limit(folder, name)?;
        let node = match (folder.children.remove(name).map(|old| old.node), node) {
            (Some(Node::Folder(mut old)), Node::Folder(new)) => {
                old.metadata = new.metadata;
                Node::Folder(old)
            }
            (_, node) => node,
        };
        folder.children.insert(name.into(), Child { node, layer });
        self.charge_name_bytes(name_bytes)
    }

    /// The resolved parents of a member's path, and its last name, which is not followed.
    fn locate<'a>(&self, path: &'a [u8]) -> Result<(Vec<Name>, &'a [u8]), Problem> {
        check_path(path)?;
        let mut names = normalize(path);
        let name = names.pop().ok_or("the root must be a folder")?;
        Ok((self.root.resolve(&names.join(&b'/'))?, name))
    }

    fn resolved_length(&self, path: &[u8]) -> Result<usize, Problem> {
        let (parents, name) = self.locate(path)?;
        Ok(parents.iter().map(|parent| parent.len() + 1).sum::<usize>() + name.len())
    }

    fn metadata(&mut self, mut member: Member) -> Result<Metadata, Problem> {
        self.ids.extend([member.uid, member.gid]);
        if self.ids.len() > MAX_IDS {
            return Err(format!(
                "it is past the limit of {MAX_IDS} users and groups"
            ));
        }
        member.xattrs.retain(|(name, _)| is_kept_xattr(name));
        for (name, value) in &member.xattrs {
            if name.len() > MAX_NAME_BYTES || name.contains(&0) || value.len() > MAX_XATTR_VALUE {
                return Err(format!("Linux cannot hold its attribute {}", quoted(name)));
            }
            self.charge_name_bytes(name.len() + value.len() + XATTR_OVERHEAD)?;
        }
        Ok(Metadata {
            mode: member.mode,
            uid: member.uid,
            gid: member.gid,
            mtime: member.mtime,
            xattrs: member.xattrs.into(),
        })
    }

    fn charge_name_bytes(&mut self, bytes: usize) -> Result<(), Problem> {
        self.name_bytes += bytes as u64;
        if self.name_bytes > MAX_TOTAL_NAME_BYTES {
            return Err("names, link targets and attributes are past the limit of 256 MiB".into());
        }
        Ok(())
    }
}

/// Squashfs holds these three namespaces. The guest's overlayfs would obey `trusted.overlay.*`, and
/// an SELinux label belongs to the host that made the image.
fn is_kept_xattr(xattr: &[u8]) -> bool {
    let is_in = |kind: &str| xattr.len() > kind.len() && xattr.starts_with(kind.as_bytes());
    ["user.", "security.", "trusted."].into_iter().any(is_in)
        && !xattr.starts_with(b"trusted.overlay.")
        && xattr != b"security.selinux"
}

fn check_child_limit(folder: &Folder, name: &[u8]) -> Result<(), Problem> {
    if folder.children.len() >= MAX_CHILDREN && folder.get(name).is_none() {
        return Err(format!(
            "a folder is past the limit of {MAX_CHILDREN} names"
        ));
    }
    Ok(())
}

fn check_path(path: &[u8]) -> Result<(), Problem> {
    if path.len() > MAX_PATH_BYTES {
        return Err(format!(
            "a path is past the limit of {MAX_PATH_BYTES} bytes"
        ));
    }
    if path.contains(&0) {
        return Err("a path holds a NUL byte".into());
    }
    Ok(())
}
