//! POSIX ACLs. Squashfs can't hold them, so they are stored as trusted attributes, and the guest
//! turns those back into ACLs as it boots.

use super::Tree;
use super::index::{Folder, Metadata, Node};

const ACL_ATTRIBUTES: [&[u8]; 2] = [b"system.posix_acl_access", b"system.posix_acl_default"];
const STORED_PREFIX: &[u8] = b"trusted.";

/// Renames the ACLs among a file's extended attributes.
pub(super) fn rename_for_storage(xattrs: &mut [(Vec<u8>, Vec<u8>)]) {
    for (name, _) in xattrs {
        if ACL_ATTRIBUTES.contains(&name.as_slice()) {
            *name = [STORED_PREFIX, name].concat();
        }
    }
}

impl Tree {
    /// The absolute path of each file and folder that has an ACL, with a NUL after each.
    pub fn list_acls(&self) -> Vec<u8> {
        let mut list = Vec::new();
        list_folder(&self.root, b"", &mut list);
        list
    }
}

fn list_folder(folder: &Folder, folder_path: &[u8], list: &mut Vec<u8>) {
    for (name, child) in &folder.children {
        let path = [folder_path, b"/", name].concat();
        let metadata = match &child.node {
            Node::Leaf(leaf) => &leaf.metadata,
            Node::Folder(inner) => {
                list_folder(inner, &path, list);
                &inner.metadata
            }
        };
        if has_acl(metadata) {
            list.extend(path);
            list.push(0);
        }
    }
}

fn has_acl(metadata: &Metadata) -> bool {
    let names = metadata.xattrs.iter().map(|(name, _)| name);
    names
        .filter_map(|name| name.strip_prefix(STORED_PREFIX))
        .any(|name| ACL_ATTRIBUTES.contains(&name))
}
