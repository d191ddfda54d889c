//! Templates from a registry's images.

use std::fs;
use std::process::Command;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::User;
use super::fixtures::images::{self, TAG, umoci};
use super::fixtures::layer::{file, tar};
use super::fixtures::registry::{self, Access, Registry};
use super::fixtures::{listing, run, tool};
use crate::support::text;

/// What guest-init mounts or writes.
const GUEST_INIT_PATHS: [&str; 11] = [
    "dev",
    "proc",
    "run",
    "sys",
    "etc/hostname",
    "etc/hosts",
    "etc/mtab",
    "etc/resolv.conf",
    "etc/spacelet",
    "etc/ssl",
    "usr/local",
];
/// The folders whose modification times guest-init changes by that.
const TOUCHED_FOLDERS: [&str; 3] = ["etc", "usr", "tmp"];
const TAR: &str = "/tools/tar";

/// Adds this machine's GNU tar, since busybox's shows no extended attributes. Returns its loader.
fn add_tar(user: &User, layout: &std::path::Path) -> String {
    let ldd_output = text(&run(Command::new("ldd").arg("/bin/tar")));
    let libraries = Vec::from_iter(
        ldd_output
            .split_whitespace()
            .filter(|word| word.starts_with('/')),
    );
    let place = |path: &str| format!("/tools/{}", path.rsplit('/').next().unwrap());
    let copy = |path: &&str| file(&place(path)[1..], fs::read(path).unwrap()).mode(0o755);
    let mut members = vec![super::fixtures::layer::folder("tools")];
    members.extend(libraries.iter().chain(&["/bin/tar"]).map(copy));
    user.write("tools.tar", tar(&members));
    let image = format!("{}:{TAG}", layout.display());
    umoci(&[
        "raw",
        "add-layer",
        "--image",
        &image,
        user.path("tools.tar").to_str().unwrap(),
    ]);
    place(libraries.iter().find(|path| path.contains("/ld-")).unwrap())
}

#[test]
fn a_guest_finds_what_umoci_unpacks_and_the_images_settings() {
    let user = User::new();
    let layout = images::busybox_layout(user.0.path());
    let loader = add_tar(&user, &layout);
    let [open, guarded] =
        [Access::Open, Access::Password].map(|access| Registry::start(user.0.path(), access));
    let public = open.push(&layout, "team/app:v1", &[]);
    let private = format!("{}/team/app:v1", guarded.address);

    let refusal = user.expect_failure(2, &["template", "build", "app", "--from", &private]);
    assert!(refusal.contains("login"), "{refusal}");
    let login = BASE64_STANDARD.encode(format!("{}:{}", registry::USER, registry::PASSWORD));
    let config = serde_json::json!({"auths": {&guarded.address: {"auth": login}}});
    user.write("docker/config.json", config.to_string());
    user.build(&["app", "--from", &private, "--memory", "128M"]);

    let script = "greet; pwd; id; echo $HOME; cat given; echo made >made";
    user.write("given", "from the host\n");
    let run = ["run", "--memory", "128M", "--template"];
    let flags = [
        "app", "--file", "given", "--output", "out", "--lang", "bash", "-c", script,
    ];
    assert_eq!(
        text(&user.stdout_of(&[&run[..], &flags].concat())),
        "héllo = world\n/opt/app\nuid=1234(app) gid=2345(app) groups=2345(app),3456(extra)\n/home/app\nfrom the host\n"
    );
    assert_eq!(fs::read_to_string(user.path("out/made")).unwrap(), "made\n");

    // Only root can read all of it.
    user.build(&[
        "whole", "--from", &public, "--user", "root", "--memory", "128M",
    ]);
    let dump = "--library-path /tools /tools/tar -c -C / --format=pax --xattrs --xattrs-include=* --numeric-owner --one-file-system --anchored --exclude=./dev --exclude=./proc --exclude=./sys .";
    let flags = Vec::from_iter(
        ["whole", "--exec", &loader]
            .into_iter()
            .chain(dump.split(' ')),
    );
    let archive = user.stdout_of(&[&run[..], &flags].concat());
    user.write("guest/tree.tar", archive);
    let unpack =
        "-xpf guest/tree.tar -C guest --xattrs --xattrs-include=* --numeric-owner --warning=none";
    super::fixtures::run(
        Command::new("tar")
            .current_dir(user.0.path())
            .args(unpack.split(' ')),
    );
    fs::remove_file(user.path("guest/tree.tar")).unwrap();
    let [guests, unpacked] = [
        user.path("guest"),
        listing::umoci_unpack(&layout, user.0.path()),
    ]
    .map(|folder| {
        let mut listing = listing::of_folder(&folder);
        listing.retain(|path, _| {
            !GUEST_INIT_PATHS
                .iter()
                .any(|tree| std::path::Path::new(path).starts_with(tree))
        });
        TOUCHED_FOLDERS
            .iter()
            .for_each(|path| listing.get_mut(*path).unwrap().mtime = 0);
        listing
    });
    assert!(guests.contains_key(&TAR[1..]) && guests["opt/app/second"].names.len() == 3);
    listing::assert_as_unpacked(&guests, &unpacked);

    assert_eq!(user.templates(), ["app", "base", "data", "dev", "whole"]);
    user.stdout_of(&["template", "rm", "app", "whole"]);
    assert_eq!(user.templates(), ["base", "data", "dev"]);
}

