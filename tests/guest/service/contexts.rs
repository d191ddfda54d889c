//! Contexts: interpreters that keep their state between cells.

use std::io::{self, ErrorKind};
use std::time::Duration;

use spacelet_vmm::{
    Cell, CellError, CellEvent, CellOutput, CellStatus, Context, ContextConfig, Language, Sandbox,
    Status,
};

use super::{assert_invalid, assert_refused, shell};
use crate::support::{TIMEOUT, sandbox, text};

#[track_caller]
pub fn succeed(context: &Context, cell: impl Into<Cell>) -> CellOutput {
    let output = context.run(cell).unwrap();
    assert!(
        output.status == CellStatus::Succeeded && output.stderr.is_empty(),
        "{output:?}"
    );
    output
}

#[track_caller]
pub fn value(context: &Context, cell: impl Into<Cell>) -> String {
    succeed(context, cell).value.unwrap().text().unwrap().into()
}

#[track_caller]
pub fn error(context: &Context, code: &str) -> CellError {
    let output = context.run(code).unwrap();
    assert_eq!(output.status, CellStatus::Failed, "{output:?}");
    output.error.unwrap()
}

/// Interrupts `code` once it has printed something.
#[track_caller]
pub fn interrupt(context: &Context, code: &str) -> CellOutput {
    let (_, mut events) = context.submit(code).unwrap();
    while !matches!(events.receive().unwrap().unwrap(), CellEvent::Stdout(_)) {}
    context.interrupt().unwrap();
    let output = events.output().unwrap();
    assert_eq!(output.status, CellStatus::Interrupted, "{output:?}");
    output
}

#[test]
fn python_with_ipython_keeps_state_and_returns_values_errors_and_rich_results() {
    let frames = ["Cell In[7], line 3\n", "----> 2     return 1 / 0\n"];
    check_python(&sandbox(), "spacelet_warm_context", frames);
}

#[test]
fn python_without_ipython_does_the_same_and_names_what_magics_need() {
    let sandbox = sandbox();
    shell(
        &sandbox,
        "sudo rm -r /usr/lib/python3/dist-packages/IPython",
    );
    let start = "Traceback (most recent call last):\n  File \"<cell 7>\", line 3, in <module>\n";
    // The warm context has IPython loaded, and must notice that it is gone.
    let python = check_python(&sandbox, "spacelet_context", [start, "return 1 / 0"]);
    for code in ["!ls", "names = !ls", "%pip list", "%%bash\nls"] {
        let raised = error(&python, code);
        let hint = "need IPython in the template (No module named 'IPython')";
        assert!(raised.name == "SyntaxError" && raised.value.contains(hint));
    }
}

