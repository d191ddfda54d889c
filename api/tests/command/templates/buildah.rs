//! One Dockerfile, built here and by buildah, must give the same tree.

use std::fs;
use std::process::Command;

use spacelet_vmm::Templates;

use super::User;
use super::fixtures::listing::{self, Listing};
use super::fixtures::{run, tool};

/// What the Dockerfile makes. Each tool adds files of its own elsewhere.
fn comparable(mut listing: Listing) -> Listing {
    listing.retain(|path, _| {
        ["t/", "bin/", "out"]
            .iter()
            .any(|start| path.starts_with(start))
    });
    listing.values_mut().for_each(|item| item.mtime = 0);
    listing
}

#[test]
fn the_tree_is_the_one_that_buildah_makes() {
    let user = User::new();
    user.write(
        "context/Dockerfile",
        include_str!("../../../../tests/programs/stages.Dockerfile"),
    );
    user.write("context/tree/leaf", "leaf\n");
    user.write("token", "s3cr3t");
    fs::copy(tool("busybox"), user.path("context/busybox")).unwrap();
    run(Command::new("tar")
        .args(["czf", "pack.tar.gz", "tree"])
        .current_dir(user.path("context")));
    // A cache folder outlasts the test, so each run needs its own.
    let dockerfile = fs::read_to_string(user.path("context/Dockerfile")).unwrap();
    let id = format!("id={}", user.0.path().file_name().unwrap().display()).replace(' ', "-");
    user.write("context/Dockerfile", dockerfile.replace("id=test", &id));
    let flags = [
        "-f",
        "context/Dockerfile",
        "--target",
        "final",
        "--secret",
        "id=token,src=token",
    ];

    user.build(
        &[
            &["stages", "--only-allowed", "--memory", "128M"],
            &flags[..],
        ]
        .concat(),
    );
    let ours = Templates::open()
        .unwrap()
        .in_folder(user.path("data/spacelet/templates"));
    let ours = listing::of_disk(&ours.root_disk("stages", &|_| {}).unwrap());

    let mut buildah = Command::new("buildah");
    buildah.args([
        "--storage-driver=vfs",
        "--root=storage",
        "--runroot=run",
        "build",
        "--isolation=chroot",
    ]);
    buildah
        .args(flags)
        .args(["--output=type=tar,dest=theirs.tar", "context"]);
    run(buildah
        .env("TMPDIR", user.0.path())
        .current_dir(user.0.path()));
    let theirs = listing::of_tar(&fs::read(user.path("theirs.tar")).unwrap());
    assert!(theirs.contains_key("t/copied/second"));
    listing::assert_same(&comparable(ours), &comparable(theirs));
}
