//! Layers that are damaged, or that try to escape the tree.

use std::fs;

use spacelet_image::Error;
use spacelet_image::tree::{Limits, Tree};
use tar::EntryType::{self, Char, GNULongName, GNUSparse, XHeader};

use crate::support::layer::*;
use crate::{contents, file_of, packed, tree, try_tree};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, expected: &str) {
    let error = result.expect_err(expected);
    let text = error.to_string();
    assert!(
        matches!(error, Error::Image { .. }) && text.contains(expected),
        "{expected}: {text}"
    );
    assert!(
        text.len() < 1000 && !text.contains(char::is_control),
        "{text:?}"
    );
}

#[test]
fn no_name_or_link_leads_out_of_the_tree() {
    let outside = tempfile::tempdir().unwrap();
    let path = outside.path().to_str().unwrap();
    let secret = outside.path().join("secret");
    fs::write(&secret, "the host's").unwrap();
    let tree = tree(&[&[
        file(format!("../../../../..{path}/dots"), "1"),
        file(format!("{path}/absolute"), "2"),
        symlink("out", path),
        file("out/linked", "3"),
        symlink("up", format!("../../../../..{path}")),
        file("up/climbed", "4"),
        file("out/.wh.secret", ""),
        file("out/.wh..", ""),
        file("out/.wh...", ""),
        file("out/.wh.", ""),
    ]]);
    let listing = packed(&tree);
    for name in ["dots", "absolute", "linked", "climbed"] {
        assert!(
            listing.contains_key(&format!("{}/{name}", &path[1..])),
            "{name}"
        );
    }
    assert_eq!(tree.read("out/secret".as_ref()), None);
    assert_eq!(outside.path().read_dir().unwrap().count(), 1);
    let stolen = hard_link("stolen", secret.to_str().unwrap());
    assert_refused(
        try_tree(Limits::default(), &[&[stolen]]),
        "which is no file",
    );
}

#[test]
fn what_overlayfs_would_obey_is_dropped() {
    let upper = [device(Char, "gone", 0, 0), hard_link("gone-too", "gone")];
    assert_eq!(contents(&[&[file("gone", "")], &upper]), [""; 0]);

    let dropped = [
        "trusted.overlay.opaque",
        "trusted.overlay.redirect",
        "security.selinux",
        "system.posix_acl_access",
        "user.",
        "odd",
    ];
    let mut marked = folder("d").xattr("user.kept", "y");
    for name in dropped {
        marked = marked.xattr(name, "y");
    }
    let listing = packed(&tree(&[&[marked]]));
    assert_eq!(
        listing["d"].xattrs.keys().collect::<Vec<_>>(),
        ["user.kept"]
    );
}

#[test]
fn a_bad_member_is_refused_by_name() {
    let deep = format!("{}/", "d".repeat(250)).repeat(10);
    let cases = [
        (
            vec![symlink("a", "b"), symlink("b", "a"), file("a/x", "")],
            "\"a/x\": its symbolic links loop",
        ),
        (
            vec![symlink("a", "./".repeat(2000)), file("a/x", "")],
            "lead too far",
        ),
        (
            vec![file("a", ""), file("a/\n\x1b[2J", "")],
            "\"a/\\n\\u{1b}[2J\": one of its parents",
        ),
        (vec![folder("d"), hard_link("a", "d")], "which is no file"),
        (vec![symlink("..", "/etc")], "the root must be a folder"),
        (vec![symlink("a", "")], "no target"),
        (vec![symlink("a", "t".repeat(4096))], "limit of 4095 bytes"),
        (vec![file("n".repeat(256), "")], "limit of 255 bytes"),
        (
            vec![symlink("a", "n".repeat(256)), file("a/x", "")],
            "limit of 255 bytes",
        ),
        (
            vec![file("n/".repeat(100_000) + "n", "")],
            "limit of 4095 bytes",
        ),
        (
            vec![symlink("a", &deep), file(format!("a/{deep}x"), "")],
            "limit of 4095 bytes",
        ),
        (
            vec![file("d/".repeat(128) + "f", "")],
            "limit of 128 levels",
        ),
        (vec![file("a", "").pax("path", "a\0b")], "NUL"),
        (vec![file("a", "").owner(u32::MAX.into(), 0)], "invalid uid"),
        (vec![file("a", "").pax("size", "-1")], "invalid size"),
        (
            vec![file("a", "").size(u64::MAX)],
            "limit of 34359738368 bytes",
        ),
        (vec![device(Char, "a", 4096, 0)], "invalid major"),
        (
            vec![file("a", "").xattr("user.a", vec![0; 65_537])],
            "cannot hold its attribute",
        ),
        (
            vec![member(GNUSparse, "holes", "", "")],
            "\"holes\" is a sparse file",
        ),
        (
            vec![
                file("x", "")
                    .pax("GNU.sparse.name", "holes")
                    .pax("GNU.sparse.major", "1"),
            ],
            "\"holes\" is a sparse file",
        ),
        (
            vec![member(EntryType::new(b'M'), "a", "", "")],
            "type \"M\" is unknown",
        ),
        (
            vec![member(XHeader, "x", "", "").size(1 << 33)],
            "limit of 1 MiB",
        ),
        (
            vec![member(GNULongName, "x", "", "").size(1 << 33)],
            "limit of 1 MiB",
        ),
        (vec![member(XHeader, "x", "", "1 a=b\n")], "malformed PAX"),
        (vec![member(XHeader, "x", "", "99 a=b\n")], "malformed PAX"),
        (
            vec![member(XHeader, "x", "", "6 a=b\n"); 9],
            "too many extended headers",
        ),
    ];
    for (members, expected) in cases {
        assert_refused(try_tree(Limits::default(), &[&members]), expected);
    }
}

