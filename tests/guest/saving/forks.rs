//! Copies that stay in this process.

use std::collections::HashSet;
use std::time::SystemTime;

use spacelet_vmm::{Command, Error, Language, Sandbox};

use super::{ask, keeper, write};
use crate::examples::{example, printed};
use crate::support::*;

#[test]
fn five_generations_lose_nothing_and_keep_apart() {
    let mut parent = keeper();
    let (mut words, mut unique) = (Vec::new(), HashSet::new());
    for generation in 0..5 {
        words.push(format!("generation-{generation}"));
        write(&parent, words.last().unwrap());
        let born = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let [heir, sibling] = <[Sandbox; 2]>::try_from(parent.fork(2).unwrap()).unwrap();
        write(&parent, "parent");
        write(&sibling, "sibling");
        let words = words.join(" ");
        assert_eq!(ask(&parent, "check"), format!("{words} parent"));
        drop(parent);
        assert_eq!(ask(&sibling, "check"), format!("{words} sibling"));
        assert_eq!(ask(&heir, "check"), words);

        let own_generators = [&heir, &sibling].map(|child| {
            let answer = ask(child, "describe");
            let [id, kernel, own, time] = answer.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{answer}");
            };
            assert_eq!(id, child.id());
            assert!(unique.insert(id.to_owned()) && unique.insert(kernel.to_owned()));
            assert!(time.parse::<u64>().unwrap() >= born);
            own.to_owned()
        });
        assert_eq!(own_generators[0], own_generators[1]);
        parent = heir;
    }

    // A process is found by its id in a copy, and one can be started there.
    assert_eq!(parent.processes().unwrap().len(), 1);
    let id = parent
        .execute(&Command::shell("cat /run/spacelet/id"))
        .unwrap();
    assert_eq!(text(&id.stdout), parent.id());

    // A program that ran ahead of a copy's renewal would make further laps in it.
    assert_eq!(ask(&parent, "run"), "running");
    let children = parent.fork(2).unwrap();
    assert!(matches!(parent.fork(1025), Err(Error::Invalid { .. })));
    parent.kill();
    assert!(matches!(parent.fork(1), Err(Error::Stopped { .. })));
    let laps = [0, 1].map(|index| ask(&children[index], "laps").parse::<u64>().unwrap());
    assert_eq!(laps[0], laps[1]);
}

/// More copies than a disk may have layers, so the running parent's are merged under it.
#[cfg(feature = "slow")]
#[test]
fn one_parent_can_be_copied_again_and_again() {
    let parent = keeper();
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
    let lines = [&parent, &children[0], &children[1]].map(|it| stdout(it, python(code)));
    let fields = lines.each_ref().map(|line| line.split_once(' ').unwrap());
    assert_eq!(HashSet::from(fields.map(|it| it.0)).len(), 3);
    assert_eq!(HashSet::from(fields.map(|it| it.1)).len(), 1);
}

#[test]
fn the_best_of_n_example_outlives_its_bad_branches() {
    template();
    assert_eq!(
        printed(&mut example("best_of_n")),
        "first come: Scored(6)\ndensest first: Scored(9)\nloops: TimedOut\n\
         fills the disk: DiskFull\nfills memory: OutOfMemory\nbest: densest first, with 9\n"
    );
}
