//! A save that fails or is killed leaves the last good state. Each happens in another process.

use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use rustix::process::{Resource, Signal};
use spacelet_vmm::{Error, Store};

use super::{ask, file_names, note_server, resume, store, write};
use crate::subprocess;

const SAVED: &str = "TEST_SAVED";
const EMPTY: &str = "TEST_EMPTY";
const FAULT: &str = "TEST_FAULT";

#[test]
fn a_killed_save_and_a_full_disk_leave_the_last_good_state() {
    match env::var(FAULT).as_deref() {
        Ok("full") => return save_on_a_full_disk(),
        Ok(kind) => die_during(kind),
        Err(_) => {}
    }
    let (folder, store) = store();
    let saved = folder.path().join("work");
    let sandbox = note_server();
    write(&sandbox, "good");
    sandbox.pause(&store, "work").unwrap();
    let good_files = file_names(&saved);

    let [empty, home] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let in_subprocess = |fault: &str, wrapper: &[&str]| {
        let mut command = Command::new(wrapper[0]);
        command.args(&wrapper[1..]).env(FAULT, fault);
        // It has no cache, as after an upgrade.
        let paths: [(_, &Path); 3] = [
            (SAVED, &saved),
            (EMPTY, empty.path()),
            ("SPACELET_HOME", home.path()),
        ];
        command.envs(paths);
        subprocess::this_test_under(command)
    };
    let mount = r#"mount -t tmpfs -o size=1m small "$TEST_EMPTY" && exec "$@""#;
    subprocess::assert_passes(in_subprocess(
        "full",
        &[
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            mount,
            "sh",
        ],
    ));

    for (kind, name) in [("pause", "work"), ("save", "work"), ("first save", "new")] {
        let ended = in_subprocess(kind, &["env", "--default-signal"])
            .output()
            .unwrap();
        assert_eq!(
            ended.status.signal(),
            Some(Signal::XFSZ.as_raw()),
            "{ended:?}"
        );
        assert!(file_names(&folder.path().join(name)).contains(&"unfinished.part".into()));
        assert_eq!(store.names().unwrap(), ["work"]);
    }
    let sandbox = resume(&store, "work");
    assert_eq!(ask(&sandbox, "check"), "good");
    sandbox.pause(&store, "work").unwrap();
    let files = file_names(&saved);
    let count = |role| files.iter().filter(|name| name.starts_with(role)).count();
    assert_eq!((count("state-"), count("unfinished")), (1, 0));
    assert_ne!(files, good_files);
}

fn path_from_env(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap().into()
}

fn save_on_a_full_disk() {
    // The saved sandbox wouldn't fit on the small disk, but links to it do.
    let original = path_from_env(SAVED);
    let saved = path_from_env(EMPTY).join("work");
    let files = file_names(&original);
    fs::create_dir(&saved).unwrap();
    for name in &files {
        symlink(original.join(name), saved.join(name)).unwrap();
    }
    let store = Store::open(path_from_env(EMPTY)).unwrap();
    let sandbox = resume(&store, "work");
    write(&sandbox, "more");
    for name in ["work", "other"] {
        let error = sandbox.pause(&store, name).unwrap_err();
        let expected = format!(
            "cannot save the sandbox as {name:?} in {:?}: No space",
            path_from_env(EMPTY)
        );
        assert!(error.to_string().starts_with(&expected), "{error}");
        assert!(
            matches!(error, Error::Io { cause, .. } if cause.kind() == io::ErrorKind::StorageFull)
        );
    }
    assert_eq!(ask(&sandbox, "check"), "good more");
    assert_eq!(
        (file_names(&path_from_env(EMPTY)), file_names(&saved)),
        (vec!["work".into()], files)
    );
    assert_eq!(ask(&resume(&store, "work"), "check"), "good");
}

fn die_during(kind: &str) -> ! {
    let store = Store::open(path_from_env(SAVED).parent().unwrap()).unwrap();
    let sandbox = resume(&store, "work");
    write(&sandbox, "lost");
    // The kernel then kills this process at the first large file, with the small ones in place.
    subprocess::set_rlimit(Resource::Core, 0);
    subprocess::set_rlimit(Resource::Fsize, 1 << 20);
    let outcome = match kind {
        "pause" => sandbox.pause(&store, "work"),
        "save" => sandbox.save(&store, "work"),
        _ => sandbox.save(&store, "new"),
    };
    panic!("it survived: {outcome:?}");
}
