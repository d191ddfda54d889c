//! The standard modules that a warm interpreter has loaded ahead behave as if it had not.

use spacelet_vmm::Language::{JavaScript, Python};

use crate::fidelity::Case;

#[test]
fn every_listed_module_comes_from_the_snapshot() {
    // The collector does not list objects from before the snapshot.
    let source = "import gc, sys
for name in sys.argv[1:]:
    __import__(name)
young = set(map(id, gc.get_objects()))
print([name for name in sys.argv[1:] if id(sys.modules[name]) in young])";
    let names = include_str!("../../guest-init/runners/preloaded-python.txt").lines();
    let case = Case::code(Python, source).map_program(|program| program.args(names));
    assert_eq!(case.warm().success(), "[]\n");
}

#[test]
fn an_import_changes_what_it_would_in_a_cold_python() {
    let case = Case::file(Python, "main.py", include_str!("../programs/imports.py"));
    let stdout = case.warm_and_cold().success();
    assert!(stdout.ends_with("within the hour: True\n"), "{stdout}");
}

#[test]
fn an_import_notices_what_the_program_has_changed() {
    let case = Case::code(Python, include_str!("../programs/changed_imports.py"));
    assert_eq!(case.warm().success(), "all noticed\n");
}

#[test]
fn a_program_that_configures_openssl_starts_cold() {
    let case = Case::code(Python, "import os; os.environ['OPENSSL_CONF'] = 'own.cnf'");
    assert_eq!(case.cold().success(), "");
}

#[test]
fn nodes_own_modules_behave_as_in_a_cold_node() {
    let case = Case::file(
        JavaScript,
        "main.js",
        include_str!("../programs/imports.js"),
    );
    let stdout = case.warm_and_cold().success();
    assert!(stdout.ends_with("test ran\n"), "{stdout}");
}

#[cfg(feature = "slow")]
#[test]
fn the_everyday_programs_print_what_is_expected() {
    use std::fs;
    use std::path::Path;

    use spacelet_vmm::Language::Bash;
    use spacelet_vmm::{Program, Status};

    use crate::support::{TIMEOUT, run, text};

    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../benches/guest/everyday");
    let mut count = 0;
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let language = match path.extension().unwrap().to_str() {
            Some("py") => Python,
            Some("js") => JavaScript,
            Some("sh") => Bash,
            _ => continue,
        };
        let code = fs::read_to_string(&path).unwrap();
        let expected = fs::read_to_string(path.with_extension("out")).unwrap();
        let output = run(Program::code(language, code).timeout(TIMEOUT));
        assert_eq!(
            (output.outcome.status, text(&output.stdout)),
            (Status::Exited(0), &*expected),
            "{path:?}"
        );
        count += 1;
    }
    assert!(count >= 30);
}
