//! What valid layers become.

use std::cell::RefCell;
use std::path::Path;
use std::process::Command;

use spacelet_image::cache::Progress;
use spacelet_image::tree::{Limits, Tree};
use tar::EntryType::{Block, Char, Fifo};

use crate::support::images::{CAPABILITY, layout};
use crate::support::layer::*;
use crate::support::listing::{self, assert_as_unpacked, assert_same};
use crate::support::run;
use crate::{contents, packed, tree};

/// One of each kind of member and metadata that packing could lose.
fn everything() -> Vec<Member> {
    let all_bytes: Vec<u8> = (0..=255).collect();
    let mut members = vec![
        folder("d")
            .mode(0o1777)
            .owner(5, 6)
            .mtime(1)
            .xattr("user.folder", "x"),
        folder("d/empty").mode(0),
        file("d/empty-file", "")
            .mtime(u32::MAX.into())
            .xattr("user.a", "1"),
        file("d/large", all_bytes.repeat(1000))
            .mode(0o6711)
            .owner(4_294_967_294, 2_097_152),
        file("d/same", all_bytes.repeat(1000)).owner(2_097_151, 16_777_216),
        file("d/zeros", [&[0; 200_000][..], b"end"].concat()),
        file("d/only-zeros", [0; 131_072]),
        file(b"d/\xff\xfe \n\\*[", "bytes"),
        file("d/ spaces ", ""),
        file("..dots", ""),
        file("-dash", ""),
        file("d/marked", "m")
            .xattr("security.capability", CAPABILITY)
            .xattr("trusted.mine", "t")
            .xattr("user.all", &all_bytes)
            .xattr("user.empty", "")
            .xattr("user.large", all_bytes.repeat(256))
            .xattr("user.ödd name%41", "\n"),
        hard_link("a-link-to-marked", "d/marked"),
        hard_link("z-link-to-marked", "d/marked"),
        hard_link("z-link-to-empty", "d/empty-file"),
        device(Char, "null", 1, 3)
            .mode(0o666)
            .xattr("trusted.device", "d"),
        device(Char, "wide", 4095, 1_048_575),
        device(Block, "disk", 259, 300).owner(0, 6),
        member(Fifo, "pipe", "", ""),
        hard_link("pipe-again", "pipe"),
        hard_link("null-again", "null"),
        symlink("link", b"../.././/x/\xff/")
            .owner(9, 9)
            .xattr("trusted.link", "l"),
        hard_link("link-again", "link"),
        symlink("longest-link", "/../a".repeat(819)),
    ];
    for length in [98, 99, 100, 101, 155, 156, 255] {
        let name = |letter: &str| letter.repeat(length);
        members.extend([
            folder(name("f")),
            file(format!("{}/{}", name("f"), name("g")), "deep"),
            file(name("n"), "long").xattr("user.long", name("v")),
            hard_link(name("o"), name("n")),
            symlink(name("s"), format!("/{}", &name("t")[1..])),
        ]);
    }
    members
}

