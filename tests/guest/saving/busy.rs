//! Copies that are made while the sandbox is busy.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use spacelet_vmm::{CellEvent, CellStatus, Command, Language, Sandbox};

use super::{resume, store};
use crate::service::contexts::{succeed, value};
use crate::support::*;

#[test]
fn a_running_cell_goes_on_in_each_resume_with_numbers_of_its_own() {
    let (_folder, store) = store();
    // A fork, so that it has drawn a number under the id that the resumes keep.
    let sandbox = sandbox().fork(1).unwrap().remove(0);
    let context = sandbox.create_context(Language::Python).unwrap();
    succeed(&context, "import os, random, time");
    let waiting = "print(); x = 42\nwhile not os.path.exists('go'): time.sleep(0.1)";
    let (cell, mut events) = context.submit(waiting).unwrap();
    while !matches!(events.receive().unwrap().unwrap(), CellEvent::Stdout(_)) {}
    sandbox.pause(&store, "work").unwrap();

    let draws = [(); 2].map(|()| {
        let copy = resume(&store, "work");
        copy.files().write("go", "").unwrap();
        let events = copy.execution(cell.id()).unwrap().events(0).unwrap();
        assert_eq!(events.output().unwrap().status, CellStatus::Succeeded);
        let context = copy.context(context.id()).unwrap();
        assert_eq!(value(&context, "x"), "42");
        value(&context, "random.random()")
    });
    assert_ne!(draws[0], draws[1]);
}

#[test]
fn files_and_processes_that_race_with_copies_are_intact() {
    const SIZE: usize = 300_000;
    let (_folder, store) = store();
    let parent = sandbox();
    let is_done = AtomicBool::new(false);
    let write = |byte: u8| {
        let mut writer = parent.files().create("file").unwrap();
        writer.write_all(&vec![byte; SIZE]).unwrap();
        writer.finish().unwrap();
    };
    let check = |copy: &Sandbox| {
        let bytes = copy.files().read("file").unwrap();
        assert!(bytes == vec![bytes[0]; SIZE]);
        let output = copy.execute(&Command::new("echo").args(["alive"])).unwrap();
        assert_eq!(text(&output.stdout), "alive\n");
    };
    write(0);
    let busy = || (1..).take_while(|_| !is_done.load(Ordering::Relaxed));
    let copies = thread::scope(|scope| {
        scope.spawn(|| busy().for_each(|round: u32| write(round as u8)));
        scope.spawn(|| busy().for_each(|_| check(&parent)));
        let copies = Vec::from_iter((0..3).map(|_| parent.to_template()));
        let saved = parent.save(&store, "work");
        is_done.store(true, Ordering::Relaxed);
        saved.map(|()| copies).unwrap()
    });
    for template in copies {
        check(&template.unwrap().start().unwrap());
    }
    check(&resume(&store, "work"));
    check(&store.recover("work").unwrap().start().unwrap());
}
