//! Builds that a shell script carries out.

use std::fs;
use std::path::{self, Path};

use super::key::Key;
use super::script;
use crate::error::{Context, Error};
use crate::progress::Progress;
use crate::tool::Tool;

/// How to build an entry with bash.
///
/// `build.sh` runs in a scratch folder that holds the recipe's files, and writes its results to
/// the folder `$1`. Its output goes to a log. Each line that it writes to descriptor 3, `NAME` or
/// `DONE/TOTAL NAME`, becomes a [`Progress::Step`]. A log line `error: REASON` explains a failure.
/// If the caller dies, the script's process group gets `SIGTERM`, and soon afterwards `SIGKILL`.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    /// The kind of its [`Key`].
    pub kind: &'static str,
    /// What it builds, as a noun phrase such as "the guest kernel".
    pub title: &'static str,
    /// The name and content of each file, `build.sh` among them.
    pub files: &'static [(&'static str, &'static str)],
    /// What the script needs on the host.
    pub tools: &'static [Tool],
}

impl Recipe {
    /// The key of what it builds, which changes with any of its files.
    pub fn key(&self) -> Key {
        let mut key = Key::new(self.kind);
        for (name, content) in self.files {
            key = key.with(name).with(content);
        }
        key
    }

    /// The Debian packages to install before it can be built, sorted.
    pub fn missing_packages(&self) -> Vec<&'static str> {
        const BASH: &Tool = &Tool::program("bash", "bash");
        let tools = self.tools.iter().chain([BASH]);
        let missing = tools.filter(|tool| !tool.is_installed());
        let mut packages: Vec<_> = missing.map(|tool| tool.package).collect();
        packages.sort_unstable();
        packages.dedup();
        packages
    }

    /// Runs the script, which fills the folder `out`.
    pub(super) fn run(
        &self,
        out: &Path,
        log: &Path,
        progress: &dyn Fn(Progress),
    ) -> Result<(), Error> {
        let packages = self.missing_packages();
        if !packages.is_empty() {
            return Err(Error::MissingPackages {
                title: self.title,
                packages,
            });
        }
        progress(Progress::Started {
            title: self.title.to_owned(),
        });
        let out = path::absolute(out).context("locate", out)?;
        let scratch = out.join(".scratch");
        for folder in log.parent().into_iter().chain([&*scratch]) {
            fs::create_dir_all(folder).context("create", folder)?;
        }
        for (name, content) in self.files {
            let path = scratch.join(name);
            fs::write(&path, content).context("write", &path)?;
        }
        let status = script::run(&scratch, &out, log, progress)?;
        if !status.success() {
            return Err(Error::Build {
                title: self.title,
                reason: script::failure_reason(log)
                    .unwrap_or_else(|| format!("its script ended with {status}")),
                log: log.to_owned(),
            });
        }
        fs::remove_dir_all(&scratch).context("remove", &scratch)?;
        progress(Progress::Finished);
        Ok(())
    }
}
