//! Mounts in forks and in saved sandboxes.

use super::*;
use crate::processes::wait_until;
use crate::saving::store;

#[test]
fn open_files_and_the_working_folder_survive_a_fork_and_a_pause() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    fs::create_dir(path("sub")).unwrap();
    fs::write(path("sub/note"), "old").unwrap();
    let parent = sandbox_with(writable(&folder));
    // It appends a line to files that it holds open, for each line of its input.
    let code = "import fcntl, os, sys
os.chdir('/work/sub')
log = os.open('log', os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o444)
locked = os.open('locked', os.O_WRONLY | os.O_CREAT)
fcntl.flock(locked, fcntl.LOCK_EX)
for word in sys.stdin:
    try:
        os.fsync(locked)
        lock = 'held'
    except OSError:
        lock = 'lost'
    state = [word.strip(), open('note').read(), os.path.exists('new'), lock]
    os.write(log, f'{state}\\n'.encode())";
    let command = Command::new("python3").args(["-c", code]).open_input();
    let id = parent.spawn(&command).unwrap().0.id();
    let ask = |sandbox: &Sandbox, word: &str| {
        let process = sandbox.process(id).unwrap();
        process.write(format!("{word}\n").as_bytes()).unwrap();
        let log = || fs::read_to_string(path("sub/log")).unwrap_or_default();
        wait_until("it has answered", || log().contains(word));
        log().lines().last().unwrap().to_owned()
    };
    assert_eq!(ask(&parent, "first"), "['first', 'old', False, 'held']");

    let child = parent.fork(1).unwrap().remove(0);
    // Only one of the two can have the lock.
    assert_eq!(ask(&child, "child"), "['child', 'old', False, 'lost']");
    assert_eq!(ask(&parent, "parent"), "['parent', 'old', False, 'held']");
    drop(child);

    let (_store_folder, store) = store();
    parent.pause(&store, "paused").unwrap();
    fs::write(path("sub/note"), "new").unwrap();
    fs::write(path("sub/new"), "").unwrap();
    let resume = || store.resume("paused").unwrap();
    let resumed = resume().mount(writable(&folder)).start().unwrap();
    assert_eq!(ask(&resumed, "resumed"), "['resumed', 'new', True, 'held']");

    // The save itself gives no access to the folder, and nothing is written in its place.
    let without = resume().start().unwrap();
    let output = without
        .run(&bash("cat /work/sub/note; touch /work/x"))
        .unwrap();
    assert_eq!(
        text(&output.stderr).matches("not connected").count(),
        2,
        "{output:?}"
    );

    let read_only = resume().mount(Mount::new(&folder, "/work").unwrap());
    let output = read_only
        .start()
        .unwrap()
        .run(&bash("cat /work/sub/note; touch /work/x"));
    let output = output.unwrap();
    assert_eq!(text(&output.stdout), "new");
    assert!(text(&output.stderr).contains("Read-only"), "{output:?}");
}

#[test]
fn a_pause_among_writes_repeats_none_and_loses_none() {
    let folder = TempDir::new().unwrap();
    let log = folder.path().join("log");
    let mut sandbox = sandbox_with(writable(&folder));
    let writer = "exec 3>>/work/log; for ((n = 0; ; n++)); do echo $n >&3; done";
    sandbox.spawn(&Command::shell(writer)).unwrap();
    let (_store_folder, store) = store();
    let length = || fs::metadata(&log).map_or(0, |metadata| metadata.len());
    for _ in 0..2 {
        let before = length();
        wait_until("it writes", || length() > before + 20);
        sandbox.pause(&store, "paused").unwrap();
        let builder = store.resume("paused").unwrap();
        sandbox = builder.mount(writable(&folder)).start().unwrap();
    }
    let before = length();
    wait_until("it writes", || length() > before + 20);
    sandbox.discard();
    for (index, line) in read(&log).lines().enumerate() {
        assert_eq!(line, index.to_string());
    }
}

#[test]
fn writes_through_mmap_arrive_by_the_exit_or_the_pause_and_are_not_repeated() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("file");
    fs::write(&path, vec![b'.'; 8 << 20]).unwrap();
    let is_all = |byte| fs::read(&path).unwrap() == vec![byte; 8 << 20];
    // The descriptor is closed before the pages change, so no flush follows them.
    let code = "import mmap, os, sys, time
file = os.open('/work/file', os.O_RDWR)
memory = mmap.mmap(file, 0, trackfd=False)
os.close(file)
memory[:] = sys.argv[1].encode() * len(memory)
print(flush=True)
if sys.argv[2:]: time.sleep(1000)";
    let sandbox = sandbox_with(writable(&folder));
    stdout(&sandbox, python(code).args(["a"]));
    sandbox.discard();
    assert!(is_all(b'a'));

    let sandbox = sandbox_with(writable(&folder));
    let staying = Command::new("python3").args(["-c", code, "b", "stay"]);
    sandbox.spawn(&staying).unwrap().1.next().unwrap().unwrap();
    let (_store_folder, store) = store();
    sandbox.pause(&store, "paused").unwrap();
    assert!(is_all(b'b'));
    fs::write(&path, vec![b'c'; 8 << 20]).unwrap();
    let builder = store.resume("paused").unwrap();
    sh(&builder.mount(writable(&folder)).start().unwrap(), "sync");
    assert!(is_all(b'c'));
}
