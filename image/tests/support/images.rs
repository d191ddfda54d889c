//! OCI layouts, made by umoci.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tar::EntryType;

use super::layer::{Member, file, folder, hard_link, member, symlink, tar};
use super::{run, tool};

/// The tag of the one image in each layout.
pub const TAG: &str = "v1";
/// The settings of [`busybox_layout`].
pub const ENV: [(&str, &str); 2] = [("PATH", "/opt/app/bin:/bin"), ("GREETING", "héllo = world")];
pub const USER: &str = "app";
pub const WORKDIR: &str = "/opt/app";
/// `cap_net_raw=ep`
pub const CAPABILITY: [u8; 20] = [
    1, 0, 0, 2, 0, 0x20, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
];

pub fn umoci(arguments: &[&str]) {
    run(Command::new(tool("umoci")).args(arguments));
}

/// Makes the layout `folder/layout`. `settings` are options of `umoci config`.
pub fn layout(folder: &Path, layers: &[Vec<Member>], settings: &[&str]) -> PathBuf {
    let layout = folder.join("layout");
    let layer_file = folder.join("layer.tar");
    let image = format!("{}:{TAG}", layout.display());
    umoci(&["init", "--layout", layout.to_str().unwrap()]);
    umoci(&["new", "--image", &image]);
    for layer in layers {
        fs::write(&layer_file, tar(layer)).unwrap();
        umoci(&[
            "raw",
            "add-layer",
            "--image",
            &image,
            layer_file.to_str().unwrap(),
        ]);
        fs::remove_file(&layer_file).unwrap();
    }
    umoci(&[&["config", "--image", &image], settings].concat());
    layout
}

/// A small system around a static busybox, in three layers, with [`ENV`], [`USER`] and [`WORKDIR`].
pub fn busybox_layout(folder: &Path) -> PathBuf {
    let env = ENV.map(|(name, value)| format!("--config.env={name}={value}"));
    let settings = [
        &env[0],
        &env[1],
        "--config.user",
        USER,
        "--config.workingdir",
        WORKDIR,
    ];
    layout(folder, &[system(), application(), changes()], &settings)
}

fn system() -> Vec<Member> {
    let busybox = tool("busybox");
    let mut members = vec![
        folder("./"),
        folder("bin"),
        file("bin/busybox", fs::read(&busybox).unwrap()).mode(0o755),
        folder("etc"),
        file(
            "etc/passwd",
            "root:x:0:0:root:/root:/bin/sh\napp:x:1234:2345:app:/home/app:/bin/sh\n",
        ),
        file("etc/group", "root:x:0:\napp:x:2345:\nextra:x:3456:app\n"),
        file("etc/motd", "removed by the last layer\n"),
        folder("home"),
        folder("home/app").owner(1234, 2345).mode(0o750),
        folder("root").mode(0o700),
        folder("tmp").mode(0o1777),
        folder("usr"),
        folder("usr/lib"),
        symlink("lib", "usr/lib"),
    ];
    let applets = String::from_utf8(run(Command::new(busybox).arg("--list"))).unwrap();
    let applets = applets.lines().filter(|name| *name != "busybox");
    members.extend(applets.map(|name| symlink(format!("bin/{name}"), "busybox")));
    members
}

fn application() -> Vec<Member> {
    let long_folder = format!("opt/app/{}", "long-folder-".repeat(12));
    let long_file = format!("{long_folder}/{}", "n".repeat(255));
    vec![
        folder("opt"),
        folder("opt/app")
            .owner(1234, 2345)
            .xattr("user.on-folder", "yes"),
        folder("opt/app/bin"),
        file("opt/app/bin/greet", "#!/bin/sh\necho \"$GREETING\"\n").mode(0o755),
        file("opt/app/capable", "capable")
            .mode(0o755)
            .xattr("security.capability", CAPABILITY),
        file("opt/app/setuid", "setuid")
            .owner(3_000_000, 4_000_000_000)
            .mode(0o6751),
        file("opt/app/marked", "marked")
            .xattr("user.binary", b"\0\n=\xff")
            .xattr("user.text", "a b"),
        file("opt/app/ünï code", "").mtime(86_400),
        member(EntryType::Fifo, "opt/app/fifo", "", "").mode(0o620),
        file("opt/app/first", "linked").owner(7, 8),
        hard_link("opt/app/second", "opt/app/first"),
        hard_link("opt/app/third", "opt/app/first"),
        folder(&long_folder),
        file(&long_file, "long"),
        symlink("opt/app/long-link", format!("/{long_file}")),
        folder("opt/app/gone"),
        file("opt/app/gone/file", "gone"),
        folder("opt/app/opaque"),
        file("opt/app/opaque/old", "old"),
        folder("opt/app/opaque/kept"),
        file("opt/app/opaque/kept/old", "old"),
        folder("opt/app/becomes-a-file"),
        file("opt/app/becomes-a-file/inside", "inside"),
        file("opt/app/becomes-a-folder", "file"),
    ]
}

fn changes() -> Vec<Member> {
    vec![
        file("etc/.wh.motd", ""),
        file("lib/through-a-link", "lands in /usr/lib"),
        file("opt/app/.wh.gone", ""),
        file("opt/app/first", "replaced"),
        hard_link("opt/app/fourth", "opt/app/second"),
        folder("opt/app/opaque").mode(0o2775),
        folder("opt/app/opaque/kept"),
        file("opt/app/opaque/kept/new", "new"),
        file("opt/app/opaque/.wh..wh..opq", ""),
        file("opt/app/opaque/new", "new"),
        file("opt/app/becomes-a-file", "file"),
        folder("opt/app/becomes-a-folder"),
    ]
}
