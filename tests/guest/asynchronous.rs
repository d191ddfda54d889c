//! The API from async code, and ending a sandbox that is busy.

use std::thread;

use spacelet_vmm::Status;

use crate::processes::wait_until;
use crate::support::{assert_killed, bash, block_on, python, sandbox, text};

const LISTEN_FOR_EVER: &str = "import socket
server = socket.create_server(('', 8000))
while True: server.accept()";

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
