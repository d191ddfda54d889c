//! A warm Node behaves as `node FILE` and `node -e CODE` do.
//!
//! A cold Node takes many seconds on the emulated host, so few of these start one.

use spacelet_vmm::Language::JavaScript;
use spacelet_vmm::Status;

use crate::fidelity::{Case, PROBE};

fn script(source: &str) -> Case {
    Case::file(JavaScript, "main.js", source)
}

#[test]
fn a_program_cannot_tell_how_it_was_started() {
    let source = include_str!("../programs/surroundings.js");
    for case in [
        Case::file(JavaScript, "src/é.js", source),
        Case::code(JavaScript, source),
    ] {
        let case = case.map_program(|program| {
            program
                .args(["", "-x", "ü ü"])
                .env("KEY", "a=b")
                .input("typed")
        });
        let stdout = case.warm_and_cold().success();
        for expected in [
            "'ü ü'",
            "[ 'KEY', 'a=b' ]",
            "\"typed\"\ntick\npromise\ntimer\nexit 0\n",
        ] {
            assert!(stdout.contains(expected), "no {expected} in {stdout}");
        }
    }
}

#[test]
fn stacks_show_the_users_lines_and_nodes_own() {
    let source = "Error.stackTraceLimit = 99;\nthrow new Error('no');";
    for (case, name) in [
        (script(source), "/home/user/main.js"),
        (Case::code(JavaScript, source), "[eval]"),
    ] {
        let result = case.warm();
        assert_eq!(result.status, Status::Exited(1));
        let heading = format!("{name}:3\nthrow new Error('no');\n^\n\nError: no\n");
        assert!(result.stderr.starts_with(&heading), "{result:?}");
        let mut frames = result
            .stderr
            .lines()
            .filter(|line| line.starts_with("    at "));
        assert!(
            frames.all(|frame| frame.contains(name) || frame.contains("node:")),
            "{result:?}"
        );
    }
}

#[test]
fn every_kind_of_exit_has_its_status() {
    for (source, status, stderr) in [
        (
            "setTimeout(() => (process.exitCode = 4), 1)",
            Status::Exited(4),
            "",
        ),
        (
            "process.prependOnceListener('exit', () => (process.exitCode = 3))",
            Status::Exited(3),
            "",
        ),
        ("process.exit(5); for (;;);", Status::Exited(5), ""),
        (
            "Promise.reject(new Error('late'))",
            Status::Exited(1),
            "Error: late",
        ),
        ("await new Promise(() => {})", Status::Exited(13), ""),
        (
            "process.kill(0, 'SIGINT'); for (;;);",
            Status::Signaled(2),
            "",
        ),
    ] {
        let result = script(source).warm();
        assert_eq!(result.status, status, "{source}");
        assert!(result.stderr.contains(stderr), "{result:?}");
    }
}

#[test]
fn es_modules_run_by_extension_package_or_syntax() {
    let source = "import dep from 'dep'; console.log(await dep, typeof require);";
    // No import here, so only package.json makes it a module.
    let by_package =
        script("console.log(7, typeof require)").with_file("package.json", r#"{"type": "module"}"#);
    for case in [
        Case::file(JavaScript, "main.mjs", source),
        by_package,
        Case::code(JavaScript, source),
    ] {
        let case = case
            .with_file("node_modules/dep/package.json", r#"{"exports": "./it.js"}"#)
            .with_file("node_modules/dep/it.js", "module.exports = 7");
        assert_eq!(case.warm().success(), "7 undefined\n");
    }
}

#[test]
fn commonjs_finds_siblings_after_a_shebang() {
    let source = format!(
        "#!/usr/bin/env node\r\n{PROBE}\r\n\
         console.log(require.main === module, require('./data.json'), require('./lib'));\r\n"
    );
    let case = script(&source)
        .with_file("data.json", "\u{feff}[1]")
        .with_file("lib/index.js", "module.exports = require.main.filename");
    assert_eq!(case.warm().success(), "true [ 1 ] /home/user/main.js\n");
}

#[test]
fn forks_and_workers_inherit_nothing_of_the_runner() {
    let report = "const seen = JSON.stringify([process.execArgv, Object.keys(require.cache), process.env.NODE_OPTIONS,
    Math.abs(performance.timeOrigin - Date.now()) < 3600e3]);
(process.send ?? ((it) => require('worker_threads').parentPort.postMessage(it))).call(process, seen);";
    let case = script(
        "require('child_process').fork('child.js').on('message', (it) => console.log(it));
new (require('worker_threads').Worker)('./child.js').on('message', (it) => console.log(it));",
    );
    let expected = "[[],[\"/home/user/child.js\"],null,true]\n";
    assert_eq!(
        case.with_file("child.js", report).warm().success(),
        expected.repeat(2)
    );
}

#[test]
fn the_clocks_agree_with_each_other() {
    // Each reading lies between two others, however slow the machine is.
    let case = script(
        "const [early, age, uptime] = [Date.now(), performance.now(), process.uptime()];
const [later, late] = [performance.now(), Date.now()];
const now = performance.timeOrigin + age;
console.log(early - 2 < now && now < late + 2, age / 1e3 <= uptime && uptime <= later / 1e3);",
    );
    assert_eq!(case.warm().success(), "true true\n");
}

#[test]
fn variables_read_at_start_up_take_effect() {
    let case = script("console.log(Error.stackTraceLimit)");
    let case = case.map_program(|program| program.env("NODE_OPTIONS", "--stack-trace-limit=3"));
    assert_eq!(case.cold().success(), "3\n");
}
