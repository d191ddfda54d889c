//! No harm to a stored file ever reaches a guest.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use spacelet_vmm::{Error, Store};

use super::{file_names, resume};
use crate::support::*;

/// Calls `check` with a bit flipped, and then with the last byte cut off. It leaves the file whole.
fn harm(path: &Path, check: impl Fn()) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let last = file.metadata().unwrap().len() - 1;
    let [middle, end] = [last / 2, last].map(|offset| {
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset).unwrap();
        byte
    });
    let stamp = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[middle[0] ^ 1], last / 2).unwrap();
    check();
    file.write_all_at(&middle, last / 2).unwrap();
    file.set_len(last).unwrap();
    check();
    file.write_all_at(&end, last).unwrap();
    // Only to spare the later checks a reading.
    file.set_modified(stamp).unwrap();
}

#[test]
fn each_damaged_file_of_a_saved_sandbox_is_named_and_a_new_save_mends_it() {
    let sandbox = sandbox();
    stdout(&sandbox, bash("echo kept >file"));
    let (linked, first) = super::store();
    sandbox.save(&first, "work").unwrap();
    // Copies, since the store's links lead to the cache that other tests are using.
    let folder = tempfile::tempdir().unwrap();
    let saved = folder.path().join("work");
    fs::create_dir(&saved).unwrap();
    let names = file_names(&linked.path().join("work"));
    let is_large = |name: &str| {
        ["root-", "base-", "blank-"]
            .iter()
            .any(|it| name.starts_with(it))
    };
    let is_spared = |name: &str| !cfg!(feature = "slow") && is_large(name);
    for name in &names {
        let (from, to) = (linked.path().join("work").join(name), saved.join(name));
        match is_spared(name) {
            true => std::os::unix::fs::symlink(from, to).unwrap(),
            false => copy_sparsely(&from, &to),
        }
    }

    let store = Store::open(&folder).unwrap();
    for name in names.iter().filter(|name| !is_spared(name)) {
        harm(&saved.join(name), || {
            let error = store.resume("work").unwrap_err();
            assert!(matches!(error, Error::Saved { .. }), "{error}");
            assert!(
                error
                    .to_string()
                    .contains(&format!("its {name} file is truncated or altered")),
                "{error}"
            );
        });
    }
    let disk = names.iter().find(|it| it.starts_with("disk-")).unwrap();
    fs::write(saved.join(disk), "spoilt").unwrap();
    assert!(matches!(store.recover("work"), Err(Error::Saved { .. })));
    sandbox.save(&store, "work").unwrap();
    assert_eq!(
        stdout(&resume(&store, "work"), bash("echo $(<file)")),
        "kept\n"
    );
}

fn copy_sparsely(from: &Path, to: &Path) {
    let mut copy = std::process::Command::new("cp");
    assert!(
        copy.arg("--sparse=always")
            .args([from, to])
            .status()
            .unwrap()
            .success()
    );
}
