//! Container engines work with their defaults, and their containers stay part of the sandbox.

use spacelet_vmm::{Command, Sandbox};

use super::engines;
use crate::network::internet::{Internet, SITE};
use crate::network::web::Web;
use crate::processes::wait_until;
use crate::support::*;

/// Imports a local image, and fetches an allowed and a denied page in a container. Another
/// container is left running, until the run ends.
const USE_ENGINE: &str = r#"set -e
    $ENGINE import /opt/container.tar local.test/busybox &>log || cat log
    $ENGINE run --detach --publish 8080:80 local.test/busybox \
        sh -c 'echo published >index.html; exec httpd -f' >/dev/null
    $ENGINE run --rm --memory 64m local.test/busybox sh -c '
        grep " / " /proc/mounts | cut -d " " -f 3
        cat /sys/fs/cgroup/memory.max
        wget -qO- http://site.test/container
        wget -qO- http://other.test 2>&1 | grep -o 403' 2>log || cat log
    curl -sS http://127.0.0.1:8080"#;
const COUNT_SERVERS: &str = "grep -lx httpd /proc/[0-9]*/comm 2>/dev/null | wc -l";

fn check_engine(start: &str, engine: &str) {
    let internet = Internet::new();
    let web = Web::hello(&internet, SITE);
    let sandbox = internet.sandbox_of(engines(), web.allowed());
    let program = bash(&format!("{start}\n{USE_ENGINE}")).env("ENGINE", engine);
    assert_eq!(
        stdout(&sandbox, program.timeout(2 * TIMEOUT)),
        "overlay\n67108864\nhello\n403\npublished\n"
    );
    assert_eq!(web.requests(), ["GET /container HTTP/1.1"]);
    assert_eq!(stdout(&sandbox, bash(COUNT_SERVERS)), "0\n");
}

#[test]
fn podman_runs_a_local_image_whose_traffic_meets_the_proxy() {
    check_engine("", "sudo podman");
}

#[test]
fn docker_runs_a_local_image_whose_traffic_meets_the_proxy() {
    // dockerd would give its own containerd only 15 s, which is too little on a software CPU.
    let start = "trap '(($? == 0)) || tail daemons.log >&2' EXIT
        start() {
            sudo $1 &>>daemons.log &
            until sudo test -S $2; do sleep 1; [[ -e /proc/$! ]] || exit; done
        }
        start containerd /run/containerd/containerd.sock
        start dockerd /run/docker.sock";
    check_engine(start, "sudo docker");
}

/// Moves to a new cgroup at the root, as a container does. It counts until it finds itself in a
/// copy, so the counts would differ if it ran there before the copy had its id.
const CONTAINER: &str = "mkdir -p /sys/fs/cgroup/engine/container
    echo 0 >/sys/fs/cgroup/engine/container/cgroup.procs
    cat /proc/self/cgroup /sys/fs/cgroup/{memory,pids}.max >/tmp/partial
    mv /tmp/partial /tmp/limits
    until [[ -e /run/spacelet/id ]]; do ((++count)); done
    echo $count >/tmp/partial
    mv /tmp/partial /tmp/count
    exec sleep infinity";

fn read_when_written(sandbox: &Sandbox, path: &str) -> String {
    wait_until("it is written", || sandbox.files().read(path).is_ok());
    text(&sandbox.files().read(path).unwrap()).into()
}

#[test]
fn a_cgroup_made_at_the_root_is_limited_frozen_for_a_fork_and_killed_with_its_maker() {
    let parent = sandbox();
    let runtime = Command::shell(r#"bash -c "$CONTAINER" & wait"#);
    let runtime = runtime.env("CONTAINER", CONTAINER).user("root");
    let (runtime, _) = parent.spawn(&runtime).unwrap();
    let limits = read_when_written(&parent, "/tmp/limits");
    let limits = Vec::from_iter(limits.lines());
    assert_eq!(limits[0], "0::/engine/container");
    assert!(limits[1].parse::<u64>().unwrap() < 512 << 20);
    assert!(limits[2].parse::<u64>().unwrap() <= 16_384);

    let copies = parent.fork(2).unwrap();
    let [one, other] = [0, 1].map(|index| read_when_written(&copies[index], "/tmp/count"));
    assert_eq!(one, other);
    drop(copies);

    let state = || stdout(&parent, bash("xargs </sys/fs/cgroup/engine/cgroup.events"));
    // The end of another run leaves it alone.
    stdout(&parent, bash("sleep infinity &"));
    assert_eq!(state(), "populated 1 frozen 0\n");
    runtime.kill().unwrap();
    assert_eq!(state(), "populated 0 frozen 0\n");
}