#[test]
fn the_longest_and_the_deepest_paths_are_packed() {
    let longest = format!("{}/", "d".repeat(254)).repeat(16) + &"f".repeat(14);
    let deepest = "e/".repeat(127) + "f";
    let listing = packed(&tree(&[&[file(&longest, "1"), file(&deepest, "2")]]));
    assert_eq!(
        [&listing[&longest].content, &listing[&deepest].content],
        ["file 1", "file 2"]
    );
}

#[test]
fn limits_count_all_layers_and_implicit_folders() {
    let mut limits = Limits::default();
    limits.bytes = 10;
    limits.entries = 4;
    let five = [file("a", "12345")];
    try_tree(limits, &[&five, &five, &[file("b/c", "")]]).unwrap();
    assert_refused(
        try_tree(limits, &[&five, &five, &[file("b", "1")]]),
        "limit of 10 bytes",
    );
    assert_refused(
        try_tree(limits, &[&five, &[file("b/c/d/e", "")]]),
        "limit of 4 files",
    );
    assert_refused(try_tree(limits, &[&[][..]; 513]), "limit of 512 layers");
}

#[test]
fn too_many_names_owners_or_attributes_are_refused() {
    let names: Vec<_> = (0..=100_000)
        .map(|index| file(index.to_string(), ""))
        .collect();
    assert_refused(
        try_tree(Limits::default(), &[&names]),
        "limit of 100000 names",
    );

    let owned: Vec<_> = (0..32_768)
        .map(|index| file("a", "").owner(2 * index, 2 * index + 1))
        .collect();
    assert_refused(
        try_tree(Limits::default(), &[&owned]),
        "limit of 65535 users and groups",
    );

    let mut heavy = file("a", "");
    for index in 0..15 {
        heavy = heavy.xattr(&format!("user.{index}"), [0; 65_536]);
    }
    let layer = file_of(&tar(&[heavy]));
    let mut tree = Tree::new(Limits::default());
    let result = (0..300).try_for_each(|_| tree.apply(layer.try_clone().unwrap(), "the layer"));
    assert_refused(result, "limit of 256 MiB");

    let deep = vec!["n".repeat(250); 16].join("/");
    let mut linked = vec![file(format!("{deep}/a"), ""), symlink("s", &deep)];
    linked.extend((0..40_000).map(|index| hard_link(format!("s/{index}"), "s/a")));
    assert_refused(try_tree(Limits::default(), &[&linked]), "limit of 256 MiB");
}

#[test]
fn a_tar_that_is_cut_anywhere_or_damaged_is_refused() {
    let apply = |bytes: &[u8]| Tree::new(Limits::default()).apply(file_of(bytes), "the layer");
    let mut whole = tar(&[
        file("a", [1; 700]),
        file("n".repeat(200), "").xattr("user.a", "b"),
    ]);
    for length in [0].into_iter().chain((512..whole.len() - 512).step_by(64)) {
        assert_refused(apply(&whole[..length]), "cut short");
    }
    whole[1536] ^= 1;
    assert_refused(apply(&whole), "damaged header");
    assert_refused(apply(b"text"), "not a tar archive");
}

#[test]
fn a_failure_to_pack_leaves_no_disk_and_a_bad_disk_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let layer = file_of(&tar(&[file("a", [1; 9000])]));
    let disk = folder.path().join("disk");
    let mut tree = Tree::new(Limits::default());
    tree.apply(layer.try_clone().unwrap(), "the layer").unwrap();
    layer.set_len(1000).unwrap();
    let error = tree.pack(&disk, &|_| {}).unwrap_err().to_string();
    assert!(
        error.contains("a layer has shrunk") && !disk.exists(),
        "{error}"
    );

    fs::write(&disk, [7; 4096]).unwrap();
    let error = tree
        .apply_disk(&disk, folder.path())
        .unwrap_err()
        .to_string();
    assert!(error.contains("sqfs2tar ended with"), "{error}");
}
