//! The API from async code and from any runtime, and ending a sandbox that is busy.

use std::sync::mpsc;
use std::time::Duration;
use std::{fs, io, thread};

use spacelet_vmm::{Command, Status, Template};
use tokio::runtime::{Builder, Runtime};

use crate::processes::wait_until;
use crate::running::FnWriter;
use crate::subprocess::{assert_passes, is_subprocess, this_test};
use crate::support::{
    TIMEOUT, assert_killed, bash, block_on, python, sandbox, stdout, template, text,
};

const LISTEN_FOR_EVER: &str = "import socket
server = socket.create_server(('', 8000))
while True: server.accept()";
/// With no policy the proxy refuses this, and resolves and dials nothing.
const USE_THE_PROXY: &str = "curl -so /dev/null -w '%{http_code}' http://denied.test/";

fn single_threaded_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// The ids of this process's threads, and how many of them belong to the library's runtime.
fn threads() -> (Vec<String>, usize) {
    let mut ids = Vec::new();
    let mut in_runtime = 0;
    for task in fs::read_dir("/proc/self/task").unwrap().flatten() {
        let name = fs::read_to_string(task.path().join("comm")).unwrap_or_default();
        in_runtime += usize::from(name == "spacelet-io\n");
        ids.push(task.file_name().into_string().unwrap());
    }
    (ids, in_runtime)
}

#[test]
fn a_run_leaves_the_executor_free_and_ends_when_its_sandbox_is_dropped() {
    block_on(async {
        let sandbox = sandbox().into_async();
        let endless = tokio::spawn(sandbox.run(&python(LISTEN_FOR_EVER)));
        while sandbox.connect(8000).await.is_err() {}
        sandbox.signal(9).await.unwrap();
        let status = endless.await.unwrap().unwrap().outcome.status;
        assert_eq!(status, Status::Signaled(9));
        let output = sandbox.run(&bash("echo $((6 * 7))")).await.unwrap();
        assert_eq!(text(&output.stdout), "42\n");

        let endless = tokio::spawn(sandbox.run(&bash("sleep 1000")));
        let never_polled = sandbox.run(&bash("true"));
        sandbox.timings().await.unwrap();
        drop(sandbox);
        assert_killed(endless.await.unwrap());
        assert_killed(never_polled.await);
    });
}

#[test]
fn a_handle_kills_from_another_thread_and_may_outlive_the_sandbox() {
    let sandbox = sandbox();
    let handle = sandbox.kill_handle();
    thread::scope(|scope| {
        let endless = scope.spawn(|| sandbox.run(&python(LISTEN_FOR_EVER)));
        wait_until("it listens", || sandbox.connect(8000).is_ok());
        handle.kill();
        assert_killed(endless.join().unwrap());
    });
    drop(sandbox);
    handle.kill();
}

#[test]
fn blocking_calls_work_on_the_only_thread_of_a_runtime() {
    single_threaded_runtime().block_on(async {
        let sandbox = sandbox();
        assert_eq!(stdout(&sandbox, bash(USE_THE_PROXY)), "403");
        let output = sandbox.execute(&Command::shell(USE_THE_PROXY)).unwrap();
        assert_eq!(text(&output.stdout), "403");
        let endless = bash("sleep 1000").timeout(Duration::from_secs(1));
        assert_eq!(
            sandbox.run(&endless).unwrap().outcome.status,
            Status::TimedOut
        );
    });
}

#[test]
fn async_calls_need_none_of_the_callers_blocking_threads() {
    let runtime = Builder::new_current_thread()
        .max_blocking_threads(1)
        .build()
        .unwrap();
    let (release, released) = mpsc::channel::<()>();
    let occupant = runtime.spawn_blocking(move || released.recv_timeout(TIMEOUT));
    let sandbox = sandbox().into_async();
    runtime.block_on(sandbox.mark_files()).unwrap();
    release.send(()).unwrap();
    assert_eq!(runtime.block_on(occupant).unwrap(), Ok(()));
}

#[test]
fn futures_run_outside_any_tokio_runtime() {
    pollster::block_on(async {
        let sandbox = sandbox().into_async();
        sandbox.files().write("file", "text").await.unwrap();
        sandbox.mark_files().await.unwrap();
        let output = sandbox.run(&bash("cat file")).await.unwrap();
        assert_eq!(text(&output.stdout), "text");
    });
}

#[test]
fn a_sandbox_with_its_streams_and_its_run_outlives_a_callers_runtime() {
    let sandbox = sandbox().into_async();
    let first = single_threaded_runtime();
    let (process, events) = first.block_on(async {
        let program = bash("touch started; until [ -e stop ]; do sleep 0.1; done; touch ended");
        tokio::spawn(sandbox.run(&program));
        while sandbox.files().stat("started").await.is_err() {}
        let cat = Command::new("cat").open_input();
        sandbox.spawn(&cat).await.unwrap()
    });
    drop(first);

    single_threaded_runtime().block_on(async {
        process.write(b"echoed").await.unwrap();
        process.close_input().await.unwrap();
        assert_eq!(text(&events.output().await.unwrap().stdout), "echoed");
        sandbox.files().write("stop", "").await.unwrap();
        let program = bash(&format!("ls ended; {USE_THE_PROXY}"));
        let output = sandbox.run(&program).await.unwrap();
        assert_eq!(text(&output.stdout), "ended\n403");
    });
}

#[test]
fn templates_share_threads_that_end_with_the_last_and_a_run_starts_none() {
    if !is_subprocess() {
        template();
        return assert_passes(this_test());
    }
    let first = Template::open("base").unwrap();
    let second = Template::open("base").unwrap();
    let sandbox = second.start().unwrap();
    assert_eq!(stdout(&sandbox, bash("echo 1")), "1\n");
    let (before, in_runtime) = threads();
    assert!((1..=thread::available_parallelism().unwrap().get()).contains(&in_runtime));

    let assert_no_new_thread = || assert!(threads().0.iter().all(|id| before.contains(id)));
    let mut sink = FnWriter(|_: &[u8]| {
        assert_no_new_thread();
        Ok(())
    });
    sandbox
        .stream(&bash("echo 2"), None, &mut sink, &mut io::sink())
        .unwrap();
    let sandbox = sandbox.into_async();
    block_on(sandbox.run(&bash("true"))).unwrap();
    assert_no_new_thread();

    drop((first, second, sandbox));
    wait_until("the runtime's threads have ended", || threads().1 == 0);
    let reopened = Template::open("base").unwrap();
    assert_eq!(
        stdout(&reopened.start().unwrap(), bash(USE_THE_PROXY)),
        "403"
    );
}

#[test]
fn owners_and_extended_attributes_are_set_from_async_code() {
    block_on(async {
        let sandbox = sandbox().into_async();
        let root = sandbox.files().user("root");
        assert!(root.make_folder_for("/srv/a/b", "user").await.unwrap());
        assert!(!root.make_folder_for("/srv/a/b", "user").await.unwrap());
        assert_eq!(root.stat("/srv/a").await.unwrap().owner, "user");

        let path = "/srv/a/file";
        assert_eq!(root.write(path, "").await.unwrap().owner, "root");
        root.set_owner(path, "").await.unwrap();
        assert_eq!(root.stat(path).await.unwrap().owner, "user");
        let xattrs = [("user.app.colour", "red"), ("user.other", "")];
        root.set_xattrs(path, xattrs).await.unwrap();
        let found = root.xattrs(path, "user.app.").await.unwrap();
        assert_eq!(found, [("user.app.colour".into(), b"red".to_vec())]);
    });
}
