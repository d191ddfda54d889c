//! Builds that a shell script carries out.

use std::fs;
use std::path::{self, Path};

use super::{Cache, Entry, Error, Key, Progress, Tool, create_dir, script, shipped};
use crate::error::Context;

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
        let add = |key: Key, (name, content): &(&str, &str)| key.with(name).with(content);
        self.files.iter().fold(Key::new(self.kind), add)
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

    fn run(&self, out: &Path, log: &Path, progress: &dyn Fn(Progress)) -> Result<(), Error> {
        let out = path::absolute(out).context("locate", out)?;
        let scratch = out.join(".scratch");
        create_dir(&scratch)?;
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
        fs::remove_dir_all(&scratch).context("remove", &scratch)
    }
}

impl Cache {
    /// The entry that `recipe` builds. If need be it is copied from the shipped ones, or else its
    /// script is run.
    pub fn build(&self, recipe: &Recipe, progress: &dyn Fn(Progress)) -> Result<Entry, Error> {
        let key = recipe.key();
        self.get_or_build(&key, progress, |out| {
            if let Some(folder) = self.find_shipped(&key)? {
                return shipped::take(&folder, out, recipe.title);
            }
            let (title, packages) = (recipe.title, recipe.missing_packages());
            if !packages.is_empty() {
                return Err(Error::MissingPackages { title, packages });
            }
            let title = title.to_owned();
            progress(Progress::Started { title });
            create_dir(&self.dir.join("logs"))?;
            recipe.run(out, &self.log_path(&key.name()), progress)?;
            progress(Progress::Finished);
            Ok(())
        })
    }
}
