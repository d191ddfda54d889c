//! How much of the host's memory a sandbox holds.

use std::thread::sleep;
use std::time::{Duration, Instant};

use spacelet_vmm::{Language, Sandbox};

use crate::support::*;

const MIB: u64 = 1 << 20;

fn wait_for_memory_below(sandbox: &Sandbox, limit: u64) {
    let start = Instant::now();
    while let Some(held) = Some(sandbox.usage().unwrap().memory).filter(|&held| held >= limit) {
        assert!(start.elapsed() < TIMEOUT, "it holds {} MiB", held / MIB);
        sleep(Duration::from_millis(100));
    }
}

#[test]
fn an_idle_sandbox_holds_at_most_10_mib() {
    let sandbox = template()
        .sandbox()
        .language(Language::Python)
        .start()
        .unwrap();
    stdout(&sandbox, python("print(1)"));
    let held = sandbox.usage().unwrap().memory;
    assert!(held <= 10 * MIB, "{held}");
}

#[test]
fn freed_memory_goes_back_to_the_host_and_memory_in_use_stays_intact() {
    let parent = sandbox();
    let context = parent.create_context(Language::Python).unwrap();
    let take = "held = b'x' * (128 << 20); kept = b'y' * (4 << 20)";
    let check = "print(kept.count(b'y') >> 20)";
    // A fork changes how the parent's new memory is mapped, so the second round differs.
    for _ in 0..2 {
        let before = parent.usage().unwrap().memory;
        context.run(take).unwrap();
        assert!(parent.usage().unwrap().memory > 128 * MIB);
        context.run("del held").unwrap();
        wait_for_memory_below(&parent, before + 32 * MIB);
        let [child] = <[_; 1]>::try_from(parent.fork(1).unwrap()).unwrap();
        for sandbox in [&parent, &child] {
            let output = sandbox.context(context.id()).unwrap().run(check).unwrap();
            assert_eq!(output.stdout, "4\n");
        }
    }
}

/// Such a program also takes the pages that the kernel evicts from its cache, which lie between
/// pages that stay in use.
#[test]
fn a_program_that_takes_most_of_the_memory_leaves_under_40_mib() {
    let sandbox = sandbox();
    let printed = stdout(&sandbox, python("print(len(b'x' * (400 << 20)) >> 20)"));
    assert_eq!(printed, "400\n");
    wait_for_memory_below(&sandbox, 40 * MIB);
}
