//! Copies that go to disk.

use std::fs;
use std::path::Path;

use spacelet_vmm::{Error, SnapshotProblem, StopReason};

use super::{ask, file_names, note_server, resume, store, write};
use crate::support::*;

const CYCLES: usize = if cfg!(feature = "slow") { 30 } else { 2 };

#[test]
fn pauses_lose_nothing_and_take_bounded_space() {
    let (folder, store) = store();
    let mut sandbox = note_server();
    let id = sandbox.id().to_owned();
    let mut sizes = Vec::new();
    let words = Vec::from_iter((0..CYCLES).map(|number| number.to_string()));
    for word in &words {
        write(&sandbox, word);
        sandbox.pause(&store, "work").unwrap();
        let refused = sandbox.run(&bash("true"));
        assert!(
            matches!(refused, Err(Error::Stopped { reason, .. }) if reason == StopReason::Paused)
        );
        sizes.push(store.inspect("work").unwrap().changed_bytes >> 20);
        // The most layers of memory and of disk, the template's four files, the state, the
        // manifest.
        assert!(file_names(&folder.path().join("work")).len() <= 26 + 25 + 6);
        sandbox = resume(&store, "work");
    }
    assert_eq!(ask(&sandbox, "check"), words.join(" "));
    assert_eq!(
        (sandbox.id(), &store.inspect("work").unwrap().sandbox_id),
        (&*id, &id)
    );
    // Each cycle adds about 1 MiB that stays live, and as much again may be overwritten data.
    assert!(
        sizes
            .iter()
            .all(|size| *size <= 2 * (sizes[0] + CYCLES as u64) + 16),
        "{sizes:?}"
    );
}

#[test]
fn snapshots_stand_alone_and_a_foreign_one_gives_its_files() {
    let (folder, store) = store();
    let sandbox = note_server();
    write(&sandbox, "one");
    sandbox.save(&store, "first").unwrap();
    write(&sandbox, "two");
    // This is only in the guest's page cache until the save.
    sandbox.write_file("last-words", &b"kept"[..]).unwrap();
    sandbox.save(&store, "second").unwrap();
    assert!(matches!(
        sandbox.pause(&store, "../out"),
        Err(Error::Invalid { .. })
    ));
    assert_eq!(ask(&sandbox, "check"), "one two");
    assert_eq!(store.names().unwrap(), ["first", "second"]);

    let first = store.template("first").unwrap();
    store.remove("first").unwrap();
    assert_eq!(file_names(folder.path()), ["second"]);
    let copy = first.start().unwrap();
    assert_ne!(copy.id(), sandbox.id());
    assert_eq!(ask(&copy, "check"), "one");
    assert_eq!(ask(&resume(&store, "second"), "check"), "one two");
    drop((sandbox, copy));

    let second = folder.path().join("second");
    let state = file_names(&second)
        .into_iter()
        .find(|name| name.starts_with("state-"));
    change_vendor(&second.join(state.unwrap()));
    let error = store.resume("second").unwrap_err();
    assert!(matches!(
        error,
        Error::Saved {
            problem: SnapshotProblem::Cpu(_),
            ..
        }
    ));
    assert_eq!(
        error.to_string(),
        "the saved sandbox \"second\" comes from another kind of CPU: \
         this one lacks the same vendor; its files can still be recovered"
    );
    let recovered = store.recover("second").unwrap().start().unwrap();
    let report = || bash("cat last-words; wc -c <note-2");
    assert_eq!(stdout(&recovered, report()), "kept262144\n");
    recovered.pause(&store, "second").unwrap();
    assert_eq!(stdout(&resume(&store, "second"), report()), "kept262144\n");
}

/// Makes a state file as a CPU of another maker would have, and its manifest to match.
fn change_vendor(state: &Path) {
    let stored_checksum = || {
        let bytes = fs::read(state).unwrap();
        let pages = bytes.chunks(4096).zip((0u64..).step_by(4096));
        let pages = pages.filter(|(page, _)| page.iter().any(|&byte| byte != 0));
        let mut summed = (bytes.len() as u64).to_le_bytes().to_vec();
        summed.extend(pages.flat_map(|(page, offset)| [&offset.to_le_bytes(), page].concat()));
        postcard::to_stdvec(&crc32fast::hash(&summed)).unwrap()
    };
    let old = stored_checksum();
    replace_in(state, &[b"Auth", b"Genu"], b"Else");
    replace_in(
        &state.with_file_name("manifest"),
        &[&old],
        &stored_checksum(),
    );
}

/// Replaces the first of `candidates` that `file` holds, and updates the checksum in its header.
fn replace_in(file: &Path, candidates: &[&[u8]], new: &[u8]) {
    const BODY: usize = 16;
    let mut bytes = fs::read(file).unwrap();
    let find = |old: &&[u8]| {
        let start = bytes.windows(old.len()).position(|window| window == *old)?;
        Some(start..start + old.len())
    };
    let place = candidates.iter().find_map(find).unwrap();
    bytes.splice(place, new.iter().copied());
    let checksum = crc32fast::hash(&bytes[BODY..]);
    bytes[BODY - 4..BODY].copy_from_slice(&checksum.to_le_bytes());
    fs::write(file, bytes).unwrap();
}
