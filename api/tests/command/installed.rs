//! What a release is made of: its manual, and the files that it ships. `scripts/test-install` tries whole releases.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use spacelet_guest_kernel::RECIPE as KERNEL;
use spacelet_image::cache::{Cache, Error};
use tempfile::TempDir;

use crate::processes::Running;
use crate::support::{BINARY, spacelet, text};

fn stdout(command: &mut Command) -> String {
    text(&Running::start(command).output().stdout)
}

#[test]
fn the_manual_and_the_completions_follow_the_command_line() {
    let share = TempDir::with_prefix("a b ").unwrap();
    let status = Running::start(spacelet(&["manual"]).arg(share.path())).status();
    assert_eq!(status, Some(0));
    let read = |name: &str| fs::read_to_string(share.path().join(name)).unwrap();

    let help = stdout(&mut spacelet(&["--help"]));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next());
    let names = Vec::from_iter(names.filter(|name| *name != "help"));
    assert!(names.contains(&"run"), "{help}");
    for name in names {
        assert!(read(&format!("man/man1/spacelet-{name}.1")).contains(".SH SYNOPSIS"));
    }
    assert!(read("man/man1/spacelet-run.1").contains(r"\-\-timeout"));
    for name in [
        "man/man1/spacelet.1",
        "fish/vendor_completions.d/spacelet.fish",
        "zsh/site-functions/_spacelet",
    ] {
        let content = read(name);
        assert!(content.contains("doctor"), "{name}");
        assert!(!content.contains("agent"), "{name} has a hidden command");
    }

    let complete = "source bash-completion/completions/spacelet
        COMP_WORDS=(spacelet run --timeo) COMP_CWORD=2
        _spacelet spacelet --timeo run
        echo \"${COMPREPLY[@]}\"";
    let mut bash = Command::new("bash");
    bash.args(["-c", complete]).current_dir(share.path());
    assert_eq!(stdout(&mut bash), "--timeout\n");
}

#[test]
fn shipped_files_are_found_beside_the_linked_binary_or_by_the_variable() {
    let folder = TempDir::with_prefix_in("a b ", env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = |name: &str| folder.path().join(name);
    let entry =
        Cache::new(path("theirs")).get_or_build(&KERNEL.key(), &|_| {}, |_| Ok::<_, Error>(()));
    let entry = entry.unwrap();
    for place in ["release/lib/spacelet", "named"] {
        entry.ship(&KERNEL.key(), &path(place)).unwrap();
    }
    fs::create_dir(path("release/bin")).unwrap();
    fs::hard_link(BINARY, path("release/bin/spacelet")).unwrap();
    symlink(path("release/bin/spacelet"), path("link")).unwrap();

    for (variable, start, place) in [
        ("", "ok ", "release/lib/spacelet/kernel-"),
        ("named", "ok ", "named/kernel-"),
        ("typo", "FAIL", "typo: No such file"),
    ] {
        let mut doctor = Command::new(path("link"));
        doctor.arg("doctor").current_dir(folder.path());
        doctor.env("SPACELET_HOME", path("state"));
        let report = stdout(doctor.env("SPACELET_SHIPPED", variable));
        let line = report.lines().find(|line| line.contains("guest kernel"));
        let is_right = |line: &str| line.starts_with(start) && line.contains(place);
        assert!(line.is_some_and(is_right), "{report}");
    }
}
