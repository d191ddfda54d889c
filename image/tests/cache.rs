//! The cache under damage, races and disuse.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, SystemTime};

use spacelet_image::cache::{Cache, Entry, Error, Key, Progress};
use tempfile::TempDir;

const HOURS_PER_DAY: u64 = 24;

struct Fixture {
    dir: TempDir,
    cache: Cache,
    key: Key,
}

impl Fixture {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let cache = Cache::new(dir.path());
        let key = Key::new("thing");
        Self { dir, cache, key }
    }

    /// Builds `key` if need be, calling `during_build` in the middle of the build.
    fn build_with(&self, key: &Key, during_build: impl FnOnce()) -> Entry {
        let build = |out: &Path| {
            fs::create_dir(out.join("sub")).unwrap();
            fs::write(out.join("sub/file"), "content").unwrap();
            during_build();
            Ok::<_, Error>(())
        };
        self.cache.get_or_build(key, &|_| {}, build).unwrap()
    }

    fn build(&self, key: &Key) -> Entry {
        self.build_with(key, || {})
    }

    fn list(&self, folder: &str) -> Vec<PathBuf> {
        let listing = fs::read_dir(self.dir.path().join(folder)).unwrap();
        listing.map(|child| child.unwrap().path()).collect()
    }

    /// Hides the locks that are now held from later builders, as if they ran on another kernel.
    fn hide_running_builds(&self) -> impl FnOnce() {
        for lock in self.list("locks") {
            fs::remove_file(lock).unwrap();
        }
        let staged = self.list("staging").remove(0);
        let hidden = self.dir.path().join("x");
        fs::rename(&staged, &hidden).unwrap();
        move || fs::rename(hidden, staged).unwrap()
    }
}

fn backdate(path: &Path, hours: u64) {
    let time = SystemTime::now() - Duration::from_secs(hours * 3600);
    File::open(path).unwrap().set_modified(time).unwrap();
}

#[test]
fn keys_depend_on_kind_inputs_order_and_boundaries() {
    let key = |kind, inputs: &[&str]| inputs.iter().fold(Key::new(kind), Key::with);
    let keys = [
        key("a", &[]),
        key("a", &[""]),
        key("a", &["xy"]),
        key("a", &["x", "y"]),
        key("a", &["y", "x"]),
        key("b", &["x", "y"]),
        key("../a", &[]),
        key("./.a", &[]),
    ];
    let fixture = Fixture::new();
    for key in &keys {
        assert_eq!(fixture.cache.find(key), None);
        let entry = fixture.build(key);
        assert_eq!(entry.path().ancestors().nth(2), Some(fixture.dir.path()));
    }
}

#[test]
fn a_lookup_creates_nothing() {
    let fixture = Fixture::new();
    let cache = Cache::new(fixture.dir.path().join("absent"));
    assert_eq!(cache.find(&fixture.key), None);
    assert!(fixture.list("").is_empty());
}

#[test]
fn an_entry_is_built_once() {
    let fixture = Fixture::new();
    let entry = fixture.build(&fixture.key);
    assert_eq!(fs::read(entry.path().join("sub/file")).unwrap(), b"content");
    assert_eq!(
        fixture.build_with(&fixture.key, || panic!("rebuilt")),
        entry
    );
    assert_eq!(fixture.cache.find(&fixture.key), Some(entry));
    assert!(fixture.list("staging").is_empty());
}

#[test]
fn a_key_keeps_its_folder_name() {
    let fixture = Fixture::new();
    let entry = fixture.build(&Key::new("thing").with("input"));
    let slot = entry.path().parent().unwrap();
    assert!(
        slot.ends_with("thing-49920890578fa3f2753cfd6c2864b88d"),
        "{slot:?}"
    );
}

#[test]
fn a_failed_build_leaves_nothing() {
    let fixture = Fixture::new();
    let result = fixture.cache.get_or_build(&fixture.key, &|_| {}, |out| {
        fs::write(out.join("half"), "x").unwrap();
        Err(Box::<dyn std::error::Error>::from("gave up"))
    });
    assert_eq!(result.unwrap_err().to_string(), "gave up");
    assert_eq!(fixture.cache.find(&fixture.key), None);
    assert!(fixture.list("staging").is_empty());
}

#[test]
fn no_flipped_bit_or_cut_in_a_manifest_goes_unnoticed() {
    let fixture = Fixture::new();
    let entry = fixture.build(&fixture.key);
    let path = entry.path().join(".manifest");
    let whole = fs::read(&path).unwrap();
    for bit in 0..whole.len() * 8 {
        let mut flipped = whole.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        for bytes in [&flipped, &whole[..bit / 8]] {
            fs::write(&path, bytes).unwrap();
            assert_eq!(fixture.cache.find(&fixture.key), None, "bit {bit}");
        }
    }
}

