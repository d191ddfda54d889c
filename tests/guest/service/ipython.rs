//! Python contexts in IPython, and the warm context. `tests/server/test_ipython.py` compares many
//! more cells with Jupyter's results.

use spacelet_vmm::{ContextConfig, Language, Status};

use super::contexts::{error, interrupt, succeed, value};
use super::shell;
use crate::support::{python, sandbox, stdout};

pub const IS_WARM: &str = "'warm_context' in open('/proc/self/cmdline').read()";

#[test]
fn magics_commands_and_displays_work_and_leave_no_files() {
    let sandbox = sandbox();
    let list_files = || shell(&sandbox, "find ~ /tmp | sort");
    let files_before = list_files();
    assert!(!files_before.contains("ipython"), "{files_before}");
    let context = sandbox.create_context(Language::Python).unwrap();
    let printed = |code| succeed(&context, code).stdout;
    assert_eq!(value(&context, "len(In), Out, _"), "(2, {}, '')");
    assert_eq!(value(&context, IS_WARM), "True");

    assert_eq!(printed("%%writefile a.txt\nhi"), "Writing a.txt\n");
    assert_eq!(printed("%%bash\ncat a.txt; rm a.txt"), "hi\n");
    let timed = succeed(&context, "%%time\n6 * 7");
    assert!(timed.stdout.starts_with("CPU times: ") && timed.stdout.contains("\nWall time: "));
    assert_eq!(timed.value.unwrap().text(), Some("42"));
    assert_eq!(printed("%env A=1"), "env: A=1\n");
    assert_eq!(printed("%cd /tmp"), "/tmp\n");
    assert_eq!(printed("!echo $A $PWD; cat"), "1 /tmp\r\n");
    assert_eq!(value(&context, "names = !ls /\n'etc' in names"), "True");
    let html = "from IPython.display import HTML, display; display(HTML('<b>x</b>'))";
    let [shown] = &succeed(&context, html).displays[..] else {
        panic!("not one display");
    };
    assert_eq!(shown.get("text/html"), Some(&b"<b>x</b>"[..]));

    // Jupyter would wait at the prompt, cut characters in two, and end the background job.
    assert!(printed("!read answer </dev/tty").contains("No such device"));
    let wide = printed("!printf '売上%.0s' {1..9000}");
    assert_eq!(wide, "売上".repeat(9000));
    assert_eq!(
        printed("!cat /dev/zero >/dev/null & true\n!pkill -c cat"),
        "1\r\n"
    );

    // Jupyter refuses the first, goes on after the interrupts, and shuts down at the last.
    assert_eq!(printed("!sleep 1000 &\n!pgrep -c sleep"), "1\r\n");
    for command in [
        "!echo; sleep 1000",
        "print(); lines = 1\nlines = !sleep 1000",
    ] {
        let output = interrupt(&context, &format!("{command}\nnames = None"));
        assert_eq!(output.error.unwrap().name, "KeyboardInterrupt");
    }
    assert_eq!(error(&context, "exit(1)\nnames = None").name, "SystemExit");
    assert_eq!(value(&context, "'etc' in names"), "True");
    assert_eq!(list_files(), files_before);
}

#[test]
fn each_sandboxs_warm_context_has_its_own_settings_and_randomness() {
    let draw = "import logging, os, random, ssl, tempfile
assert os.getcwd() == str(_dh[0]) == '/var' and os.environ['USER'] == 'user'
assert logging.makeLogRecord({}).relativeCreated < 3600_000
print(random.random(), ssl.RAND_bytes(8).hex(), tempfile.mktemp(), end='')";
    let [one, other] = [(); 2].map(|()| {
        let sandbox = sandbox();
        // Programs see nothing of it, and leave it running.
        let program = "import sys; print('IPython' in sys.modules)";
        for _ in 0..2 {
            assert_eq!(stdout(&sandbox, python(program)), "False\n");
        }
        let config = ContextConfig::new(Language::Python).folder("/var");
        let context = sandbox.create_context(config.env("TMPDIR", "/var/tmp"));
        let context = context.unwrap();
        assert_eq!(value(&context, IS_WARM), "True");
        succeed(&context, draw).stdout
    });
    let mut pairs = one.split(' ').zip(other.split(' '));
    assert!(pairs.all(|(one, other)| one != other), "{one}, {other}");
    assert!(one.contains(" /var/tmp/tmp"), "{one}");
}

#[test]
fn the_warm_context_gives_way_to_a_program_and_a_cold_one_has_ipython_too() {
    let sandbox = sandbox();
    let until_it_is_gone = "import glob
[stat] = [path.replace('cmdline', 'stat') for path in glob.glob('/proc/[0-9]*/cmdline')
          if 'warm_context.py' in open(path).read()]
kept = []
while ' Z ' not in open(stat).read(): kept.append(b'x' * 1_000_000)";
    let outcome = sandbox.run(&python(until_it_is_gone)).unwrap().outcome;
    assert_eq!(
        (outcome.status, outcome.memory_ran_out),
        (Status::Exited(0), false)
    );
    let context = sandbox.create_context(Language::Python).unwrap();
    assert_eq!(value(&context, IS_WARM), "False");
    assert_eq!(value(&context, "%pwd"), "'/home/user'");
}
