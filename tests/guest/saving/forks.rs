//! Copies that stay in this process.

use std::collections::HashSet;
use std::time::SystemTime;

use spacelet_vmm::{Command, Error, Language, Sandbox};

use super::{ask, note_server, write};
use crate::examples::{example, stdout_of};
use crate::support::*;

#[test]
fn five_generations_lose_nothing_and_stay_separate() {
    let mut parent = note_server();
    let mut words = Vec::new();
    let mut unique = HashSet::new();
    for generation in 0..5 {
        words.push(format!("generation-{generation}"));
        write(&parent, words.last().unwrap());
        let forked_at = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let [child, sibling] = <[Sandbox; 2]>::try_from(parent.fork(2).unwrap()).unwrap();
        write(&parent, "parent");
        write(&sibling, "sibling");
        let words = words.join(" ");
        assert_eq!(ask(&parent, "check"), format!("{words} parent"));
        drop(parent);
        assert_eq!(ask(&sibling, "check"), format!("{words} sibling"));
        assert_eq!(ask(&child, "check"), words);

        let own_generators = [&child, &sibling].map(|child| {
            let answer = ask(child, "describe");
            let [id, kernel, own, time] = answer.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{answer}");
            };
            assert_eq!(id, child.id());
            assert!(unique.insert(id.to_owned()) && unique.insert(kernel.to_owned()));
            assert!(time.parse::<u64>().unwrap() >= forked_at);
            own.to_owned()
        });
        assert_eq!(own_generators[0], own_generators[1]);
        parent = child;
    }

    // A process is found by its id in a copy, and a new process can be started there.
    assert_eq!(parent.processes().unwrap().len(), 1);
    let id = parent
        .execute(&Command::shell("cat /run/spacelet/id"))
        .unwrap();
    assert_eq!(text(&id.stdout), parent.id());

    // A thread counts until it sees a new sandbox id. The counts would differ if it ran in a copy
    // before that copy got its id.
    assert_eq!(ask(&parent, "run"), "running");
    let children = parent.fork(2).unwrap();
    assert!(matches!(parent.fork(1025), Err(Error::Invalid { .. })));
    parent.kill();
    assert!(matches!(parent.fork(1), Err(Error::Stopped { .. })));
    let iterations =
        [0, 1].map(|index| ask(&children[index], "iterations").parse::<u64>().unwrap());
    assert_eq!(iterations[0], iterations[1]);
}

/// More copies than a disk may have layers, so the running parent's are merged under it.
#[cfg(feature = "slow")]
#[test]
fn one_parent_can_be_copied_again_and_again() {
    let parent = note_server();
    let words = Vec::from_iter((0..28).map(|number| number.to_string()));
    let templates = Vec::from_iter(words.iter().map(|word| {
        write(&parent, word);
        parent.to_template().unwrap()
    }));
    assert_eq!(ask(&parent, "check"), words.join(" "));
    drop(parent);
    for last in [0, 27] {
        let copy = templates[last].start().unwrap();
        assert_eq!(ask(&copy, "check"), words[..=last].join(" "));
    }
}

#[test]
fn a_fork_of_a_fresh_sandbox_has_its_interpreters_waiting() {
    let parent = template()
        .sandbox()
        .language(Language::Python)
        .start()
        .unwrap();
    let children = parent.fork(2).unwrap();
    let code = "import os; print(os.urandom(8).hex(), os.getpid())";
    let lines = [&parent, &children[0], &children[1]].map(|sandbox| stdout(sandbox, python(code)));
    let fields = lines.each_ref().map(|line| line.split_once(' ').unwrap());
    assert_eq!(HashSet::from(fields.map(|(random, _)| random)).len(), 3);
    assert_eq!(HashSet::from(fields.map(|(_, pid)| pid)).len(), 1);
}

#[test]
fn the_best_of_n_example_outlives_its_bad_branches() {
    template();
    assert_eq!(
        stdout_of(&mut example("best_of_n")),
        "first come: Scored(6)\ndensest first: Scored(9)\nloops: TimedOut\n\
         fills the disk: DiskFull\nfills memory: OutOfMemory\nbest: densest first, with 9\n"
    );
}
