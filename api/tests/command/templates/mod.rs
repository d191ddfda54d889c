//! `spacelet template`, with real registries, indexes and guests.

#[cfg(feature = "slow")]
mod buildah;
#[path = "../../../../image/tests/support/mod.rs"]
mod fixtures;
mod images;
mod packages;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use tempfile::TempDir;

use crate::support::{NOTICE, spacelet, text};

/// A user with no templates yet, and a folder whose name has a space. The cache is the usual one.
struct User(TempDir);

impl User {
    fn new() -> Self {
        Self(TempDir::with_prefix("my templates").unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn spacelet(&self, arguments: &[&str]) -> Output {
        let inner = spacelet(arguments);
        let mut command = Command::new("timeout");
        command
            .arg("20m")
            .arg(inner.get_program())
            .args(inner.get_args());
        command
            .env("SPACELET_EMULATE", "always")
            .current_dir(self.0.path());
        // SPACELET_HOME would put the templates beside the developer's own.
        if let Some(home) = std::env::var_os("SPACELET_HOME") {
            fs::create_dir_all(self.path("cache")).unwrap();
            _ = std::os::unix::fs::symlink(
                PathBuf::from(home).join("cache"),
                self.path("cache/spacelet"),
            );
            command
                .env_remove("SPACELET_HOME")
                .env("XDG_CACHE_HOME", self.path("cache"));
        }
        command
            .env("XDG_DATA_HOME", self.path("data"))
            .env("npm_config_userconfig", self.path("npmrc"))
            .env("DOCKER_CONFIG", self.path("docker"));
        command.output().unwrap()
    }

    /// Builds a template, which must succeed. Returns standard error.
    #[track_caller]
    fn build(&self, arguments: &[&str]) -> String {
        let output = self.spacelet(&[&["template", "build"], arguments].concat());
        let stderr = text(&output.stderr);
        assert_eq!(
            (output.status.code(), stderr.matches(NOTICE).count()),
            (Some(0), 1),
            "{stderr}"
        );
        stderr
    }

    /// Returns the last line of standard error.
    #[track_caller]
    fn expect_failure(&self, status: i32, arguments: &[&str]) -> String {
        let output = self.spacelet(arguments);
        let stderr = text(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{stderr}");
        stderr.lines().last().unwrap().into()
    }

    #[track_caller]
    fn stdout_of(&self, arguments: &[&str]) -> Vec<u8> {
        let output = self.spacelet(arguments);
        assert!(output.status.success(), "{}", text(&output.stderr));
        output.stdout
    }

    fn templates(&self) -> Vec<String> {
        let list = self.stdout_of(&["template", "list", "--json"]);
        let list: Vec<serde_json::Value> = serde_json::from_slice(&list).unwrap();
        list.iter()
            .map(|template| template["name"].as_str().unwrap().into())
            .collect()
    }
}

#[test]
fn wrong_usage_is_refused_by_name_before_any_vm_starts() {
    let user = User::new();
    user.write("Dockerfile", "FROM base\n\nADD --from=b a /a\n");
    user.write("typo.toml", "from = \"base\"\npips = \"x\"\n");
    user.write("sourceless.toml", "run = \"true\"\n");
    user.write("noise.tar", "not a tar, though it is named like one");
    for (arguments, words) in [
        ("build x", "--from"),
        ("build ../x --from base", "the name \"../x\" must be"),
        ("build scratch --from base", "empty image"),
        ("build x --from ./gone.tar", "gone.tar"),
        ("build x --from noise.tar", "noise.tar"),
        ("build x -f Dockerfile", "line 3: ADD"),
        ("build x -f typo.toml", "line 2"),
        ("build x -f sourceless.toml", "names no source"),
        ("build x -f gone.toml", "gone.toml"),
        ("build x --from scratch --context gone --copy a:/a", "gone"),
        ("build x --from scratch --copy ../x:/x", "../x"),
        (
            "build x --from scratch --copy noise.tar:x",
            "unless you set workdir",
        ),
        ("build x --from base --import a-b", "not a Python module"),
        ("build x --from base --step-memory 1M", "memory size"),
        ("build x -f typo.toml --secret src=a", "write id=ID"),
        ("build x --from base --registry-mirror a=b=c", "write it as"),
        ("build x --from base --publish 80", "--publish"),
        ("rm gone", "no template named \"gone\""),
        ("rm base", "built in"),
    ] {
        let arguments = Vec::from_iter(["template"].into_iter().chain(arguments.split(' ')));
        let refusal = user.expect_failure(2, &arguments);
        assert!(refusal.contains(words), "{arguments:?}: {refusal}");
    }
    assert_eq!(user.templates(), ["base", "data", "dev"]);
}