#[test]
fn a_corrupt_or_cut_download_leaves_no_template() {
    let user = User::new();
    // Unlike any layer in the cache.
    let mut noise = vec![0; 1 << 16];
    rustix::rand::getrandom(&mut noise[..], rustix::rand::GetRandomFlags::empty()).unwrap();
    let layout = images::layout(user.0.path(), &[vec![file("noise", noise)]], &[]);
    let registry = Registry::start(user.0.path(), Access::Open);
    let image = registry.push(&layout, "app:v1", &[]);
    let blob = registry.blobs().remove(0);
    let whole = fs::read(&blob).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for (damaged, cause) in [
        (&flipped[..], "checksum"),
        (&whole[..whole.len() / 2], "cut short"),
    ] {
        fs::write(&blob, damaged).unwrap();
        let refusal = user.expect_failure(2, &["template", "build", "app", "--from", &image]);
        assert!(
            refusal.contains("layer 1 of") && refusal.contains(cause),
            "{refusal}"
        );
        assert_eq!(user.templates(), ["base", "data", "dev"]);
    }
}

#[test]
fn an_image_with_no_shell_and_no_accounts_runs_its_program() {
    let user = User::new();
    let program = file("id", fs::read(tool("busybox")).unwrap()).mode(0o755);
    images::layout(
        user.0.path(),
        &[vec![program]],
        &["--config.user", "65532:7"],
    );
    user.build(&["bare", "--from", "layout", "--memory", "128M"]);
    let run = ["run", "--memory", "128M", "--template", "bare"];
    let printed = user.stdout_of(&[&run[..], &["--exec", "/id"]].concat());
    assert!(text(&printed).starts_with("uid=65532 gid=7"), "{printed:?}");
    let refusal = user.expect_failure(125, &[&run[..], &["--lang", "bash", "-c", ":"]].concat());
    assert!(refusal.contains("cannot find bash or sh"), "{refusal}");
}

#[test]
fn steps_on_the_emulated_host_have_its_one_cpu() {
    let user = User::new();
    fs::copy(tool("busybox"), user.path("busybox")).unwrap();
    // The step fails, so that it is never cached and no snapshot is taken.
    let step = r#"["/busybox", "sh", "-c", "echo $(/busybox nproc) CPUs; exit 1"]"#;
    user.write(
        "Dockerfile",
        format!("FROM scratch\nCOPY busybox /\nRUN {step}\n"),
    );
    let failure = user.expect_failure(1, &["template", "build", "x", "-f", "Dockerfile"]);
    assert!(failure.ends_with("after: 1 CPUs"), "{failure}");
}
