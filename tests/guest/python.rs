//! A warm Python behaves as `python3 FILE` and `python3 -c CODE` do.

use spacelet_vmm::Language::Python;
use spacelet_vmm::{Program, Status};

use crate::fidelity::{Case, PROBE};
use crate::limits::small;
use crate::support::{bash, python, stdout};

fn script(source: &str) -> Case {
    Case::file(Python, "main.py", source)
}

#[test]
fn a_program_cannot_tell_how_it_was_started() {
    let source = include_str!("../programs/surroundings.py");
    for (case, argv) in [
        (
            Case::file(Python, "src/é.py", source),
            "['src/é.py', '', '-x', 'ü ü']",
        ),
        (Case::code(Python, source), "['-c', '', '-x', 'ü ü']"),
    ] {
        let case = case.map_program(|program| {
            program
                .args(["", "-x", "ü ü"])
                .env("KEY", "a=b")
                .input("typed")
        });
        let stdout = case.warm_and_cold().stdout;
        for expected in [argv, "('KEY', 'a=b')", "1 'typed'", "__main__.Point"] {
            assert!(stdout.contains(expected), "no {expected} in {stdout}");
        }
    }
}

#[test]
fn tracebacks_show_the_users_lines_and_no_others() {
    let source = "def fail():\n    raise KeyError(7)\nfail()";
    for (case, name) in [
        (script(source), "/home/user/main.py"),
        (Case::code(Python, source), "<string>"),
    ] {
        let result = case.warm();
        let expected = format!(
            "Traceback (most recent call last):
  File \"{name}\", line 4, in <module>
    fail()
    ~~~~^^
  File \"{name}\", line 3, in fail
    raise KeyError(7)
KeyError: 7\n"
        );
        assert_eq!(
            (result.status, result.stderr),
            (Status::Exited(1), expected)
        );
    }
}

#[test]
fn every_kind_of_exit_has_its_status() {
    for (source, status, stderr) in [
        ("raise SystemExit", Status::Exited(0), ""),
        ("raise SystemExit(259)", Status::Exited(3), ""),
        ("raise SystemExit('why')", Status::Exited(1), "why\n"),
        ("import os; os.abort()", Status::Signaled(6), ""),
        (
            "import os; os.kill(0, 2)",
            Status::Signaled(2),
            "KeyboardInterrupt\n",
        ),
    ] {
        let result = script(source).warm();
        assert_eq!(result.status, status, "{source}");
        assert_eq!(
            result
                .stderr
                .split_inclusive('\n')
                .next_back()
                .unwrap_or(""),
            stderr
        );
    }
}

#[test]
fn shutdown_joins_threads_runs_atexit_and_flushes_files() {
    let case = script(
        "import atexit, threading
unclosed = open('kept', 'w')
unclosed.write('flushed')
atexit.register(print, 'atexit')
threading.Thread(target=lambda: (threading.main_thread().join(), print('thread'))).start()
threading.Thread(target=threading.Event().wait, daemon=True).start()
print('main')",
    );
    assert_eq!(case.warm().success(), "main\nthread\natexit\n");
    assert_eq!(stdout(&case.sandbox, bash("cat kept")), "flushed");
}

#[test]
fn child_processes_find_the_main_module() {
    let case = script(
        "import multiprocessing
def square(number):
    return number * number
if __name__ == '__main__':
    for method in ('fork', 'spawn'):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(method, pool.map(square, [2, 3]), flush=True)",
    );
    // The spawned child is a cold interpreter, and runs the probe again.
    assert_eq!(case.warm().success(), "fork [4, 9]\ncold\nspawn [4, 9]\n");
}

#[test]
fn sibling_modules_shadow_the_standard_library() {
    let source = "import json, linecache, random, runpy\nprint(json.X, linecache.X, random.X, runpy.__name__)";
    let mut case = Case::file(Python, "app/main.py", source);
    for name in ["json", "linecache", "random"] {
        case = case.with_file(&format!("app/{name}.py"), format!("X = 'my {name}'"));
    }
    assert_eq!(
        case.warm().success(),
        "my json my linecache my random runpy\n"
    );
}

