//! The library's examples, which `cargo test --workspace` builds.

use std::env;
use std::process::Command;

use spacelet_vmm::Template;

use crate::support::{template, text};

pub fn example(name: &str) -> Command {
    let deps = env::current_exe().unwrap().parent().unwrap().to_owned();
    let path = deps.with_file_name("examples").join(name);
    assert!(
        path.exists(),
        "{path:?} is missing; run: cargo build --examples"
    );
    Command::new(path)
}

#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", text(&output.stderr));
    text(&output.stdout).into()
}

#[test]
fn the_hello_example_runs_code() {
    template();
    assert_eq!(stdout_of(&mut example("hello")), "42\n");
}

#[test]
fn the_bare_vm_serves_from_its_copies() {
    let files = Template::builder("base").files().unwrap();
    assert_eq!(
        stdout_of(example("bare_vm").args([files.kernel, files.root_disk])),
        "hello original, you are caller 1\n\
         hello one copy, you are caller 2\n\
         hello another, you are caller 2\n"
    );
}

#[test]
fn the_machine_crates_readme_example_boots_a_kernel() {
    let files = Template::builder("base").files().unwrap();
    let console = stdout_of(example("boot").args([files.kernel, files.root_disk]));
    assert!(console.contains("GNU/Linux"), "{console}");
}