#[test]
fn everything_survives_packing_and_a_second_round() {
    let folder = tempfile::tempdir().unwrap();
    let disk = folder.path().join("a disk");
    let expected = listing::of_tar(&tar(&everything()));
    tree(&[&everything()]).pack(&disk, &|_| {}).unwrap();
    assert_same(&listing::of_disk(&disk), &expected);
    let summary = run(Command::new("unsquashfs").arg("-stat").arg(&disk));
    assert!(String::from_utf8_lossy(&summary).contains("Duplicates are not removed"));

    let mut again = Tree::new(Limits::default());
    again.apply_disk(&disk, folder.path()).unwrap();
    assert_same(&packed(&again), &expected);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn pax_headers_win_and_times_are_clamped() {
    let name = "p".repeat(200);
    let target = format!("/../{}", "t".repeat(200));
    let listing = packed(&tree(&[&[
        member(
            tar::EntryType::XGlobalHeader,
            "global",
            "",
            "13 comment=x\n",
        ),
        symlink("short", "short")
            .pax("path", &name)
            .pax("linkpath", &target),
        file("ids", "abc")
            .size(0)
            .pax("size", "3")
            .pax("uid", "3000000000")
            .pax("gid", "7"),
        file("fraction", "").pax("mtime", "12.75"),
        file("early", "").pax("mtime", "-5.5"),
        file("late", "").mtime(1 << 40),
    ]]));
    assert_eq!(listing[&name].content, format!("link {target}"));
    assert_eq!(
        (&*listing["ids"].content, listing["ids"].owner),
        ("file abc", (3_000_000_000, 7))
    );
    assert_eq!(
        ["fraction", "early", "late"].map(|name| listing[name].mtime),
        [12, 0, u32::MAX.into()]
    );
    assert_eq!(listing.len(), 5);
}

#[test]
fn a_whiteout_hides_only_earlier_layers_wherever_it_stands() {
    let lower = [file("d/old", ""), file("d/sub/old", ""), file("other", "")];
    for whiteout in ["d/.wh..wh..opq", ".wh.d"] {
        for place in 0..=2 {
            let mut upper = vec![file("d/new", "1"), file("d/sub/new", "2")];
            upper.insert(place, file(whiteout, ""));
            let expected = [
                "d: folder",
                "d/new: file 1",
                "d/sub: folder",
                "d/sub/new: file 2",
                "other: file ",
            ];
            assert_eq!(
                contents(&[&lower, &upper]),
                expected,
                "{whiteout} at {place}"
            );
        }
    }
    assert_eq!(contents(&[&lower, &[file(".wh..wh..opq", "")]]), [""; 0]);
}

#[test]
fn an_opaque_folder_that_replaces_a_link_keeps_the_links_target() {
    let lower = [file("real/file", ""), symlink("lib", "real")];
    let upper = [folder("lib"), file("lib/.wh..wh..opq", "")];
    assert_eq!(
        contents(&[&lower, &upper]),
        ["lib: folder", "real: folder", "real/file: file "]
    );
}

#[test]
fn implicit_parents_keep_their_metadata() {
    let lower = [folder("tmp").mode(0o1777).owner(1, 2).xattr("user.a", "b")];
    let listing = packed(&tree(&[&lower, &[file("tmp/new/file", "")]]));
    assert_eq!(listing["tmp"], packed(&tree(&[&lower]))["tmp"]);
    assert_eq!(
        (listing["tmp/new"].mode, listing["tmp/new"].owner),
        (0o755, (0, 0))
    );
}

#[test]
fn reading_follows_links_and_writing_replaces_them() {
    let mut tree = tree(&[&[
        file("usr/etc/passwd", "inside"),
        symlink("etc", "/../usr/etc"),
        symlink("usr/etc/alias", "../etc/passwd"),
        symlink("loop", "loop"),
        file("largest", vec![1; 4 << 20]),
        file("too-large", vec![1; (4 << 20) + 1]),
    ]]);
    let read = |tree: &Tree, path| tree.read(Path::new(path));
    assert_eq!(read(&tree, "/etc/alias").unwrap(), b"inside");
    assert_eq!(read(&tree, "largest").unwrap().len(), 4 << 20);
    for path in [
        "too-large",
        "loop",
        "etc",
        "/",
        "etc/passwd/x",
        "/proc/version",
    ] {
        assert_eq!(read(&tree, path), None, "{path}");
    }
    let folders =
        ["/", "/etc", "etc/passwd", "loop", "tmp"].map(|path| tree.is_folder(Path::new(path)));
    assert_eq!(folders, [true, true, false, false, false]);

    tree.write(Path::new("/etc/alias"), b"new".into()).unwrap();
    tree.write(Path::new("/made/.wh.plain"), b"plain".into())
        .unwrap();
    assert!(tree.write(Path::new("/etc/passwd/x"), Vec::new()).is_err());
    assert_eq!(read(&tree, "etc/alias").unwrap(), b"new");
    assert_eq!(read(&tree, "etc/passwd").unwrap(), b"inside");

    let folder = tempfile::tempdir().unwrap();
    let steps = RefCell::new(Vec::new());
    let disk = folder.path().join("disk");
    tree.pack(&disk, &|step| steps.borrow_mut().push(step))
        .unwrap();
    let item = &listing::of_disk(&disk)["usr/etc/alias"];
    assert_eq!(
        (&*item.content, item.mode, item.owner),
        ("file new", 0o644, (0, 0))
    );
    assert_eq!(
        run(Command::new("unsquashfs")
            .arg("-cat")
            .arg(&disk)
            .arg("usr/etc/passwd")),
        b"inside"
    );
    let name = "packing the disk".into();
    let total = (8 << 20) + 15;
    assert_eq!(
        steps.borrow().last(),
        Some(&Progress::Step {
            name,
            count: Some((total, total))
        })
    );

    let mut again = Tree::new(Limits::default());
    again.apply_disk(&disk, folder.path()).unwrap();
    assert_eq!(read(&again, "made/.wh.plain").unwrap(), b"plain");
}

/// Each of many top folders gets its own random history, so one run of umoci checks them all.
#[test]
fn random_layers_give_what_umoci_unpacks() {
    let mut state = 0x5eed_u64;
    let mut random = |bound: u64| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) % bound
    };
    let mut layers = vec![Vec::new(); 4];
    for top in 0..60 {
        for layer in &mut layers {
            layer.push(folder(format!("{top}")));
            random_members(&format!("{top}"), 2, &mut random, layer);
        }
    }
    let scratch = tempfile::tempdir().unwrap();
    let root = listing::umoci_unpack(&layout(scratch.path(), &layers, &[]), scratch.path());
    let ours = packed(&tree(&layers.iter().map(Vec::as_slice).collect::<Vec<_>>()));
    assert!(ours.len() > 300 && ours.values().any(|item| item.names.len() > 1));
    assert_as_unpacked(&ours, &listing::of_folder(&root));
}

fn random_members(
    parent: &str,
    depth: u32,
    random: &mut dyn FnMut(u64) -> u64,
    layer: &mut Vec<Member>,
) {
    let opaque_before = random(16);
    let mut last_file = None;
    for (place, name) in ["a", "b", "c"].into_iter().enumerate() {
        if opaque_before == place as u64 {
            layer.push(file(format!("{parent}/.wh..wh..opq"), ""));
        }
        let path = format!("{parent}/{name}");
        match (random(9), &last_file) {
            (0, _) => layer.push(file(format!("{parent}/.wh.{name}"), "")),
            (1, _) => layer.push(symlink(&path, ["a", "../b", "/0"][random(3) as usize])),
            (2 | 3, Some(target)) => layer.push(hard_link(&path, target)),
            (2 | 3, None) => {
                let file = file(&path, random(1000).to_string()).mtime(random(1 << 30));
                layer.push(
                    file.owner(random(9), random(9))
                        .mode(0o600 | random(0o100) as u32),
                );
                last_file = Some(path);
            }
            (4..=6, _) if depth > 0 => {
                layer.push(
                    folder(&path)
                        .owner(random(9), 0)
                        .mode(0o700 | random(0o100) as u32),
                );
                random_members(&path, depth - 1, random, layer);
            }
            _ => {}
        }
    }
}
