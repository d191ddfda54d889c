//! A well-behaved sandbox beside guests that use up all they can.

use std::io::{self, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use rustix::process::getpid;
use spacelet_vmm::proxy::Policy;

use crate::limits::small_template;
use crate::processes::{status_field, wait_until};
use crate::subprocess::{self, limit_descriptors};
use crate::support::*;

const SLOW: bool = cfg!(feature = "slow");
const ROUNDS: usize = if SLOW { 5 } else { 2 };
const TASKS: u32 = if SLOW { 100 } else { 30 };
/// Few enough for one guest to use them all up, if nothing limited it.
const DESCRIPTORS: u64 = if SLOW { 1024 } else { 256 };
const MAX_GROWTH_KIB: u64 = 48 << 10;

/// Each script exhausts a resource and prints a line. At the end of its input it prints another,
/// and loops for ever. Exhausting resources beside the loops would be too slow on the emulated
/// host.
const ABUSES: [&str; 5] = [
    "ulimit -n 4096; connect() { exec {fd}<>/dev/tcp/$ADDRESS/$PORT; }
     for ((n = 0; n < STREAMS; n++)); do connect; done 2>/dev/null
     echo; read; echo; while :; do connect; exec {fd}>&-; done 2>/dev/null",
    "exec 2>/dev/null; dd if=/dev/zero of=big bs=1M conv=fsync; tail /dev/zero
     echo; read; echo; while :; do tail /dev/zero; done",
    "sudo sh -c \"echo $TASKS >/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/pids.max\"
     exec 9<> <(:); bomb() { bomb | bomb & }
     echo; read; bomb & echo; while :; do read -u 9; done",
    "echo; read; exec yes",
    // The console's interrupts may keep this guest from ever printing again.
    "echo; echo; read; sudo sh -c 'exec yes >/dev/ttyS0' & while :; do :; done",
];

struct Counter<'a>(&'a AtomicU64);

impl Write for Counter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn own_memory_kib() -> u64 {
    let value = status_field(getpid(), "RssAnon").unwrap();
    value.strip_suffix(" kB").unwrap().parse().unwrap()
}

#[test]
fn a_neighbour_gets_right_results_and_the_supervisor_stays_small() {
    if !subprocess::is_subprocess() {
        small_template();
        return subprocess::assert_passes(subprocess::this_test());
    }
    let template = small_template();
    // The flood's connections wait in the queue of a server that accepts none.
    let [flooded, served] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let ports = [&flooded, &served].map(|listener| listener.local_addr().unwrap().port());
    let mut policy = Policy::default();
    policy.resolve("server.test", "127.0.0.1").unwrap();
    for port in ports {
        for host in ["server.test", "127.0.0.1"] {
            policy.allow(&format!("{host}:{port}")).unwrap();
        }
    }
    let start = || template.sandbox().policy(policy.clone()).start().unwrap();
    thread::spawn(move || {
        served
            .incoming()
            .try_for_each(|stream| stream?.write_all(b"42\n"))
    });
    let fetch = format!(
        "read answer </dev/tcp/server.test/{}; echo $answer >f; echo $(<f)",
        ports[1]
    );
    assert_eq!(stdout(&start(), bash(&fetch)), "42\n");

    let before = own_memory_kib();
    limit_descriptors(DESCRIPTORS);
    let abusers = ABUSES.map(|code| (start(), code, AtomicU64::new(0)));
    let program = |code| {
        bash(code)
            .timeout(10 * TIMEOUT)
            .output_limit(u64::MAX)
            .env("ADDRESS", "server.test")
            .env("TASKS", TASKS.to_string())
            .env("PORT", ports[0].to_string())
            .env("STREAMS", (DESCRIPTORS * 2 / 3).to_string())
    };
    let (input, go) = io::pipe().unwrap();
    let input = input.as_fd();
    thread::scope(|scope| {
        let neighbour = scope.spawn(|| {
            for (sandbox, code, printed) in &abusers {
                let program = program(*code);
                scope.spawn(move || {
                    assert_killed(sandbox.stream(
                        &program,
                        Some(input),
                        &mut Counter(printed),
                        &mut Counter(printed),
                    ));
                });
                wait_until(code, || printed.load(Ordering::Relaxed) > 0);
            }
            drop(go);
            for (_, code, printed) in &abusers {
                wait_until(code, || printed.load(Ordering::Relaxed) > 1);
            }
            for _ in 0..ROUNDS {
                assert_eq!(stdout(&start(), bash(&fetch)), "42\n");
                let growth = own_memory_kib().saturating_sub(before);
                assert!(growth < MAX_GROWTH_KIB, "it grew by {growth} KiB");
            }
        });
        let outcome = neighbour.join();
        for (sandbox, ..) in &abusers {
            sandbox.kill();
        }
        outcome.unwrap();
    });
}
