//! The folder through which guest-init and a context's script talk. `service::interpreter` has the
//! protocol.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};

use rustix::fs::{chown, fchown};
use rustix::process::Uid;
use spacelet_protocol::Language;

use crate::error::{Context, Result};
use crate::files::{RUNTIME_FOLDER, make_fifo};

macro_rules! script {
    ($name:literal) => {
        ($name, include_str!(concat!("../../runners/", $name)))
    };
}
pub(super) use script;

// The name and the source of each file that a language needs. The first is the main script.
const PYTHON_FILES: &[(&str, &str)] = &[
    script!("spacelet_context.py"),
    script!("spacelet_channel.py"),
    script!("spacelet_hooks.py"),
    script!("spacelet_ipython.py"),
    script!("spacelet_loop.py"),
    script!("spacelet_plain.py"),
    script!("spacelet_rich.py"),
    script!("spacelet_terminal.py"),
];
const NODE_FILES: &[(&str, &str)] = &[("context.cjs", script!("context.js").1)];
const BASH_FILES: &[(&str, &str)] = &[script!("context.sh")];

/// Only `owner` can read its files, and it is removed when dropped.
pub struct ContextFolder {
    pub path: String,
    pub main_script: String,
    pub reports: OwnedFd,
    pub interrupts: OwnedFd,
    owner: Uid,
}

impl ContextFolder {
    pub fn create(name: &str, language: Language, owner: Uid) -> Result<Self> {
        let path = format!("{RUNTIME_FOLDER}/context-{name}");
        Self::fill(path.clone(), language, owner)
            .inspect_err(|_| drop(fs::remove_dir_all(&path)))
            .context("prepare a context")
    }

    fn fill(path: String, language: Language, owner: Uid) -> io::Result<Self> {
        let files = match language {
            Language::Python => PYTHON_FILES,
            Language::JavaScript => NODE_FILES,
            Language::Bash => BASH_FILES,
        };
        fs::create_dir_all(&path)?;
        let scratch = format!("{path}/scratch");
        DirBuilder::new().mode(0o700).create(&scratch)?;
        chown(&scratch, Some(owner), None)?;
        let fifo = |name| -> io::Result<_> {
            let fifo = make_fifo(&format!("{path}/{name}"))?;
            fchown(&fifo, Some(owner), None)?;
            Ok(fifo)
        };
        let folder = Self {
            main_script: format!("{path}/{}", files[0].0),
            reports: fifo("reports")?,
            interrupts: fifo("interrupts")?,
            path,
            owner,
        };
        for (name, source) in files {
            folder.write(name, source.as_bytes())?;
        }
        Ok(folder)
    }

    pub fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let mut file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o400)
            .open(format!("{}/{name}", self.path))?;
        fchown(&file, Some(self.owner), None)?;
        file.write_all(contents)
    }
}

impl Drop for ContextFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}