#[test]
fn a_damaged_entry_is_replaced() {
    let damages: [fn(&Path) -> std::io::Result<()>; 9] = [
        |entry| {
            let mut bytes = fs::read(entry.join("sub/file"))?;
            bytes[2] ^= 1;
            fs::write(entry.join("sub/file"), bytes)
        },
        |entry| fs::write(entry.join("sub/file"), "short"),
        |entry| fs::write(entry.join("sub/file"), "rather longer"),
        |entry| fs::remove_file(entry.join("sub/file")),
        |entry| fs::remove_file(entry.join(".manifest")),
        |entry| fs::write(entry.join(".manifest"), b"SPLTCACH\x01\0\0\0\xff\xff"),
        |entry| {
            let mut manifest = fs::read(entry.join(".manifest"))?;
            manifest[8] += 1;
            fs::write(entry.join(".manifest"), manifest)
        },
        |entry| fs::remove_dir_all(entry).and_then(|()| fs::write(entry, "")),
        |entry| {
            let slot = entry.parent().unwrap();
            fs::remove_dir_all(slot).and_then(|()| fs::write(slot, ""))
        },
    ];
    let fixture = Fixture::new();
    for (index, damage) in damages.iter().enumerate() {
        let old = fixture.build(&fixture.key);
        damage(old.path()).unwrap();
        assert_eq!(fixture.cache.find(&fixture.key), None, "damage {index}");
        let new = fixture.build(&fixture.key);
        assert_ne!(new.id(), old.id());
        assert_eq!(fixture.cache.find(&fixture.key), Some(new));
        assert!(!old.path().exists());
    }
}

#[test]
fn discarding_keeps_a_later_build() {
    let fixture = Fixture::new();
    let old = fixture.build(&fixture.key);
    fixture.cache.discard(&old).unwrap();
    assert_eq!(fixture.cache.find(&fixture.key), None);
    let new = fixture.build(&fixture.key);
    fixture.cache.discard(&old).unwrap();
    assert_eq!(fixture.cache.find(&fixture.key), Some(new));
}

#[test]
fn a_second_builder_waits_and_shares_the_result() {
    let fixture = Fixture::new();
    let (events, received) = mpsc::channel();
    let second_builder = || {
        let report = |event| events.send(event).unwrap();
        let build = |_: &Path| -> Result<(), Error> { panic!("built twice") };
        fixture.cache.get_or_build(&fixture.key, &report, build)
    };
    thread::scope(|scope| {
        let mut second = None;
        let first = fixture.build_with(&fixture.key, || {
            second = Some(scope.spawn(second_builder));
            assert_eq!(received.recv().unwrap(), Progress::Waiting);
        });
        assert_eq!(second.unwrap().join().unwrap().unwrap(), first);
    });
}

#[test]
fn without_a_shared_lock_the_loser_takes_the_winners_build() {
    let fixture = Fixture::new();
    let mut winner = None;
    let loser = fixture.build_with(&fixture.key, || {
        let unhide = fixture.hide_running_builds();
        winner = Some(fixture.build(&fixture.key));
        unhide();
    });
    assert_eq!(Some(loser), winner);
    assert_eq!(fixture.cache.find(&fixture.key), winner);
    assert!(fixture.list("staging").is_empty());
}

#[test]
fn a_running_build_is_not_swept_however_old() {
    let fixture = Fixture::new();
    let entry = fixture.build_with(&fixture.key, || {
        backdate(&fixture.list("staging")[0], HOURS_PER_DAY);
        fixture.build(&Key::new("other"));
    });
    assert!(entry.path().join("sub/file").exists());
}

#[test]
fn staging_from_another_kernel_is_swept_only_when_old() {
    let fixture = Fixture::new();
    let [young, old] = ["young", "old"].map(|id| {
        let path = fixture.dir.path().join(format!("staging/key.boot.{id}"));
        fs::create_dir_all(&path).unwrap();
        path
    });
    backdate(&young, 1);
    backdate(&old, 7);
    fixture.build(&fixture.key);
    assert_eq!(fixture.list("staging"), [young]);
}

#[test]
fn a_build_prunes_only_long_unused_entries_of_its_kind() {
    let fixture = Fixture::new();
    let aged = |key: Key, days: u64| {
        let manifest = fixture.build(&key).path().join(".manifest");
        move || {
            backdate(&manifest, days * HOURS_PER_DAY);
            key
        }
    };
    let [stale, recent, used_again, other_kind] = [
        aged(Key::new("thing").with("stale"), 15),
        aged(Key::new("thing").with("recent"), 13),
        aged(Key::new("thing").with("used again"), 15),
        aged(Key::new("thing-else"), 15),
    ]
    .map(|age| age());
    fixture.build(&used_again);

    fixture.build(&fixture.key);

    assert_eq!(fixture.cache.find(&stale), None);
    for kept in [recent, used_again, other_kind] {
        assert!(fixture.cache.find(&kept).is_some(), "{kept:?}");
    }
}

#[test]
fn a_manifest_is_as_readable_as_the_files_that_it_lists() {
    let fixture = Fixture::new();
    let entry = fixture.build(&fixture.key);
    let permissions = |name| entry.path().join(name).metadata().unwrap().permissions();
    assert_eq!(permissions(".manifest"), permissions("sub/file"));
}
