//! A save that fails or is killed leaves the last good state. Each happens in another process.

use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::{env, fs, io};

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use spacelet_vmm::{Error, Store};

use super::{ask, file_names, keeper, resume, store, write};

const SAVED: &str = "TEST_SAVED";
const EMPTY: &str = "TEST_EMPTY";

#[test]
fn a_killed_save_and_a_full_disk_leave_the_last_good_state() {
    let (folder, store) = store();
    let saved = folder.path().join("work");
    let sandbox = keeper();
    write(&sandbox, "good");
    sandbox.pause(&store, "work").unwrap();
    let good_files = file_names(&saved);

    let mount = r#"mount -t tmpfs -o size=1m small "$TEST_EMPTY" && exec "$@""#;
    let unshare = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        mount,
        "sh",
    ];
    let (status, output) = in_another_process(&unshare, "meets_a_full_disk", &saved);
    assert!(status.success() && output.contains("1 passed"), "{output}");

    let (status, output) =
        in_another_process(&["env", "--default-signal"], "dies_in_a_save", &saved);
    assert_eq!(status.signal(), Some(Signal::XFSZ.as_raw()), "{output}");
    assert!(file_names(&saved).contains(&"unfinished.part".into()));
    let sandbox = resume(&store, "work");
    assert_eq!(ask(&sandbox, "check"), "good");
    sandbox.pause(&store, "work").unwrap();
    let files = file_names(&saved);
    let count = |role| files.iter().filter(|it| it.starts_with(role)).count();
    assert_eq!((count("state-"), count("unfinished")), (1, 0));
    assert_ne!(files, good_files);
}

/// It has no cache, as after an upgrade.
fn in_another_process(wrapper: &[&str], test: &str, saved: &Path) -> (ExitStatus, String) {
    let [empty, home] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let output = Command::new(wrapper[0])
        .args(&wrapper[1..])
        .arg(env::current_exe().unwrap())
        .args(["--ignored", "--exact", &format!("saving::failures::{test}")])
        .envs([
            (SAVED, saved),
            (EMPTY, empty.path()),
            ("SPACELET_HOME", home.path()),
        ])
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
    (output.status, text)
}

fn given(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap().into()
}

#[test]
#[ignore = "a part of the test above, which runs it"]
fn meets_a_full_disk() {
    // The saved sandbox wouldn't fit on the small disk, but links to it do.
    let (original, saved) = (given(SAVED), given(EMPTY).join("work"));
    let files = file_names(&original);
    fs::create_dir(&saved).unwrap();
    for name in &files {
        symlink(original.join(name), saved.join(name)).unwrap();
    }
    let store = Store::open(given(EMPTY)).unwrap();
    let sandbox = resume(&store, "work");
    write(&sandbox, "more");
    for name in ["work", "other"] {
        let error = sandbox.pause(&store, name).unwrap_err();
        let expected = format!(
            "cannot save the sandbox as {name:?} in {:?}: No space",
            given(EMPTY)
        );
        assert!(error.to_string().starts_with(&expected), "{error}");
        assert!(
            matches!(error, Error::Io { cause, .. } if cause.kind() == io::ErrorKind::StorageFull)
        );
    }
    assert_eq!(ask(&sandbox, "check"), "good more");
    assert_eq!(
        (file_names(&given(EMPTY)), file_names(&saved)),
        (vec!["work".into()], files)
    );
    assert_eq!(ask(&resume(&store, "work"), "check"), "good");
}

#[test]
#[ignore = "a part of the test above, which runs it"]
fn dies_in_a_save() {
    let store = Store::open(given(SAVED).parent().unwrap()).unwrap();
    let sandbox = resume(&store, "work");
    write(&sandbox, "lost");
    // The kernel then kills this process at the first large file, with the small ones in place.
    for (resource, limit) in [(Resource::Core, 0), (Resource::Fsize, 1 << 20)] {
        let current = Some(limit);
        setrlimit(
            resource,
            Rlimit {
                current,
                ..getrlimit(resource)
            },
        )
        .unwrap();
    }
    panic!("it survived: {:?}", sandbox.pause(&store, "work"));
}
