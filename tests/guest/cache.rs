//! The warm snapshot is a cache: whatever happens to it, the next run is right.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use spacelet_vmm::Home;

use crate::processes::Running;
use crate::support::*;

/// A new state folder, with symbolic links to the cached kernel and root disk.
pub fn fresh_home() -> tempfile::TempDir {
    let home = tempfile::tempdir().unwrap();
    fs::create_dir(home.path().join("cache")).unwrap();
    for recipe in [&spacelet_guest_kernel::RECIPE, &spacelet_image::BASE] {
        let entry = Home::from_env()
            .unwrap()
            .cache()
            .build(recipe, &|_| {})
            .unwrap();
        let slot = entry.path().parent().unwrap();
        symlink(
            slot,
            home.path().join("cache").join(slot.file_name().unwrap()),
        )
        .unwrap();
    }
    home
}

fn run_in(home: &Path) -> Command {
    let mut command = spacelet();
    command
        .env("SPACELET_HOME", home)
        .args(["run", "--memory", "128M", "-c", "print(42)"]);
    command
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
}

fn only_snapshot(home: &Path) -> PathBuf {
    let slots = children(&home.join("cache")).filter(|slot| {
        slot.file_name()
            .unwrap()
            .to_str()
            .unwrap()
            .starts_with("snapshot-")
    });
    let [snapshot] = Vec::from_iter(slots.flat_map(|slot| children(&slot)))
        .try_into()
        .unwrap();
    snapshot
}

#[test]
fn a_killed_build_a_race_and_damage_all_end_in_a_right_result() {
    let home = fresh_home();
    let mut killed = Running::start(&mut run_in(home.path()));
    let mut progress = BufReader::new(killed.0.stderr.as_mut().unwrap()).lines();
    assert!(progress.any(|line| line.unwrap().contains("starting the interpreters")));
    killed.end_with(Signal::KILL);

    let count_builds = |runs: &mut [Running]| {
        let stderr = runs.iter_mut().map(|run| {
            run.expect_line("42");
            run.finish().1
        });
        stderr
            .collect::<String>()
            .matches("building the warm snapshot")
            .count()
    };
    assert_eq!(
        count_builds(&mut [(); 2].map(|()| Running::start(&mut run_in(home.path())))),
        1
    );
    assert_eq!(children(&home.path().join("cache/staging")).count(), 0);

    let memory = only_snapshot(home.path()).join("memory");
    let memory = File::options().write(true).open(memory).unwrap();
    memory.write_all_at(b"flipped", 20 << 20).unwrap();
    assert_eq!(
        count_builds(&mut [Running::start(&mut run_in(home.path()))]),
        1
    );
    assert_eq!(
        count_builds(&mut [Running::start(&mut run_in(home.path()))]),
        0
    );
    only_snapshot(home.path());
}
