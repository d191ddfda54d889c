from check import check_dependencies, check_modules


def problems(folder, files, layers=()):
    for name, source in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(source)
    return check_modules(folder / "lib.rs", list(layers))


def test_a_circle_is_found_however_the_import_is_written(tmp_path):
    for source in [
        "use crate::a::A;",
        "use super::{a::{self, A as Other}};",
        "use crate::A;",
        "use crate::Glob;",
        "use crate::a; fn f() { a::A::new(); }",
        "fn f(_: crate::a::A) {}",
        "fn f() { use crate::a::A; }",
        'fn f() { println!("{}", crate::a::A); }',
        "pub use crate::a::A; fn f(_: A) {}",
        "mod inner { use super::super::a::A; }",
    ]:
        files = {
            "lib.rs": "mod a; mod b; pub use a::A; pub use a::*;",
            "a.rs": "use crate::b::B; pub struct A; pub struct Glob;",
            "b.rs": f"pub struct B; {source}",
        }
        [circle] = problems(tmp_path, files)
        assert "a.rs:1: a imports b" in circle and "b.rs:1: b imports a" in circle, source


def test_a_circle_between_folders_or_through_a_parent_is_found(tmp_path):
    files = {
        "lib.rs": "mod a; mod b;",
        "a/mod.rs": "mod high; pub mod low;",
        "a/high.rs": "use crate::b::B;",
        "a/low.rs": "pub struct Low;",
        "b.rs": "use crate::a::low::Low; pub struct B;",
    }
    assert len(problems(tmp_path, files)) == 1
    files["b.rs"] = "pub struct B;"
    assert problems(tmp_path, files) == []
    files["a/mod.rs"] += "use low::Low; struct A;"
    files["a/low.rs"] += "use super::A;"
    assert len(problems(tmp_path, files)) == 1


def test_tests_and_re_exports_close_no_circle(tmp_path):
    files = {
        "lib.rs": "mod a; mod b; pub use a::A; pub struct Root;",
        "a.rs": "use crate::{Root, b::B}; pub struct A;",
        "b.rs": "pub struct B;\n#[cfg(test)]\nmod tests { use crate::A; }",
    }
    assert problems(tmp_path, files) == []


def test_an_import_upward_or_within_a_layer_is_refused(tmp_path):
    files = {"lib.rs": "mod a; mod b;", "a.rs": "use crate::b::B;", "b.rs": "pub struct B;"}
    assert problems(tmp_path, files, [["a"], ["b"]]) == []
    for layers in ([["b"], ["a"]], [["a", "b"]], [["b"]]):
        [problem] = problems(tmp_path, files, layers)
        assert problem.endswith("a.rs:1: a imports b, which is not below it")


def test_a_crate_depends_only_downward():
    needed = ["spacelet-vmm", "spacelet-devices", "tokio", "serde"]
    assert list(check_dependencies("spacelet-machine", needed)) == [
        "spacelet-machine depends upward on spacelet-vmm",
        "spacelet-machine must not depend on tokio",
    ]
    assert "needs a place" in next(check_dependencies("spacelet-new", []))
