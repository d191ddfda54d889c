//! The steps' scripts, with a `PATH` of stubs that only report how they were called.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;

use spacelet_image::recipe::Step;

use crate::{plan_dockerfile, plan_toml, run_of};

/// Returns the status and all output. Only `real` programs of this machine can be found.
fn run(argv: &[String], real: &[&str], stubs: &[&str]) -> (i32, String) {
    let tools = tempfile::tempdir().unwrap();
    for name in real {
        symlink(format!("/usr/bin/{name}"), tools.path().join(name)).unwrap();
    }
    for name in stubs {
        symlink("/bin/echo", tools.path().join(name)).unwrap();
    }
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]).env_clear();
    let output = command
        .env("PATH", tools.path())
        .env("TMPDIR", tools.path())
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

fn last_argv(steps: &[Step]) -> Vec<String> {
    run_of(steps.last().unwrap()).argv.to_vec()
}

fn toml_argv(text: &str) -> Vec<String> {
    last_argv(&plan_toml(text).unwrap().0)
}

#[test]
fn a_missing_manager_is_named() {
    for (key, program) in [("apt", "apt-get"), ("pip", "python3"), ("npm", "npm")] {
        let (status, text) = run(&toml_argv(&format!("{key} = 'a'")), &[], &[]);
        assert_eq!(status, 127);
        assert!(
            text.starts_with(&format!("this image has no {program}")),
            "{text}"
        );
    }
}

#[test]
fn package_names_stay_text() {
    for (key, stubs) in [
        ("apt", &["apt-get", "rm"][..]),
        ("pip", &["python3"]),
        ("npm", &["npm", "ln", "rm", "mkdir", "stat", "chown"]),
    ] {
        let argv = toml_argv(&format!("{key} = ['a>=1', '$(b);*']"));
        let (status, text) = run(&argv, &["mktemp"], stubs);
        assert_eq!(status, 0, "{text}");
        assert!(text.contains(" -- a>=1 $(b);*\n"), "{text}");
    }
}

#[test]
fn apt_installs_nothing_once_a_source_has_failed() {
    let mut argv = toml_argv("apt = 'a'");
    // Like the real apt-get, it only warns of a failed source unless it is told otherwise.
    let apt = r#"alias apt-get=apt_get
apt_get() { case $* in *Error-Mode=any*update) return 100 ;; *install*) echo installed ;; esac; }
"#;
    argv[2].insert_str(0, apt);
    assert_eq!(run(&argv, &[], &["rm"]), (100, String::new()));
}

#[test]
fn a_heredoc_runs_under_the_interpreter_that_it_names() {
    let (steps, _) = plan_dockerfile("RUN <<EOF\n#!/bin/cat\n$a 'b'\nEOF").unwrap();
    let result = run(&last_argv(&steps), &["mktemp", "chmod", "rm"], &[]);
    assert_eq!(result, (0, "#!/bin/cat\n$a 'b'\n".into()));
}

#[test]
fn only_the_placeholders_files_change_owner() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    fs::create_dir(folder.path().join("a")).unwrap();
    let mut argv = toml_argv(&format!(
        "user = 'new:staff'\nrun = 'useradd new'\nworkdir = '{path}/a'"
    ));
    assert_eq!(run(&argv, &["find"], &["chown"]), (0, String::new()));
    argv[4] = fs::metadata(folder.path()).unwrap().uid().to_string();
    let (status, calls) = run(&argv, &["find"], &["chown"]);
    // Whether further parents follow depends on who runs the test.
    let expected = format!("-h new:staff {path}/a\n-h new:staff {path}\n");
    assert!(status == 0 && calls.starts_with(&expected), "{calls}");
}
