//! What the built-in templates hold.

use spacelet_vmm::Template;

use crate::network::internet::{Internet, SITE};
use crate::network::web::Web;
use crate::support::*;

#[test]
fn base_has_the_everyday_tools_old_time_zones_and_an_english_locale() {
    let internet = Internet::new();
    let web = Web::hello(&internet, SITE);
    let sandbox = internet.sandbox(web.inspected());
    let zones = "
import distutils.version
from datetime import datetime
from zoneinfo import ZoneInfo
for name in 'US/Eastern', 'Asia/Calcutta':
    print(datetime(2024, 7, 1, tzinfo=ZoneInfo(name)).strftime('%z'))";
    assert_eq!(stdout(&sandbox, python(zones)), "-0400\n+0530\n");

    assert_eq!(
        stdout(&sandbox, bash(include_str!("../../programs/tools.sh"))).replace('\n', " "),
        "make patch jq rg unzip xz file sqlite3 less ssh ip strace tmux hello "
    );

    let english = bash(r#"printf "%'d\n" 1234567; printf 'B\na\n' | sort"#);
    assert_eq!(
        stdout(&sandbox, english.env("LC_ALL", "en_US.UTF-8")),
        "1,234,567\na\nB\n"
    );
}

#[test]
fn dev_builds_a_c_extension_and_lets_root_upgrade_a_package_of_debians() {
    let sandbox = Template::open("dev").unwrap().start().unwrap();
    let files = [
        (
            "answer/setup.py",
            "from setuptools import Extension, setup
setup(name='typing_extensions', version='99', ext_modules=[Extension('answer', ['answer.c'])])",
        ),
        (
            "answer/answer.c",
            r#"#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "answer", "compiled"};
PyMODINIT_FUNC PyInit_answer(void) { return PyModule_Create(&definition); }"#,
        ),
        ("main.c", "int main(void) { return 42; }"),
    ];
    for (path, content) in files {
        sandbox.files().write(path, content).unwrap();
    }
    // The package takes the name of one that Debian has installed.
    let script = "gcc main.c && ./a.out; echo $?
        sudo pip install --quiet --no-index --no-build-isolation --root-user-action ignore ./answer 2>log || cat log
        cd / && python3 -c 'import answer; print(answer.__doc__)'";
    assert_eq!(stdout(&sandbox, bash(script)), "42\ncompiled\n");
}

#[test]
fn data_draws_chinese_japanese_and_korean_and_has_more_libraries_than_it_preloads() {
    let sandbox = Template::open("data").unwrap().start().unwrap();
    let program = python(include_str!("../../programs/libraries.py"));
    assert_eq!(stdout(&sandbox, program.timeout(2 * TIMEOUT)), "done\n");
}