#[test]
fn user_packages_that_arrive_after_the_snapshot_count() {
    let packages = ".local/lib/python3.13/site-packages";
    let case = script("import linked; print(linked.__file__)")
        .with_file(&format!("{packages}/extra.pth"), "/tmp/extra")
        .with_file("/tmp/extra/linked.py", "");
    assert_eq!(case.cold().success(), "/tmp/extra/linked.py\n");
}

#[test]
fn a_package_that_the_program_installs_can_be_imported_at_once() {
    let source =
        "import site\nopen(site.USER_SITE + '/fresh.py', 'w').write('print(1)')\nimport fresh";
    assert_eq!(script(source).warm().success(), "1\n");
}

#[test]
fn byte_order_marks_line_ends_and_coding_lines_are_honoured() {
    for (source, expected) in [
        (
            format!("\u{feff}{PROBE}\r\nprint(ascii('''é\r\n\r'''))\r\n"),
            r"'\xe9\n\n'",
        ),
        (
            format!("#!/bin/sh\n# coding: latin-1\n{PROBE}\nprint(ascii('é'))"),
            r"'\xc3\xa9'",
        ),
    ] {
        assert_eq!(script(&source).warm_and_cold().success().trim(), expected);
    }
}

#[test]
fn a_compilers_warning_appears_once() {
    let result = script("print(1 is 1)").warm();
    assert_eq!(
        result
            .stderr
            .matches("/home/user/main.py:2: SyntaxWarning")
            .count(),
        1
    );
}

#[test]
fn what_is_not_plain_source_gets_the_interpreters_own_treatment() {
    let file = |path| Case::new(Program::file(Python, path));
    for (case, status, expected) in [
        (
            script("if"),
            1,
            "  File \"/home/user/main.py\", line 2\n    if\n",
        ),
        (
            file("raw.py").with_file("raw.py", b"#\xff"),
            1,
            "SyntaxError: Non-UTF-8 code",
        ),
        (file("-absent.py"), 2, "/usr/bin/python3: can't open file"),
        (
            file("app").with_file("app/__main__.py", "exit('folder')"),
            1,
            "folder\n",
        ),
    ] {
        let result = case.run("");
        assert_eq!(result.status, Status::Exited(status));
        assert!(result.stderr.starts_with(expected), "{result:?}");
    }
}

#[test]
fn variables_read_at_start_up_take_effect() {
    for (name, value, expression, expected) in [
        ("PYTHONOPTIMIZE", "1", "__debug__", "False\n"),
        ("TZ", "ABC3", "time.tzname[0]", "ABC\n"),
    ] {
        let case = script(&format!("import time; print({expression})"));
        assert_eq!(
            case.map_program(|program| program.env(name, value))
                .cold()
                .success(),
            expected
        );
    }
}

#[test]
fn the_system_has_what_ordinary_programs_expect() {
    let case = script(include_str!("../programs/system.py"))
        .map_program(|program| program.input("echoed"));
    assert_eq!(case.warm().success(), "echoed");
}

#[test]
fn forking_meets_a_limit_that_the_sandbox_survives() {
    let case = script(
        "import _thread
_thread.stack_size(1 << 16)
gate = _thread.allocate_lock()
gate.acquire()
try:
    while True:
        _thread.start_new_thread(gate.acquire, ())
except RuntimeError:
    print(open('/sys/fs/cgroup/pids.events').read(), end='')",
    );
    assert_eq!(case.warm().success(), "max 1\n");
    assert_eq!(stdout(&case.sandbox, bash("echo alive")), "alive\n");
}

/// Left to the kernel, this program would first read its own code back thousands of times.
#[test]
fn creeping_up_to_the_memory_limit_ends_without_thrashing() {
    let code = "
import json, mmap
def runs(name): return open('/sys/fs/cgroup/' + name).read().split()
def stat(name): return int((words := runs('memory.stat'))[words.index(name) + 1])
size = int(runs('memory.max')[0]) - stat('anon') - (12 << 20)
bulk = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
kept = []
while stat('workingset_refault_file') < 30_000:
    kept += [json.loads('[1]') + [b'x' * 5000] for _ in range(10)]";
    let output = small().run(&python(code)).unwrap();
    assert_eq!(output.outcome.status, Status::OutOfMemory);
}
