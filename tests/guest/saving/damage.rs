//! No damage to a stored file ever reaches a guest.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use spacelet_vmm::{Error, Store};

use super::{file_names, resume};
use crate::limits::{small, small_template};
use crate::support::*;

/// Calls `check` with a bit flipped, and then with the last byte cut off. It then restores the
/// file.
fn with_damage(path: &Path, check: impl Fn()) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let last = file.metadata().unwrap().len() - 1;
    let [middle, end] = [last / 2, last].map(|offset| {
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset).unwrap();
        byte
    });
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[middle[0] ^ 1], last / 2).unwrap();
    check();
    file.write_all_at(&middle, last / 2).unwrap();
    file.set_len(last).unwrap();
    check();
    file.write_all_at(&end, last).unwrap();
    // The recorded check of the file matches again with its old time, so later checks don't read
    // it.
    file.set_modified(modified).unwrap();
}

#[test]
fn each_damaged_file_of_a_saved_sandbox_is_named_and_a_new_save_repairs_it() {
    let sandbox = small();
    let (linked, mut store) = super::store();
    stdout(&sandbox, bash("echo kept >file"));
    sandbox.save(&store, "work").unwrap();
    let mut saved = linked.path().join("work");
    let copied = tempfile::tempdir().unwrap();
    let mut names = file_names(&saved);
    // The template's parts are links into the cache, which other tests are using.
    let snapshot = small_template().snapshot_folder().unwrap();
    let id = snapshot.file_name().unwrap().to_str().unwrap();
    let is_inherited = |name: &str| {
        ["root-", "blank-", id]
            .iter()
            .any(|marker| name.contains(marker))
    };
    if cfg!(feature = "slow") {
        let mut copy = Command::new("cp");
        assert!(
            copy.args(["-r", "--sparse=always"])
                .args([&saved, copied.path()])
                .status()
                .unwrap()
                .success()
        );
        saved = copied.path().join("work");
        store = Store::open(&copied).unwrap();
    } else {
        names.retain(|name| !is_inherited(name));
    }
    assert!(names.len() >= 4, "{names:?}");
    for name in &names {
        with_damage(&saved.join(name), || {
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
    let disk = names
        .iter()
        .find(|name| name.starts_with("disk-") && !is_inherited(name))
        .unwrap();
    fs::write(saved.join(disk), "spoilt").unwrap();
    assert!(matches!(store.recover("work"), Err(Error::Saved { .. })));
    sandbox.save(&store, "work").unwrap();
    assert_eq!(
        stdout(&resume(&store, "work"), bash("echo $(<file)")),
        "kept\n"
    );
}
