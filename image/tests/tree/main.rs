//! Layers in, a disk out, read back by other programs.

mod hostile;
mod layers;
#[path = "../support/mod.rs"]
mod support;

use std::fs::File;
use std::io::Write;

use spacelet_image::Error;
use spacelet_image::tree::{Limits, Tree};
use support::layer::{Member, tar};
use support::listing::{self, Listing};

fn file_of(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

fn try_tree(limits: Limits, layers: &[&[Member]]) -> Result<Tree, Error> {
    let mut tree = Tree::new(limits);
    for layer in layers {
        tree.apply(file_of(&tar(layer)), "the layer")?;
    }
    Ok(tree)
}

fn tree(layers: &[&[Member]]) -> Tree {
    try_tree(Limits::default(), layers).unwrap()
}

fn packed(tree: &Tree) -> Listing {
    let disk = tempfile::NamedTempFile::new().unwrap();
    tree.pack(disk.path(), &|_| {}).unwrap();
    listing::of_disk(disk.path())
}

/// Each path and what it is.
fn contents(layers: &[&[Member]]) -> Vec<String> {
    let describe = |(path, item): (String, listing::Item)| format!("{path}: {}", item.content);
    packed(&tree(layers)).into_iter().map(describe).collect()
}
