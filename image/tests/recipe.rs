//! The cache's build recipes, with small scripts.

use std::cell::RefCell;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process_group};
use spacelet_image::cache::{Cache, Error, Progress, Recipe, Tool};
use tempfile::TempDir;

fn recipe(script: &'static str) -> Recipe {
    Recipe {
        kind: "toy",
        title: "a toy",
        files: Vec::leak(vec![("build.sh", script), ("input", "hello")]),
        tools: const { &[Tool::program("bash", "bash")] },
    }
}

fn folder_with_special_characters() -> TempDir {
    TempDir::with_prefix("a b'$c ").unwrap()
}

fn failure(recipe: &Recipe) -> (Error, TempDir) {
    let dir = folder_with_special_characters();
    let cache = Cache::new(dir.path());
    let error = cache.build(recipe, &|_| {}).unwrap_err();
    assert_eq!(cache.find(&recipe.key()), None);
    assert_eq!(error.to_string().lines().count(), 1);
    (error, dir)
}

/// A zombie has ended too: whether it is reaped is up to this machine's init.
fn assert_ends(pid: &str) {
    for _ in 0..1200 {
        match fs::read_to_string(format!("/proc/{pid}/stat")) {
            Ok(stat) if !stat.contains(") Z ") => thread::sleep(Duration::from_millis(50)),
            _ => return,
        }
    }
    panic!("process {pid} is still running");
}

#[test]
fn a_script_builds_an_entry_and_reports_its_steps() {
    let recipe = recipe(
        r#"echo noise; echo "a/b testing" >&3; echo "1/2 copying it" >&3
        touch litter; cp input "$1/output""#,
    );
    let dir = folder_with_special_characters();
    let cache = Cache::new(dir.path());
    let events = RefCell::new(Vec::new());
    let record = |event| events.borrow_mut().push(event);

    let entry = cache.build(&recipe, &record).unwrap();
    assert_eq!(cache.build(&recipe, &record).unwrap(), entry);

    assert_eq!(fs::read(entry.path().join("output")).unwrap(), b"hello");
    let files_with_manifest = fs::read_dir(entry.path()).unwrap().count();
    assert_eq!(files_with_manifest, 2);
    let step = |name: &str, count| Progress::Step {
        name: name.into(),
        count,
    };
    let title = "a toy".into();
    let expected = [
        Progress::Started { title },
        step("a/b testing", None),
        step("copying it", Some((1, 2))),
        Progress::Finished,
    ];
    assert_eq!(events.into_inner(), expected);
}

#[test]
fn the_key_follows_the_files() {
    assert_eq!(recipe("true").key(), recipe("true").key());
    assert_ne!(recipe("true").key(), recipe("false").key());
}

#[test]
fn a_failure_names_its_cause_and_keeps_the_log() {
    let (error, _dir) = failure(&recipe("echo first; echo 'no luck' >&2; echo; exit 3"));
    let Error::Build { reason, log, .. } = error else {
        panic!("{error}")
    };
    assert_eq!(reason, "no luck");
    assert_eq!(fs::read_to_string(log).unwrap(), "first\nno luck\n\n");
}

#[test]
fn a_silent_failure_names_its_status() {
    let (error, _dir) = failure(&recipe("exit 3"));
    assert!(error.to_string().contains("exit status: 3"), "{error}");
}

#[test]
fn missing_tools_come_with_a_hint_to_install_them() {
    const TOOLS: &[Tool] = &[
        Tool::program("no-such-program", "two"),
        Tool::program("bash", "bash"),
        Tool::file("/no/such/file", "one"),
        Tool::file("/no/other/file", "two"),
    ];
    let (error, _dir) = failure(&Recipe {
        tools: TOOLS,
        ..recipe("true")
    });
    let text = error.to_string();
    assert!(
        text.starts_with("cannot build a toy: it needs one, two; "),
        "{text}"
    );
    assert!(text.ends_with(" one two"), "{text}");
}

#[test]
fn a_background_process_ends_with_its_script() {
    let dir = folder_with_special_characters();
    let recipe = recipe(r#"sleep 600 & echo -n $! >"$1/pid""#);
    let entry = Cache::new(dir.path()).build(&recipe, &|_| {}).unwrap();
    assert_ends(&fs::read_to_string(entry.path().join("pid")).unwrap());
}

/// Runs itself again as the builder to be killed.
#[test]
fn killing_the_builder_ends_its_scripts_and_harms_nothing() {
    const BUILDER_CACHE: &str = "SPACELET_TEST_BUILDER_CACHE";
    let recipe = recipe(
        r#"echo whole >"$1/output"
        [[ $SPACELET_TEST_BUILDER_CACHE ]] || exit 0
        trap 'touch "$SPACELET_TEST_BUILDER_CACHE/tidied"' EXIT
        (trap '' TERM; sleep 600 & echo "pids $$ $PPID $BASHPID $!" >&3; wait) &
        wait"#,
    );
    if let Some(dir) = env::var_os(BUILDER_CACHE) {
        let print = |event| {
            if let Progress::Step { name, .. } = event {
                eprintln!("{name}");
            }
        };
        panic!("not killed: {:?}", Cache::new(dir).build(&recipe, &print));
    }

    let dir = folder_with_special_characters();
    let mut builder = Command::new(env::current_exe().unwrap())
        .args(["--nocapture", "killing_the_builder"])
        .env(BUILDER_CACHE, dir.path())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(builder.stderr.take().unwrap()).lines();
    let report = lines.next().unwrap().unwrap();
    kill_process_group(Pid::from_child(&builder), Signal::KILL).unwrap();
    builder.wait().unwrap();

    let pids = report.strip_prefix("pids ").expect(&report);
    pids.split(' ').for_each(assert_ends);
    assert!(dir.path().join("tidied").exists());
    let cache = Cache::new(dir.path());
    let staged = || fs::read_dir(dir.path().join("staging")).unwrap().count();
    assert_eq!((cache.find(&recipe.key()), staged()), (None, 1));
    let entry = cache.build(&recipe, &|_| {}).unwrap();
    assert_eq!(fs::read(entry.path().join("output")).unwrap(), b"whole\n");
    assert_eq!(staged(), 0);
}
