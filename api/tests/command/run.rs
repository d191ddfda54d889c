//! `spacelet run`, when it falls back to the emulated host.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::Value;

use crate::processes::{Running, wait_until};
use crate::support::{NOTICE, spacelet_run, text};

#[test]
fn streams_files_and_the_status_pass_with_one_notice() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    fs::write(path("in put.txt"), "from a file\n").unwrap();
    let code = "cat; echo \"$1\" >&2; cp 'in put.txt' 'a copy'; exit 7";
    fs::write(path("my script.sh"), code).unwrap();
    let options = ["--file", "in put.txt", "--output", "out put"];
    let mut command = spacelet_run(&options);
    command.args(["my script.sh", "an argument"]);
    let mut run = Running::start(command.current_dir(&folder));
    run.0.stdin.take().unwrap().write_all(b"in\xff").unwrap();

    let output = run.output();
    assert_eq!(text(&output.stderr), format!("{NOTICE}an argument\n"));
    assert_eq!(output.stdout, b"in\xff");
    assert_eq!(output.status.code(), Some(7));
    assert_eq!(fs::read(path("out put/a copy")).unwrap(), b"from a file\n");
}

#[test]
fn rust_log_shows_the_libraries_logs_and_reaches_the_emulated_host() {
    let mut command = spacelet_run(&["-c", "print(42)"]);
    let output = Running::start(command.env("RUST_LOG", "spacelet=debug")).output();
    let stderr = text(&output.stderr);
    assert_eq!(output.stdout, b"42\n", "{stderr}");
    assert!(stderr.contains("starting the emulated host"), "{stderr}");
    // Only the inner process starts a sandbox.
    assert!(stderr.contains("running the program"), "{stderr}");
}

#[test]
fn long_output_reaches_a_file_and_a_pipe_whole() {
    const LENGTH: usize = (17 << 20) + 3;
    let code = format!(
        "import sys\nfor out in sys.stdout, sys.stderr: out.buffer.write(bytes({LENGTH}) + b'end')"
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut command = spacelet_run(&["-c", &code]);
    command.stdin(Stdio::null()).stderr(Stdio::piped());
    command.stdout(File::create(&file).unwrap());
    let output = Running(command.spawn().unwrap()).output();
    assert_eq!(output.status.code(), Some(0));
    let expected = [&vec![0; LENGTH][..], b"end"].concat();
    assert!(fs::read(file).unwrap() == expected);
    assert!(output.stderr.strip_prefix(NOTICE.as_bytes()) == Some(&expected));
}

#[test]
fn a_killed_run_leaves_its_audit_log_and_no_process() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let code = "echo up; cat </dev/tcp/a.test/22; sleep 1000";
    let mut command = spacelet_run(&["--lang", "bash", "-c", code, "--audit"]);
    let mut run = Running::start(command.arg(log.path()));
    run.expect_line("up");
    let logged = || fs::read(&log).unwrap();
    wait_until("the denial is logged", || logged().ends_with(b"\n"));
    assert_eq!(run.end_with(Signal::KILL).0, None);
    let event: Value = serde_json::from_slice(&logged()).unwrap();
    assert_eq!(
        [&event["event"], &event["destination"]],
        ["deny", "a.test:22"]
    );
}

#[test]
fn a_mounted_folder_is_shared_live_and_a_script_in_it_runs_in_place() {
    let project = tempfile::tempdir().unwrap();
    let data = tempfile::tempdir().unwrap();
    let code = "cd \"$(dirname \"$0\")\"; pwd >where; ls /data; touch /data/x 2>&1
        until [ -e /data/late ]; do touch waiting; sleep 0.2; done; cat /data/late";
    fs::write(project.path().join("main.sh"), code).unwrap();
    let data_mount = format!("{}:/data", data.path().display());
    let mut command = spacelet_run(&["--mount", ".:rw", "--mount", &data_mount, "main.sh"]);
    let run = Running::start(command.current_dir(&project));
    wait_until("it waits", || project.path().join("waiting").exists());
    fs::write(data.path().join("draft"), "from the host").unwrap();
    fs::rename(data.path().join("draft"), data.path().join("late")).unwrap();

    let output = run.output();
    assert_eq!(text(&output.stderr), NOTICE);
    let expected = "touch: cannot touch '/data/x': Read-only file system\nfrom the host";
    assert_eq!(text(&output.stdout), expected);
    let place = fs::read_to_string(project.path().join("where")).unwrap();
    assert_eq!(place, "/workspace\n");

    let mut command = spacelet_run(&["--mount", ".:rw", "--output", "out", "main.sh"]);
    let output = Running::start(command.current_dir(&project)).output();
    assert!(
        text(&output.stderr).contains("is in a writable mount"),
        "{output:?}"
    );

    // Another script of the same name must not replace the user's file.
    fs::write(data.path().join("main.sh"), "true").unwrap();
    let other = data.path().join("main.sh");
    let mut command = spacelet_run(&["--mount", ".:/home/user:rw", other.to_str().unwrap()]);
    let output = Running::start(command.current_dir(&project)).output();
    assert!(
        text(&output.stderr).contains("would be copied into the mount"),
        "{output:?}"
    );
    assert_eq!(
        fs::read_to_string(project.path().join("main.sh")).unwrap(),
        code
    );
}
