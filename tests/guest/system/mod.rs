//! The guest is an ordinary Linux system.

mod containers;
mod inodes;
mod kernel;
mod templates;
mod trust;

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use spacelet_vmm::Template;

use crate::support::*;

/// The template of `scripts/test-template`, which has Docker, Podman and Java. Its image had no
/// bundle of root certificates.
fn engines() -> &'static Template {
    static ENGINES: LazyLock<Template> = LazyLock::new(|| {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/test-template");
        let output = Command::new(script).output().unwrap();
        assert!(output.status.success(), "{}", text(&output.stderr));
        let home = text(&output.stdout).trim_end();
        Template::builder("engines").home(home).open().unwrap()
    });
    &ENGINES
}
