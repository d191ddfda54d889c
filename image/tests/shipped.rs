//! Entries that come with a release.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use spacelet_image::cache::{Cache, Error, Recipe, Tool};
use tempfile::TempDir;

const TOY: Recipe = Recipe {
    kind: "toy",
    title: "a toy",
    files: &[(
        "build.sh",
        r#"mkdir "$1/inner"; echo -n $$ >"$1/maker"; echo -n data >"$1/inner/file""#,
    )],
    tools: &[],
};
/// [`TOY`], with the same key, as on a host that lacks its tools.
const UNBUILDABLE: Recipe = Recipe {
    tools: &[Tool::program("no-such-program", "none")],
    ..TOY
};

/// An empty cache, and the folder in which the toy is shipped to it.
fn installation() -> (TempDir, Cache, PathBuf) {
    let dir = TempDir::with_prefix("a b ").unwrap();
    let [empty, release] = ["empty", "release"].map(|name| dir.path().join(name));
    fs::create_dir(&empty).unwrap();
    let built = Cache::new(dir.path().join("theirs")).build(&TOY, &|_| {});
    built.unwrap().ship(&TOY.key(), &release).unwrap();
    let cache = Cache::new(dir.path().join("ours")).with_shipped(vec![empty, release]);
    let shipped = cache.find_shipped(&TOY.key()).unwrap().unwrap();
    (dir, cache, shipped)
}

fn read(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap()
}

#[test]
fn a_shipped_entry_is_copied_without_tools_and_outlasts_its_release() {
    let (_dir, cache, shipped) = installation();
    let entry = cache.build(&UNBUILDABLE, &|_| panic!("a build")).unwrap();
    assert_eq!(read(entry.path(), "maker"), read(&shipped, "maker"));
    fs::remove_dir_all(shipped.parent().unwrap()).unwrap();
    assert_eq!(read(entry.path(), "inner/file"), "data");
    assert_eq!(cache.build(&UNBUILDABLE, &|_| {}).unwrap(), entry);
}

#[test]
fn the_copy_of_a_read_only_file_is_writable_so_that_its_check_can_be_recorded() {
    let (_dir, cache, shipped) = installation();
    fs::set_permissions(shipped.join("maker"), fs::Permissions::from_mode(0o444)).unwrap();
    let entry = cache.build(&UNBUILDABLE, &|_| {}).unwrap();
    let copy = entry.path().join("maker").metadata().unwrap();
    assert_eq!(copy.permissions().mode() & 0o777, 0o644);
}

#[test]
fn a_damaged_copy_is_replaced() {
    let (_dir, cache, _) = installation();
    let entry = cache.build(&UNBUILDABLE, &|_| {}).unwrap();
    fs::write(entry.path().join("inner/file"), "date").unwrap();
    let entry = cache.build(&UNBUILDABLE, &|_| {}).unwrap();
    assert_eq!(read(entry.path(), "inner/file"), "data");
}

#[test]
fn another_version_of_the_recipe_is_built() {
    let (_dir, cache, _) = installation();
    let newer = Recipe {
        files: &[("build.sh", r#"echo -n newer >"$1/maker""#)],
        ..TOY
    };
    let entry = cache.build(&newer, &|_| {}).unwrap();
    assert_eq!(read(entry.path(), "maker"), "newer");
}

#[test]
fn damage_is_an_error_that_names_the_folder() {
    let damages: [fn(&Path) -> std::io::Result<()>; 5] = [
        |folder| fs::write(folder.join("inner/file"), "date"),
        |folder| fs::write(folder.join("inner/file"), "dat"),
        |folder| fs::remove_file(folder.join("maker")),
        |folder| fs::write(folder.join(".manifest"), ""),
        |folder| fs::remove_file(folder.join(".manifest")),
    ];
    for damage in damages {
        let (_dir, cache, shipped) = installation();
        damage(&shipped).unwrap();
        let error = cache.build(&TOY, &|_| {}).unwrap_err();
        assert!(
            matches!(&error, Error::DamagedRelease { path, .. } if *path == shipped),
            "{error}"
        );
        assert_eq!(cache.find(&TOY.key()), None);
    }
}

#[test]
fn a_folder_that_is_not_there_is_an_error() {
    let (dir, cache, _) = installation();
    let cache = cache.with_shipped(vec![dir.path().join("typo")]);
    let error = cache.build(&TOY, &|_| {}).unwrap_err().to_string();
    assert!(error.contains("typo: No such file"), "{error}");
}
