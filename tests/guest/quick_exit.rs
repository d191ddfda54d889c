//! A warm interpreter skips its teardown only when that has no visible effect.

use spacelet_vmm::Language::{JavaScript, Python};
use spacelet_vmm::{Language, Status};

use crate::fidelity::Case;
use crate::support::{bash, stdout};

/// A runner that exits quickly writes to its FIFO, which changes the FIFO's time from 2001 to now.
const PRINT_IF_QUICK: &str = "find /run/spacelet -type p -newermt 2002-01-01 -printf quick";

/// The program's output, `quick` if the teardown was skipped, and what `afterwards` prints.
#[track_caller]
fn ending(language: Language, source: &str, afterwards: &str) -> String {
    let case = Case::code(language, source);
    case.warm().success()
        + &stdout(
            &case.sandbox,
            bash(&format!("{PRINT_IF_QUICK}; {afterwards}")),
        )
}

#[test]
fn an_ordinary_python_program_ends_quickly_and_whole() {
    let source = "import atexit, collections, csv, datetime, json, math, random, re, threading
atexit.register(print, 'atexit', end=' ')
with open('kept', 'w') as file:
    file.write(' kept')
threading.Thread(target=lambda: (threading.main_thread().join(), print('thread', end=' '))).start()";
    assert_eq!(
        ending(Python, source, "cat kept"),
        "thread atexit quick kept"
    );
}

#[test]
fn what_a_python_program_leaves_open_is_closed_in_a_quick_exit() {
    let source = "import asyncio, sqlite3, subprocess
async def main(): return asyncio.current_task()
task, child = asyncio.run(main()), subprocess.Popen('true')
child.wait()
database = sqlite3.connect('rows')
database.executescript('PRAGMA journal_mode = WAL; CREATE TABLE kept (one)')
cursor = database.execute('VALUES (1), (2), (3)')
cursor.fetchone()
unclosed = open('kept', 'w')
unclosed.write(' kept ')";
    assert_eq!(
        ending(Python, source, "cat kept; echo rows*"),
        "quick kept rows\n"
    );
}

#[test]
fn a_wrapper_around_standard_output_is_flushed_after_it() {
    let source = "import io, sys
print('first')
wrapper = io.TextIOWrapper(sys.stdout.buffer)
wrapper.write('second')";
    assert_eq!(ending(Python, source, ":"), "first\nsecond");
}

#[test]
fn a_program_that_asks_for_warnings_hears_of_its_unclosed_file() {
    let source = "import warnings\nwarnings.simplefilter('always')\nunclosed = open('file', 'w')";
    let result = Case::code(Python, source).warm();
    assert!(result.stderr.contains("unclosed file"), "{result:?}");
}

#[test]
fn whatever_python_runs_in_its_teardown_still_runs() {
    for source in [
        "class Last:\n def __del__(self): print(word)\nword, last = 'late', Last()",
        "def paused():\n try: yield\n finally: print('late')\nnext(it := paused())",
        "import os, sys, weakref\nsay = eval(r'lambda _: write(1, b\"late\\n\")', {'write': os.write})\n\
         sys.kept = weakref.ref(it := {1}, say)",
        "import gc\ngc.disable()\nunclosed = open(1, 'w')\nunclosed.write('late\\n')",
        "import gc\nunclosed = open(1, 'w')\nunclosed.write('late\\n')\ngc.freeze()",
        "import ctypes\nctypes.CDLL(None).puts(b'late')",
        "import json, typing\nclass Last:\n def __del__(self): print(json.loads('\"late\"'))\n\
         last: typing.Optional[Last] = Last()",
        "import sys\nsys.stdout = open(1, 'w')\nprint('late')",
    ] {
        assert_eq!(ending(Python, source, ":"), "late\n", "{source}");
    }
}

#[test]
fn a_python_program_that_fails_ends_quickly_with_its_status() {
    for (source, status, quick) in [
        ("import unittest\nunittest.main()", 5, "quick"),
        ("next(it := (n for n in [1]))\nnext(iter([]))", 1, "quick"),
        // Two exceptions have left the program's own code, so the status is not certain.
        (
            "try: exit(3)\nexcept SystemExit as error: kept = error\nexit(4)",
            4,
            "",
        ),
        (
            "import sys\nsys.excepthook = lambda *_: exit(6)\n1 / 0",
            6,
            "",
        ),
    ] {
        let case = Case::code(Python, source);
        assert_eq!(case.warm().status, Status::Exited(status), "{source}");
        assert_eq!(stdout(&case.sandbox, bash(PRINT_IF_QUICK)), quick);
    }
}

#[test]
fn a_quick_exit_leaves_no_process_and_no_lock() {
    let lock = "import fcntl, os\nfcntl.flock(os.open('lock', os.O_CREAT), fcntl.LOCK_EX)";
    for rest in [
        "",
        "if not os.fork(): os.setsid(); os.read(os.pipe()[0], 1)",
    ] {
        assert_eq!(
            ending(
                Python,
                &format!("{lock}\n{rest}"),
                "flock -n lock echo ' free'"
            ),
            "quick free\n"
        );
    }
}

#[test]
fn a_forked_child_does_not_end_its_parents_run() {
    let source = "import os\nif child := os.fork():\n os.waitpid(child, 0)\n raise SystemExit(3)";
    assert_eq!(Case::code(Python, source).warm().status, Status::Exited(3));
}

#[test]
fn a_last_flush_that_fails_is_reported() {
    let result = Case::code(Python, "import os\nprint('lost')\nos.close(1)").warm();
    assert_eq!(result.status, Status::Exited(120), "{result:?}");
}

#[test]
fn node_ends_quickly_unless_the_program_has_hooks() {
    for (source, expected) in [
        ("setTimeout(() => console.log('timer'), 1)", "timer\nquick"),
        (
            "require('fs').write(1, 'late\\n', () => {}); process.exit(0)",
            "late\n",
        ),
        ("process.on('exit', () => console.log('late'))", "late\n"),
        (
            "process.reallyExit = () => console.log('late'); process.exit()",
            "late\n",
        ),
        ("process.emit('exit', 0); console.log('on')", "on\nquick"),
    ] {
        assert_eq!(ending(JavaScript, source, ":"), expected, "{source}");
    }
}
