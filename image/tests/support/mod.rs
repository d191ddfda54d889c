//! Images made with real tools, a real registry, and listings to compare. It needs only the crates
//! `tar` and `rustix` (with `fs` and `process`), so that other crates' tests can include it.
#![allow(dead_code, reason = "each test program uses a part")]

pub mod images;
pub mod layer;
pub mod listing;
pub mod registry;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// umoci, skopeo, docker-registry or busybox.
pub fn tool(name: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/image-tools");
        let printed = String::from_utf8(run(&mut Command::new(script))).unwrap();
        printed.trim_end().into()
    });
    FOLDER.join(name)
}

/// What a command prints. It must succeed.
pub fn run(command: &mut Command) -> Vec<u8> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {stdout}{stderr}");
    output.stdout
}

/// Runs `skopeo copy` with these arguments.
pub fn skopeo_copy(arguments: &[&str]) {
    let mut command = Command::new(tool("skopeo"));
    command.args([
        "--insecure-policy",
        "--command-timeout=2m",
        "copy",
        "--quiet",
    ]);
    // skopeo would otherwise look in a folder that only root may read.
    command.env("REGISTRY_AUTH_FILE", "/nonexistent/auth.json");
    run(command.args(arguments));
}
