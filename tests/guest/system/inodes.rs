//! A file or folder has one inode number, however it is asked for and whichever layer holds it.

use crate::saving::store;
use crate::support::*;

const PROGRAM: &str = include_str!("../../programs/inodes.py");

#[test]
fn inode_numbers_agree_with_listings_and_outlast_changes_and_a_recovery() {
    let sandbox = sandbox();
    let numbers = stdout(&sandbox, python(PROGRAM).args(["change"]));
    let exact = "const { statSync } = require('fs');
        const file = '/usr/bin/ls';
        console.log(BigInt(statSync(file).ino) === statSync(file, { bigint: true }).ino);
        console.log(Number.isSafeInteger(statSync(file).ino));";
    assert_eq!(stdout(&sandbox, javascript(exact)), "true\ntrue\n");

    let (_folder, store) = store();
    sandbox.pause(&store, "changed").unwrap();
    let recovered = store.recover("changed").unwrap().start().unwrap();
    assert_eq!(stdout(&recovered, python(PROGRAM)), numbers);
}