/// `script` must be in the interpreter's command line, and `frames` in a traceback.
fn check_python(sandbox: &Sandbox, script: &str, frames: [&str; 2]) -> Context {
    sandbox
        .files()
        .write("work/mine.py", "NAME = 'mine'")
        .unwrap();
    let config = ContextConfig::new(Language::Python)
        .folder("work")
        .env("A", "context");
    let python = sandbox.create_context(config).unwrap();
    let first = succeed(&python, "import mine, os, sys\nx = 20\nprint('é', end='')");
    assert_eq!(
        (first.number, &*first.stdout, first.value),
        (Some(1), "é", None)
    );
    assert_eq!(
        value(&python, "x += 1\nx * 2, mine.NAME, __name__"),
        "(42, 'mine', '__main__')"
    );
    let command_line = value(&python, "open('/proc/self/cmdline').read()");
    assert!(command_line.contains(script), "{command_line}");
    assert_eq!(
        value(&python, Cell::new("os.environ['A']").env("A", "cell")),
        "'cell'"
    );
    let in_order = "print(1); os.system('echo $A $PWD'); os.write(1, b'2\\n'); print(3); x;";
    assert_eq!(
        succeed(&python, in_order).stdout,
        "1\ncontext /home/user/work\n2\n3\n"
    );
    assert_eq!(
        value(&python, "import asyncio\nawait asyncio.sleep(0, x)"),
        "21"
    );

    let raised = error(&python, "def f():\n    return 1 / 0\nf()");
    assert_eq!(
        (&*raised.name, &*raised.value),
        ("ZeroDivisionError", "division by zero")
    );
    let has_frames = frames.iter().all(|frame| raised.traceback.contains(frame));
    assert!(
        has_frames && !raised.traceback.contains("spacelet"),
        "{raised:?}"
    );
    for (code, name) in [
        ("def (", "SyntaxError"),
        ("input()", "EOFError"),
        ("sys.exit(2)", "SystemExit"),
    ] {
        assert_eq!(error(&python, code).name, name);
    }

    let output = succeed(
        &python,
        r#"
class Shown:
    def __repr__(self): return "shown"
    def _repr_html_(self): return "<b>é</b>"
    def _repr_markdown_(self): return "*m*", {}
    def _repr_latex_(self): return "$x$"
    def _repr_json_(self): return {"a": [1]}
    def _repr_svg_(self): return None
    def _repr_png_(self): return bytes(range(256)) * 6000
display(Shown(), Shown)
display({"text/csv": "a,b"}, raw=True)
{"x": x}"#,
    );
    let [shown, class, raw] = &output.displays[..] else {
        panic!("{} displays", output.displays.len());
    };
    let png = Vec::from_iter(0..=255).repeat(6000);
    assert!(shown.forms().eq([
        ("application/json", &br#"{"a": [1]}"#[..]),
        ("image/png", &png),
        ("text/html", "<b>é</b>".as_bytes()),
        ("text/latex", b"$x$"),
        ("text/markdown", b"*m*"),
        ("text/plain", b"shown"),
    ]));
    assert_eq!(
        (class.forms().count(), raw.get("text/csv")),
        (1, Some(&b"a,b"[..]))
    );
    assert_eq!(
        text(output.value.unwrap().get("application/json").unwrap()),
        r#"{"x": 21}"#
    );

    for endless in ["while True: pass", "await asyncio.sleep(1000)"] {
        let output = interrupt(&python, &format!("x += 1; print()\n{endless}"));
        assert_eq!(output.error.unwrap().name, "KeyboardInterrupt");
    }
    assert_eq!(value(&python, "x"), "23");

    // A new id is how a copy of the sandbox knows that it is a copy.
    let root = sandbox.files().user("root");
    for (id, seeding, is_kept) in [
        ("a", "import random", "False"),
        ("b", "random.seed(1)", "True"),
    ] {
        succeed(&python, format!("{seeding}; state = random.getstate()"));
        root.write("/run/spacelet/id", id).unwrap();
        assert_eq!(value(&python, "state == random.getstate()"), is_kept);
    }
    assert_invalid(python.run("#".repeat(600_000)), "512 KiB");

    let forking = "pid = os.fork()\nif pid: print(os.waitpid(pid, 0)[1])\nelse: display('child')";
    assert_eq!(succeed(&python, forking).stdout, "'child'\n0\n");
    let serving = "async def greet(_, writer): writer.write(b'hello'); writer.close()\n\
        server = await asyncio.start_server(greet, '127.0.0.1', 8000)";
    succeed(&python, serving);
    let stream = sandbox.connect(8000).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(io::read_to_string(stream).unwrap(), "hello");
    python
}

#[test]
fn javascript_keeps_state_awaits_imports_and_is_interrupted_anywhere() {
    let sandbox = sandbox();
    sandbox
        .files()
        .write("mine.mjs", "export default 7; export const b = 8")
        .unwrap();
    let node = sandbox.create_context(Language::JavaScript).unwrap();
    let first = succeed(&node, "const x = 1; let n = 0; console.log('é')");
    assert_eq!((&*first.stdout, first.value), ("é\n", None));
    assert_eq!(
        value(&node, "const x = await Promise.resolve(21); x * 2"),
        "42"
    );
    let imports = "import a, { b as c } from './mine.mjs'\nimport * as os from 'node:os';\n\
        [a, c, os.type(), (await import('path')).sep, require('path').sep, 'import(1)']";
    assert_eq!(
        value(&node, imports),
        "[ 7, 8, 'Linux', '/', '/', 'import(1)' ]"
    );
    assert_eq!(
        value(&node, Cell::new("process.env.A").env("A", "cell")),
        "'cell'"
    );
    let output = succeed(
        &node,
        "display({ 'text/html': '<b>' }, { raw: true }); ({ a, A: process.env.A })",
    );
    assert_eq!(output.displays[0].get("text/html"), Some(&b"<b>"[..]));
    assert_eq!(
        text(output.value.unwrap().get("application/json").unwrap()),
        r#"{"a":7}"#
    );

    let raised = error(&node, "function f() { throw new RangeError('far') }\nf()");
    assert_eq!((&*raised.name, &*raised.value), ("RangeError", "far"));
    assert!(
        raised
            .traceback
            .starts_with("RangeError: far\n    at f (cell-6:1:22)\n    at cell-6:2:1")
    );
    assert!(
        error(&node, "\nlet a b")
            .traceback
            .ends_with("at cell-7:2:7")
    );
    assert!(
        error(&node, "JSON.parse('{')")
            .traceback
            .contains("at cell-8:1:6")
    );

    for endless in [
        "console.log(); for (;;);",
        "await 0; console.log(); for (;;);",
        "console.log(); await new Promise(() => {})",
        "await new Promise(() => setTimeout(() => { console.log(); for (;;); }))",
    ] {
        interrupt(&node, &format!("n++; {endless}"));
    }
    assert_eq!(
        value(
            &node,
            "await new Promise((done) => setTimeout(done, 1, n + x))"
        ),
        "25"
    );
    succeed(&node, "const shared = Math.random");
    sandbox
        .files()
        .user("root")
        .write("/run/spacelet/id", "copy")
        .unwrap();
    let draws = "[Math.random !== shared, new Set(Array.from({ length: 99 }, Math.random).filter((it) => it >= 0 && it < 1)).size]";
    assert_eq!(value(&node, draws), "[ true, 99 ]");
    let died = CellStatus::InterpreterDied(Status::Exited(0));
    assert_eq!(node.run("process.exit(0)").unwrap().status, died);
}

#[test]
fn bash_cells_queue_time_out_and_outlive_their_interpreter() {
    let sandbox = sandbox();
    let config = ContextConfig::new(Language::Bash)
        .user("root")
        .folder("/tmp");
    let bash = sandbox.create_context(config).unwrap();
    succeed(
        &bash,
        "declare x=1; spin() { while :; do :; done; }; cd ../etc",
    );
    let report = "echo $x $PWD $USER $A; cat";
    assert_eq!(
        succeed(&bash, Cell::new(report).env("A", "a 'b")).stdout,
        "1 /etc root a 'b\n"
    );
    let raised = error(&bash, "(exit 3)");
    assert_eq!((&*raised.name, &*raised.value), ("ExitStatus", "3"));
    assert_eq!(error(&bash, "if").value, "2");
    assert_eq!(interrupt(&bash, "x=2; echo; spin; echo after").stdout, "");

    let with_short_timeout = |code| Cell::new(code).timeout(Duration::from_millis(500));
    let (running, _) = bash.submit("spin").unwrap();
    let (queued, cancelled) = bash.submit("x=3").unwrap();
    let (_, last) = bash.submit(report).unwrap();
    queued.interrupt().unwrap();
    let cancelled = cancelled.output().unwrap();
    assert_eq!(
        (cancelled.status, cancelled.number),
        (CellStatus::Interrupted, None)
    );
    assert_eq!(
        bash.run(with_short_timeout("x=4")).unwrap().status,
        CellStatus::TimedOut
    );
    let running = sandbox.execution(running.id()).unwrap();
    running.interrupt().unwrap();
    assert_eq!(last.output().unwrap().stdout, "2 /etc root\n");
    assert_eq!(
        running.events(0).unwrap().output().unwrap().status,
        CellStatus::Interrupted
    );
    assert_eq!(
        bash.run(with_short_timeout("spin")).unwrap().status,
        CellStatus::TimedOut
    );

    let output = bash.run("echo $x; exit 4").unwrap();
    assert_eq!(
        (output.status, &*output.stdout),
        (CellStatus::InterpreterDied(Status::Exited(4)), "2\n")
    );
    assert_refused(bash.run("true"), ErrorKind::BrokenPipe, "restart it");
    let [listed] = &sandbox.contexts().unwrap()[..] else {
        panic!("not one context");
    };
    assert_eq!(
        (listed.id, listed.language, listed.is_alive),
        (bash.id(), Language::Bash, false)
    );
    sandbox.context(bash.id()).unwrap().restart().unwrap();
    let output = succeed(&bash, report);
    assert_eq!((output.number, &*output.stdout), (Some(1), "/tmp root\n"));

    succeed(&bash, "trap '' INT");
    let killed = CellStatus::InterpreterDied(Status::TimedOut);
    assert_eq!(
        bash.run(with_short_timeout("sleep 1000")).unwrap().status,
        killed
    );
    bash.close().unwrap();
    assert_eq!(sandbox.contexts().unwrap(), []);
    assert_refused(bash.run("true"), ErrorKind::NotFound, "context");
}

#[test]
fn a_reader_that_stalls_and_a_module_that_hides_ours_cost_no_state() {
    let sandbox = sandbox();
    sandbox
        .files()
        .write("traceback.py", "raise OSError")
        .unwrap();
    let python = sandbox.create_context(Language::Python).unwrap();
    let raised = error(&python, "x = 42\nraise ValueError('no')");
    assert_eq!((&*raised.name, &*raised.value), ("ValueError", "no"));

    let flood = Cell::new("while True: print('x' * 60000)").timeout(Duration::from_secs(8));
    let (cell, events) = python.submit(flood).unwrap();
    let _stalled = cell.events(0).unwrap();
    assert_eq!(events.output().unwrap().status, CellStatus::TimedOut);
    assert_eq!(value(&python, "x"), "42");
}
